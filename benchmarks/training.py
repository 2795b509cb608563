"""One epoch of `tea-qa train`, against tuned stock Transformers on the same windows.

Both sides are timed from the start of `Trainer.train` to its end. That includes warm-up, dropout, the
optimiser and tea-qa's default checkpoints; stock saves none.
"""

import argparse
import contextlib
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import PrinterCallback, Trainer, TrainingArguments, XLMRobertaForQuestionAnswering

import tea_cli
from benchmarks import harness, stock
from tea_qa.corpus.example import Example, Span
from tea_qa.corpus.writing import write_corpus
from tea_qa.errors import exit_on_user_error
from tea_qa.models.loading import load_config, load_tokenizer
from tea_qa.training.sampling import SamplingArguments, create_training_set
from tea_qa.windows import Windower

# The first file's rows are the originals.
CORPORA = {
    "tydiqa": ["tydiqa/dev/*.fi.*", "tydiqa/dev/*.te.*"],
    "xquad": ["xquad/xquad.en.json", "xquad/xquad.ru.json"],
}


def measure_training(run: Callable[[], Any], device: str) -> tuple[float, float]:
    """The seconds that `run` spends in `Trainer.train`, and the peak gigabytes."""
    train, seconds = Trainer.train, []

    def timed_train(*args: Any, **kwargs: Any) -> Any:
        start = harness.get_job_time()
        output = train(*args, **kwargs)  # It ends by reading the loss, which waits for the device.
        seconds.append(harness.get_job_time() - start)
        return output

    Trainer.train = timed_train  # type: ignore[method-assign]
    with contextlib.redirect_stdout(sys.stderr):
        run()
    return sum(seconds), harness.get_peak_gigabytes(device)


def time_stock(options: argparse.Namespace, directory: Path, method: str, rows: Any) -> tuple[float, float]:
    is_gpu = options.device == "cuda"
    # cuDNN's attention makes a new plan for each shape, which is slow on batches of varying length.
    torch.backends.cuda.enable_cudnn_sdp(False)
    args = TrainingArguments(
        output_dir=str(directory / "stock"),
        num_train_epochs=1,
        learning_rate=2e-5,
        per_device_train_batch_size=options.batch_size,
        train_sampling_strategy="group_by_length",
        optim="adamw_torch_fused",
        use_cpu=not is_gpu,
        bf16=options.precision == "bf16",
        fp16=options.precision == "fp16",
        dataloader_num_workers=2 if is_gpu else 0,
        remove_unused_columns=False,
        logging_nan_inf_filter=False,
        save_strategy="no",
        disable_tqdm=True,
    )
    model_class: Any = stock.PlainTEA if method == "tea" else XLMRobertaForQuestionAnswering
    trainer = Trainer(
        model_class.from_pretrained(directory / "model", use_kernels=False), args, stock.collate, rows
    )
    trainer.remove_callback(PrinterCallback)
    return measure_training(lambda: trainer.train(), options.device)


def time_ours(options: argparse.Namespace, directory: Path, method: str, rows: Any) -> tuple[float, float]:
    flags = {
        "method": method,
        "model_name_or_path": directory / "model",
        "data_dir": directory,
        "output_dir": directory / method,
        "train_file": "originals.json",
        "translated_files": "translations.json",
        "backtranslation_file": "pairs.json",
        "eval_files": "test.json",
        # The same rows as the stock side.
        "all_windows": True,
        "calibration_questions": 0,
        "num_train_epochs": 1,
        "global_batch_size": options.batch_size,
        "mixed_precision": options.precision,
        "use_cpu": options.device == "cpu",
        "disable_tqdm": True,
    }
    argv = ["train", *(f"--{name}={value}" for name, value in flags.items())]
    return measure_training(lambda: tea_cli.main(argv), options.device)


def write_inputs(directory: Path, examples: list[Example]) -> None:
    originals = [example for example in examples if example.language == examples[0].language]
    write_corpus(directory / "originals.json", originals)
    write_corpus(directory / "translations.json", [e for e in examples if e.language != examples[0].language])
    # A back-translation is about as long as its original, and only its length matters here.
    write_corpus(directory / "pairs.json", originals)
    write_corpus(directory / "test.json", [Example("test", "en", "Who?", "Ada wrote it.", (Span("Ada", 0),))])


def create_stock_rows(checkpoint: str, examples: list[Example], method: str) -> list[dict[str, Any]]:
    rows = []
    windower = Windower(load_tokenizer(checkpoint), load_config(checkpoint))
    for item in create_training_set(examples, windower, SamplingArguments(all_windows=True)).all_windows:
        ids = item.window.input_ids.tolist()
        rows.append({"input_ids": ids, "start_positions": item.label[0], "end_positions": item.label[1]})
        if method == "tea" and item.example.language == examples[0].language:
            rows[-1]["pair_ids"] = ids
    return rows


def main() -> None:
    parser = harness.create_parser(__doc__)
    parser.add_argument("--methods", nargs="+", choices=["stt", "tea"], default=["stt", "tea"])
    parser.add_argument("--batch_size", type=int, default=16)
    options = harness.parse_options(parser)
    examples = harness.load_corpus(options, CORPORA)
    harness.print_header("Work", "Stock", "tea-qa", "Ratio")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        write_inputs(directory, examples)
        (checkpoint,) = harness.run_in_turns(
            [harness.write_checkpoint], directory / "model", options.random_weights, examples
        )
        for method in options.methods:
            rows = create_stock_rows(checkpoint, examples, method)
            results = harness.run_in_turns([time_stock, time_ours], options, directory, method, rows)
            seconds, gigabytes = zip(*results, strict=True)
            token_count = sum(len(row["input_ids"]) + len(row.get("pair_ids", ())) for row in rows)
            title = f"{method.upper()}, an epoch of {len(rows):,} windows and {token_count:,} tokens, s"
            harness.print_comparison(title, *seconds, ratio=seconds[0] / seconds[1], digits=1)
            title = f"{method.upper()}, peak memory, GB"
            harness.print_comparison(title, *gigabytes, ratio=gigabytes[1] / gigabytes[0], digits=1)


if __name__ == "__main__":
    with exit_on_user_error():
        main()
