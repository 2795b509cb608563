"""The local translator against Transformers' `generate` in fp32, on the same XQuAD sentences.

    python -m benchmarks.translation --data_dir DIR

Both decode greedily, in the same batches of similar length, with the same prompt and length limit.
Loading and the one-time conversion are not timed.
"""

import argparse
import time
from collections.abc import Sequence
from difflib import SequenceMatcher
from pathlib import Path

import torch

from benchmarks.harness import print_comparison, print_header, read_examples
from data_prep.translation.local import LocalTranslator
from data_prep.translation.sentences import split_sentences
from tea_qa.errors import exit_on_user_error
from tea_qa.storage import get_default_data_directory


def time_translation(
    translator: LocalTranslator, batches: Sequence[Sequence[str]]
) -> tuple[float, list[str]]:
    translator.translate(["This warms the model up."])
    started = time.perf_counter()
    translations = [translation or "" for batch in batches for translation in translator.translate(batch)]
    return time.perf_counter() - started, translations


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data_dir", type=Path, default=get_default_data_directory())
    parser.add_argument("--translation_model", default="google/flan-t5-base")
    parser.add_argument("--sentences", type=int, default=32)
    # Larger batches overstate the speed-up: `generate` decodes every row until the longest one ends.
    parser.add_argument("--batch_size", type=int, default=8)
    options = parser.parse_args()

    contexts = dict.fromkeys(row.context for row in read_examples(options.data_dir, "xquad/xquad.en.json"))
    sentences = [text[start:end] for text in contexts for start, end in split_sentences(text, "en")]
    sample = sentences[:: max(1, len(sentences) // options.sentences)][: options.sentences]
    sample.sort(key=len, reverse=True)
    batches = [
        sample[start : start + options.batch_size] for start in range(0, len(sample), options.batch_size)
    ]
    words = sum(len(sentence.split()) for sentence in sample)
    print(f"\n{options.translation_model}, en → de, {words} words, cpu, {torch.get_num_threads()} threads")

    translator = LocalTranslator("en", "de", options.translation_model, device="cpu")
    our_seconds, ours = time_translation(translator, batches)
    translator.release()
    translator.uses_torch = True
    stock_seconds, stock = time_translation(translator, batches)

    print_header("Work", "`generate`, fp32", "tea-qa", "Speed-up")
    work = f"Translating {len(sample)} sentences, words/s"
    print_comparison(work, words / stock_seconds, words / our_seconds, ratio=stock_seconds / our_seconds)
    shared = [SequenceMatcher(None, a.split(), b.split()).ratio() for a, b in zip(ours, stock, strict=True)]
    print(f"\nThe two translations share {sum(shared) / len(shared):.0%} of their words.")


if __name__ == "__main__":
    with exit_on_user_error():
        main()
