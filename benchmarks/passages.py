"""F1 on TyDiQA dev with each gold passage among nine others, against F1 on the gold passage alone.

The others are the dev passages of its language that BM25 ranks highest for the question, and that do not
contain a gold answer.
"""

import argparse
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean

import numpy as np
import regex
from rank_bm25 import BM25Okapi

from benchmarks import harness
from tea_qa.calibration import compute_calibration_error
from tea_qa.corpus.example import Example, group_by_language
from tea_qa.decoding import Answer
from tea_qa.errors import exit_on_user_error
from tea_qa.reader import add_reader_arguments, load_reader
from tea_qa.scoring.results import collect_predictions, score
from tea_qa.storage import get_default_data_directory

DISTRACTOR_COUNT = 9


def split_into_words(text: str) -> list[str]:
    return regex.findall(r"\w+", text.casefold())


def retrieve_contexts(examples: Sequence[Example], passages: Sequence[str]) -> Iterator[list[str]]:
    """For each example, its own passage and the distractors, shuffled."""
    index, generator = BM25Okapi(list(map(split_into_words, passages))), random.Random(0)
    for example in examples:
        ranking = np.argsort(-index.get_scores(split_into_words(example.question)), kind="stable")
        answers = [span.text.casefold() for span in example.answers or ()]
        contexts = [example.context]
        for passage in map(passages.__getitem__, ranking):
            if len(contexts) <= DISTRACTOR_COUNT and not any(text in passage.casefold() for text in answers):
                contexts.append(passage)
        yield generator.sample(contexts, len(contexts))


def compute_f1(examples: Sequence[Example], answers: Sequence[Answer]) -> float:
    return score(examples, collect_predictions(examples, (answer.text for answer in answers)))["avg"]["f1"]


def print_scores(title: str, gold_f1: float, mixed_f1: float) -> None:
    harness.print_row([title, f"{gold_f1:.1f}", f"{mixed_f1:.1f}", f"{mixed_f1 / (gold_f1 or np.nan):.1%}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", required=True, metavar="DIR", help="a trained model")
    add("--data_dir", type=Path, default=get_default_data_directory(), help="after `tea-qa download`")
    add("--questions", type=int, help="use this many of each language, evenly spaced (default: all)")
    add_reader_arguments(parser)
    args = parser.parse_args()
    languages = group_by_language(harness.read_examples(args.data_dir, "tydiqa/dev/*.json"))
    reader = load_reader(args)

    harness.print_header("Language", "F1, gold passage", "F1, ten passages", "Kept")
    f1_pairs = []
    rows: list[tuple[Example, Answer, Answer]] = []
    for language, all_examples in languages.items():
        examples = harness.select_evenly(all_examples, args.questions)
        passages = list(dict.fromkeys(example.context for example in all_examples))
        gold = list(reader.answer_all((example.question, example.context) for example in examples))
        mixed = [
            reader.answer_from_contexts(example.question, contexts)[0]
            for example, contexts in zip(examples, retrieve_contexts(examples, passages), strict=True)
        ]
        f1_pairs.append((compute_f1(examples, gold), compute_f1(examples, mixed)))
        print_scores(language, *f1_pairs[-1])
        rows += zip(examples, gold, mixed, strict=True)
    print_scores("Mean", *map(fmean, zip(*f1_pairs, strict=True)))
    asked, *answer_lists = zip(*rows, strict=True)
    errors = [f"{compute_calibration_error(asked, answers):.3f}" for answers in answer_lists]
    harness.print_row([f"Calibration error, {len(asked):,} questions", *errors, ""])


if __name__ == "__main__":
    with exit_on_user_error():
        main()
