"""What the speed benchmarks share: options, data, a checkpoint, and a timer for competing jobs."""

import argparse
import math
import multiprocessing
import os
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import (
    AutoTokenizer,
    XLMRobertaConfig,
    XLMRobertaForQuestionAnswering,
    XLMRobertaTokenizer,
    logging,
)

from tea_qa.corpus.example import Example, Span
from tea_qa.corpus.reading import read_corpus
from tea_qa.errors import UserError
from tea_qa.models.hardware import get_default_precision
from tea_qa.storage import get_default_data_directory

ENCODER = "FacebookAI/xlm-roberta-base"
VOCABULARY_SIZE = 250_002
# Hidden size, layers and heads.
SHAPES = {"tiny": (32, 2, 2), "base": (768, 12, 12), "large": (1024, 24, 16)}
TURN_SECONDS = 5
# In a job's process: the time for which it has been stopped.
_paused_seconds: Any = None


def create_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--data_dir", type=Path, default=get_default_data_directory(), help="after `tea-qa download`")
    add("--corpus", choices=["tydiqa", "xquad", "synthetic"], default="tydiqa")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--precision", choices=["no", "bf16", "fp16"], help="default: the device's fastest")
    add("--random_weights", choices=SHAPES, help=f"in place of {ENCODER}; downloads nothing")
    add(
        "--questions", type=int, help="use this many, evenly spaced; for --corpus synthetic, 5,000 by default"
    )
    return parser


def parse_options(parser: argparse.ArgumentParser) -> argparse.Namespace:
    options = parser.parse_args()
    options.precision = options.precision or get_default_precision(torch.device(options.device))
    precision = "fp32" if options.precision == "no" else options.precision
    model = f"random weights of {options.random_weights}'s shape" if options.random_weights else ENCODER
    model = getattr(options, "model", None) or model
    print(f"\n{model}, {options.corpus}, {options.device}, {precision}, {torch.get_num_threads()} threads")
    return options


def read_examples(data_directory: Path, pattern: str) -> list[Example]:
    files = sorted(data_directory.glob(pattern))
    if not files:
        raise UserError(f"{data_directory} has no {pattern}: run `tea-qa download`")
    examples = []
    for file in files:
        language = next(part for part in file.name.split(".") if len(part) == 2)
        examples += read_corpus(f"{language}={file}").trainable
    return examples


def load_corpus(options: argparse.Namespace, patterns: dict[str, list[str]]) -> list[Example]:
    if options.corpus == "synthetic":
        return generate_examples(options.questions or 5000)
    examples = [
        row for pattern in patterns[options.corpus] for row in read_examples(options.data_dir, pattern)
    ]
    # Renumbered, because XQuAD's languages share their ids.
    return [
        replace(row, id=str(index)) for index, row in enumerate(select_evenly(examples, options.questions))
    ]


