"""Answer projection against XQuAD's gold spans. The projector never sees the target answers.

    python -m benchmarks.projection --data_dir DIR

The method was tuned on de, ru and zh, in the first, third, fifth ... article. The others are the report half.
"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.harness import print_header, print_row, read_examples
from data_prep.projection import Pair, ProjectionArguments, pair_by_id, project_answers
from tea_qa.corpus.example import Example, Span
from tea_qa.errors import exit_on_user_error
from tea_qa.storage import get_default_data_directory

TUNING_LANGUAGES = ["de", "ru", "zh"]
REPORT_LANGUAGES = ["ar", "hi", "tr"]
HALVES = {"report": slice(1, None, 2), "tuning": slice(0, None, 2), "both": slice(None)}
REVIEWED_FRACTION = 0.2


def read_xquad(data_directory: Path, language: str, half: str) -> list[Example]:
    name = f"xquad/xquad.{language}.json"
    examples = read_examples(data_directory, name)
    articles = json.loads((data_directory / name).read_bytes())["data"][HALVES[half]]
    ids = {qa["id"] for article in articles for passage in article["paragraphs"] for qa in passage["qas"]}
    return [example for example in examples if example.id in ids]


def join_passages(examples: Sequence[Example]) -> list[Example]:
    """The same questions on one document that consists of all their passages."""
    offsets, document = {}, ""
    for context in dict.fromkeys(example.context for example in examples):
        offsets[context] = len(document)
        document += f"{context}\n"
    return [
        replace(
            example,
            context=document,
            answers=tuple(
                Span(span.text, offsets[example.context] + span.start)
                for span in example.answers or ()
                if span.start is not None
            ),
        )
        for example in examples
    ]


def compute_scores(pairs: Sequence[Pair], gold: Sequence[Example]) -> np.ndarray:
    """In percent: overlap F1 of character ranges, exact spans, kept questions, and the share of the inexact
    spans that is in the least confident REVIEWED_FRACTION of the rows. A dropped question scores 0."""
    rows = []
    for pair, example in zip(pairs, gold, strict=True):
        found, expected = _get_answer_offsets(pair.translated), _get_answer_offsets(example)
        rows.append(
            (2 * len(found & expected) / (len(found) + len(expected)), found == expected, bool(found))
        )
    is_inexact = 1 - np.array(rows)[:, 1]
    reviewed = np.argsort([pair.confidence or 0 for pair in pairs])[: round(REVIEWED_FRACTION * len(pairs))]
    return 100 * np.append(np.mean(rows, axis=0), is_inexact[reviewed].sum() / max(is_inexact.sum(), 1))


def _get_answer_offsets(example: Example) -> set[int]:
    if not example.answers or (start := example.answers[0].start) is None:
        return set()
    return set(range(start, start + len(example.answers[0].text)))


def search_for_source_answer(pair: Pair) -> Pair:
    texts = [answer.text for answer in pair.source.answers or ()]
    context = pair.translated.context
    answers = tuple(Span(text, context.index(text)) for text in texts if text in context)
    return replace(pair, translated=replace(pair.translated, answers=answers))


def _print_scores(title: str, questions: str, scores: np.ndarray, seconds: str) -> None:
    overlap, exact, *shares = scores
    cells = [f"{share:.1f}%" for share in shares] + [""] * (2 - len(shares))
    print_row([title, questions, f"{overlap:.1f}", f"{exact:.1f}", *cells, seconds])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data_dir", type=Path, default=get_default_data_directory())
    parser.add_argument("--languages", nargs="+", default=REPORT_LANGUAGES)
    parser.add_argument("--half", choices=HALVES, default="report")
    parser.add_argument("--join_passages", action="store_true", help="into one long document")
    parser.add_argument("--alignment_model", default=ProjectionArguments.alignment_model)
    options = parser.parse_args()

    def read_language(language: str) -> list[Example]:
        examples = read_xquad(options.data_dir, language, options.half)
        return join_passages(examples) if options.join_passages else examples

    english = read_language("en")
    reviewed_title = f"Errors in the least confident {REVIEWED_FRACTION:.0%}"
    print_header("Language", "Questions", "Overlap F1", "Exact span", "Kept", reviewed_title, "Seconds")
    projected, searched = [], []
    for language in options.languages:
        gold = read_language(language)
        pairs = pair_by_id(english, gold)
        started = time.perf_counter()
        projected.append(
            compute_scores(project_answers(pairs, ProjectionArguments(options.alignment_model)), gold)
        )
        _print_scores(language, str(len(gold)), projected[-1], f"{time.perf_counter() - started:.0f}")
        searched.append(compute_scores([search_for_source_answer(pair) for pair in pairs], gold)[:3])
    _print_scores("**Mean**", "", np.mean(projected, axis=0), "")
    _print_scores("Mean of a search for the English answer", "", np.mean(searched, axis=0), "")


if __name__ == "__main__":
    # An empty cache, so that the seconds are those of a first run.
    with exit_on_user_error(), tempfile.TemporaryDirectory() as empty_cache:
        os.environ.update(TEA_QA_DATA=str(get_default_data_directory()), TEA_QA_CACHE=empty_cache)
        main()
