"""From a SQuAD file to labelled windows, against `datasets.map` with overflowing tokens."""

import tempfile
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

import datasets

from benchmarks import harness, stock
from tea_qa.corpus.reading import read_corpus
from tea_qa.corpus.writing import write_corpus
from tea_qa.errors import exit_on_user_error
from tea_qa.models.loading import load_config, load_tokenizer
from tea_qa.training.sampling import SamplingArguments, create_training_set
from tea_qa.windows import Windower

CORPORA = {
    "tydiqa": ["tydiqa/dev/*", "tydiqa/train/*.en.*", "tydiqa/train/*.ko.*", "tydiqa/train/*.sw.*"],
    "xquad": ["xquad/*"],
}
EXAMPLE_COUNT = 33_000


def time_stock(checkpoint: str, path: Path) -> float:
    datasets.disable_progress_bars()
    tokenizer = load_tokenizer(checkpoint)
    start = harness.get_job_time()
    stock.create_training_features(path, tokenizer)
    return harness.get_job_time() - start


def time_ours(checkpoint: str, path: Path) -> float:
    windower = Windower(load_tokenizer(checkpoint), load_config(checkpoint))
    start = harness.get_job_time()
    len(create_training_set(read_corpus(str(path)).trainable, windower, SamplingArguments(all_windows=True)))
    return harness.get_job_time() - start


def main() -> None:
    options = harness.parse_options(harness.create_parser(__doc__))
    examples, count = harness.load_corpus(options, CORPORA), options.questions or EXAMPLE_COUNT
    # Each repetition gets its own passages, so that none is shared more often than in the real data.
    repeated = [
        replace(
            row, id=str(i), context=f"{row.context} {i // len(examples)}", answers=(row.answers or ())[:1]
        )
        for i, row in enumerate(islice(cycle(examples), count))
    ]
    with tempfile.TemporaryDirectory() as directory:
        checkpoint = (
            harness.write_checkpoint(Path(directory), "tiny", examples)
            if options.random_weights
            else harness.ENCODER
        )
        write_corpus(path := Path(directory, "train.json"), repeated)
        seconds = harness.run_in_turns([time_stock, time_ours], checkpoint, path)
    harness.print_header("Work", "Stock", "tea-qa", "Ratio")
    title = f"Reading and windowing {count:,} examples, s"
    harness.print_comparison(title, *seconds, ratio=seconds[0] / seconds[1], digits=1)


if __name__ == "__main__":
    with exit_on_user_error():
        main()