def select_evenly(examples: Sequence[Example], count: int | None) -> list[Example]:
    count = min(count or len(examples), len(examples))
    return [examples[index * len(examples) // count] for index in range(count)]


def generate_examples(count: int) -> list[Example]:
    """Random numerals in two nominal languages, with about the lengths of TyDiQA's passages in tokens."""
    generator, examples = np.random.default_rng(0), []
    for index, length in enumerate(generator.lognormal(math.log(70), 0.65, count).astype(int) + 8):
        words = [str(number) for number in generator.zipf(1.2, length + 12) % 60_000]
        question, context = " ".join(words[:12]), " ".join(words[12:])
        answer = Span(" ".join(words[-4:]), len(context) - len(" ".join(words[-4:])))
        examples.append(Example(str(index), ("en", "de")[index % 2], question, context, (answer,)))
    return examples


def write_checkpoint(directory: Path, shape: str | None, examples: Iterable[Example]) -> str:
    """A stock question answering checkpoint. Its head is untrained, which costs the same time."""
    torch.manual_seed(0)
    if shape is None:
        tokenizer, model = (
            AutoTokenizer.from_pretrained(ENCODER),
            XLMRobertaForQuestionAnswering.from_pretrained(ENCODER),
        )
    else:
        hidden_size, layer_count, head_count = SHAPES[shape]
        config = XLMRobertaConfig(
            vocab_size=VOCABULARY_SIZE,
            hidden_size=hidden_size,
            num_hidden_layers=layer_count,
            num_attention_heads=head_count,
            intermediate_size=4 * hidden_size,
            max_position_embeddings=514,
            type_vocab_size=1,
        )
        tokenizer, model = _build_tokenizer(examples), XLMRobertaForQuestionAnswering(config)
    tokenizer.save_pretrained(directory)
    model.save_pretrained(directory)
    return str(directory)


def _build_tokenizer(examples: Iterable[Example]) -> XLMRobertaTokenizer:
    """From the corpus's characters, its frequent words, and its words in groups of four characters."""
    words = Counter(f"▁{word}" for text in {e.context for e in examples} for word in text.split())
    pieces: Counter[str] = Counter()
    for word, count in words.items():
        for piece in {*word, word, *(word[start : start + 4] for start in range(0, len(word), 4))}:
            pieces[piece] += count
    specials, total = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>", "<mask>")], pieces.total()
    scores = [(piece, math.log(n / total)) for piece, n in pieces.most_common(100_000) if piece[0] != "<"]
    return XLMRobertaTokenizer(vocab=specials + scores)


def get_job_time() -> float:
    """A clock that stands still while the job's process is stopped."""
    while True:
        paused, now = _paused_seconds.value, time.perf_counter()
        if paused == _paused_seconds.value:  # Otherwise a pause fell between the two readings.
            return now - paused


def run_in_turns(jobs: Sequence[Callable[..., Any]], *arguments: Any) -> list[Any]:
    """Run each job in a new process, alternating every few seconds.

    A shared machine's speed drifts by a fifth within minutes, which one job after the other would measure.
    """
    context = multiprocessing.get_context("spawn")
    paused = [context.RawValue("d") for _ in jobs]
    with ExitStack() as stack:
        pools = [
            stack.enter_context(ProcessPoolExecutor(1, context, _initialize_job, (own,))) for own in paused
        ]
        pids = [pool.submit(os.getpid).result() for pool in pools]
        stop_times = [_stop_process(pid) for pid in pids]
        for pid in pids:
            stack.callback(_send_signal, pid, signal.SIGCONT)
        results = [pool.submit(job, *arguments) for pool, job in zip(pools, jobs, strict=True)]
        while unfinished := [index for index, result in enumerate(results) if not result.done()]:
            for index in unfinished:
                paused[index].value += time.perf_counter() - stop_times[index]
                _send_signal(pids[index], signal.SIGCONT)
                wait([results[index]], TURN_SECONDS)
                stop_times[index] = _stop_process(pids[index])
        return [result.result() for result in results]


def _initialize_job(paused_seconds: Any) -> None:
    global _paused_seconds
    _paused_seconds = paused_seconds
    logging.set_verbosity_error()
    logging.disable_progress_bar()


def _send_signal(pid: int, number: int) -> None:
    try:
        os.kill(pid, number)
    except ProcessLookupError:
        print("A job was killed. All must fit in memory: lower --batch_size.", file=sys.stderr)


def _stop_process(pid: int) -> float:
    _send_signal(pid, signal.SIGSTOP)
    return time.perf_counter()


def get_peak_gigabytes(device: str) -> float:
    if device == "cuda":
        return torch.cuda.max_memory_reserved() / 1e9
    # Not getrusage, whose value a process inherits from its parent.
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e9


def print_header(*titles: str) -> None:
    print()
    print_row(titles)
    print_row(["---"] * len(titles))


def print_row(cells: Sequence[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_comparison(work: str, stock: float, ours: float, *, ratio: float, digits: int = 0) -> None:
    print_row([work, f"{stock:,.{digits}f}", f"{ours:,.{digits}f}", f"{ratio:.2f}×"])
