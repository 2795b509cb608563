"""Prediction speed against tuned stock Transformers, and int8 against ONNX Runtime used by hand.

The time for a file runs from loading the model to the written answers. F1 needs a trained --model.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoTokenizer

import tea_cli
from benchmarks import harness, stock
from tea_qa.corpus.example import Example
from tea_qa.corpus.writing import write_corpus
from tea_qa.errors import exit_on_user_error
from tea_qa.reader import Reader
from tea_qa.scoring.results import collect_predictions, score

CORPORA = {"tydiqa": ["tydiqa/dev/*.json"], "xquad": ["xquad/*.json"]}
SINGLE_QUESTION_COUNT = 50
# The fastest of those tried.
STOCK_BATCH_SIZES = {"cpu": 8, "cuda": 128}
# On a CPU, 1 is as fast and 8 is slower.
ONNX_BATCH_SIZE = 2


class Measurement(NamedTuple):
    file_seconds: float
    question_milliseconds: float
    texts: list[str]


def measure_median_milliseconds(answer: Callable[[dict[str, Any]], Any], data: Path) -> float:
    rows, seconds = stock.read_squad(data), []
    for row in rows[:: max(1, len(rows) // SINGLE_QUESTION_COUNT)]:
        start = harness.get_job_time()
        answer(row)
        seconds.append(harness.get_job_time() - start)
    return 1000 * statistics.median(seconds)


def time_stock(load_model: Callable[[], Any], batch_size: int, checkpoint: str, data: Path) -> Measurement:
    start = harness.get_job_time()
    answer_rows = partial(
        stock.answer_questions,
        compute_logits=load_model(),
        tokenizer=AutoTokenizer.from_pretrained(checkpoint),
        batch_size=batch_size,
    )
    texts = answer_rows(stock.read_squad(data))
    data.with_name(f"{os.getpid()}.json").write_text(json.dumps(texts))
    seconds = harness.get_job_time() - start
    return Measurement(seconds, measure_median_milliseconds(lambda row: answer_rows([row]), data), texts)


def time_ours(device: str, precision: str, checkpoint: str, data: Path) -> Measurement:
    output = data.with_name(f"{precision}.jsonl")
    start = harness.get_job_time()
    flags = [f"--model={checkpoint}", f"--device={device}", f"--precision={precision}"]
    tea_cli.main(["predict", *flags, f"--data={data}", f"--output={output}"])
    seconds = harness.get_job_time() - start
    reader = Reader.from_pretrained(checkpoint, device=device, dtype=precision)
    milliseconds = measure_median_milliseconds(
        lambda row: reader.answer(row["question"], row["context"]), data
    )
    return Measurement(seconds, milliseconds, [json.loads(line)["text"] for line in output.open("rb")])


def time_first_answer(checkpoint: str, device: str, precision: str) -> float:
    command = [sys.executable, "-m", "tea_cli", "predict", "--question=Who won?", "--context=Ada won."]
    flags = [f"--model={checkpoint}", f"--device={device}", f"--precision={precision}"]
    start = time.perf_counter()
    subprocess.run([*command, *flags], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def run_benchmark(options: argparse.Namespace, examples: list[Example], directory: Path) -> None:
    write_corpus(data := directory / "questions.json", examples)
    os.environ["TEA_QA_CACHE"] = str(directory)
    checkpoint, device = options.model, options.device
    if not checkpoint:
        arguments = (directory / "model", options.random_weights, examples)
        (checkpoint,) = harness.run_in_turns([harness.write_checkpoint], *arguments)
    precision = "fp32" if options.precision == "no" else options.precision
    load_stock_model = partial(stock.load_torch_model, checkpoint, device, options.precision)
    jobs = {
        f"Tuned stock, {precision}": partial(time_stock, load_stock_model, STOCK_BATCH_SIZES[device]),
        f"tea-qa, {precision}": partial(time_ours, device, precision),
    }
    startup_seconds = {precision: time_first_answer(checkpoint, device, precision)}
    if device == "cpu":
        for title in ("int8, with the conversion", "int8, cached"):
            startup_seconds[title] = time_first_answer(checkpoint, device, "int8")
        (path,) = harness.run_in_turns([stock.write_quantized_model], checkpoint, directory / "onnx")
        jobs["ONNX Runtime by hand, int8"] = partial(
            time_stock, partial(stock.load_onnx_model, path), ONNX_BATCH_SIZE
        )
        jobs["tea-qa, int8"] = partial(time_ours, device, "int8")
    measurements = harness.run_in_turns(list(jobs.values()), checkpoint, data)

    harness.print_header("", f"{len(examples):,} questions, s", "Ratio", "One, median ms", "Ratio", "F1")
    stock_seconds, stock_milliseconds, _ = measurements[0]
    for title, (seconds, milliseconds, texts) in zip(jobs, measurements, strict=True):
        f1 = score(examples, collect_predictions(examples, texts))["all_in_one"]["f1"]
        cells = [title, f"{seconds:,.1f}", f"{stock_seconds / seconds:.2f}×"]
        cells += [f"{milliseconds:,.1f}", f"{stock_milliseconds / milliseconds:.2f}×"]
        harness.print_row([*cells, f"{f1:.2f}" if options.model else ""])
    harness.print_header("First answer from the shell", "s")
    for title, seconds in startup_seconds.items():
        harness.print_row([title, f"{seconds:.1f}"])


def main() -> None:
    parser = harness.create_parser(__doc__)
    parser.add_argument("--model", metavar="DIR", help="a trained model, in place of one with a random head")
    options = harness.parse_options(parser)
    with tempfile.TemporaryDirectory() as directory:
        run_benchmark(options, harness.load_corpus(options, CORPORA), Path(directory))


if __name__ == "__main__":
    with exit_on_user_error():
        main()
