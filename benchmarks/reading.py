"""Reading a corpus: CPU time at two sizes, and the choice among an answer's occurrences without offsets."""

import argparse
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from tea_qa.corpus.example import Example, Span
from tea_qa.corpus.reading import read_corpus
from tea_qa.corpus.writing import write_corpus
from tea_qa.errors import exit_on_user_error

SCALE = 10
# The length to which passages are joined, and whether the answers keep their offsets.
TIMED_CASES = [(0, True), (0, False), (39_000, True), (39_000, False), (1_000_000, True)]


def remove_offsets(example: Example) -> Example:
    return replace(example, answers=tuple(Span(span.text, None) for span in example.answers or ()))


def join_passages(examples: list[Example], length: int) -> Iterator[Example]:
    """Consecutive passages become documents of at least `length` characters."""
    document, questions = "", []
    for context, group in groupby(examples, key=lambda example: example.context):
        for example in group:
            answers = [Span(s.text, (s.start or 0) + len(document)) for s in example.answers or ()]
            questions.append(replace(example, answers=tuple(answers)))
        document += context + "\n"
        if len(document) >= length or questions[-1].id == examples[-1].id:
            yield from (replace(question, context=document) for question in questions)
            document, questions = "", []


def repeat_examples(examples: list[Example], count: int) -> Iterator[Example]:
    """Each repetition has its own ids and passages."""
    for number in range(count):
        contexts = {context: f"{context} {number}" for context in {e.context for e in examples}}
        yield from (replace(e, id=f"{e.id}-{number}", context=contexts[e.context]) for e in examples)


def measure_read_seconds(examples: Iterator[Example], path: Path) -> float:
    write_corpus(path, examples)
    start = time.process_time()
    read_corpus(str(path))
    return time.process_time() - start


def print_read_times(examples: list[Example], path: Path) -> None:
    print(f"| Passages | Offsets | 1x, s | {SCALE}x, s |\n|---|---|--:|--:|")
    for length, has_offsets in TIMED_CASES:
        rows = [e if has_offsets else remove_offsets(e) for e in join_passages(examples, length)]
        seconds = [measure_read_seconds(repeat_examples(rows, count), path) for count in (1, SCALE)]
        title = f"{length:,} characters" if length else "Paragraphs"
        print(
            f"| {title} | {'yes' if has_offsets else 'no'} | {seconds[0]:.1f} | {seconds[1]:.1f} |",
            flush=True,
        )


def print_choice_accuracy(name: str, examples: list[Example], path: Path) -> None:
    write_corpus(path, map(remove_offsets, examples))
    corpus = read_corpus(str(path))
    chosen_ids = {issue.id for issue in corpus.repaired if "nearest" in issue.reason}
    gold = {example.id: example.answers[0] for example in examples if example.answers}
    chosen = [(e, gold[e.id]) for e in corpus.trainable if e.id in chosen_ids]
    first_count = sum(e.context.find(span.text) == span.start for e, span in chosen)
    nearest_count = sum(e.answers == (span,) for e, span in chosen)
    counts = f"{len(examples):,} | {len(corpus.trainable):,} | {len(chosen):,}"
    print(f"| {name} | {counts} | {first_count / len(chosen):.1%} | {nearest_count / len(chosen):.1%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=("time", "choice"), help="`time` reads the first file only")
    parser.add_argument("files", nargs="+", metavar="[LANG=]FILE", help="labelled files with offsets")
    args = parser.parse_args()
    corpora = {
        spec: [replace(e, answers=e.answers[:1]) for e in read_corpus(spec).trainable if e.answers]
        for spec in args.files
    }
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "corpus.json")
        if args.measure == "time":
            print_read_times(corpora[args.files[0]], path)
            return
        print(
            "| File | Questions | Kept | Several occurrences | First | Nearest |\n|---|--:|--:|--:|--:|--:|"
        )
        for spec, examples in corpora.items():
            print_choice_accuracy(Path(spec).name, examples, path)


if __name__ == "__main__":
    with exit_on_user_error():
        main()
