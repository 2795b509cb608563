"""The request rate of `--translator openai` on XQuAD, with 1 and with 32 requests at a time.

    python -m benchmarks.llm_translation --data_dir DIR

A loopback server in this process waits 200 ms and replies with Apertium's Spanish, so that the checks work on
real text. Splitting, the checks and the cache are timed; answer projection is not.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.chat_server import Response, create_completion, serve_chat, translate_lines
from benchmarks.harness import read_examples
from data_prep.translation.corpora import TranslatorArguments, translate_to_pairs
from data_prep.translation.external import ApertiumTranslator
from data_prep.translation.glossary import Glossary
from data_prep.translation.segments import SegmentedText
from tea_qa.corpus.example import Example
from tea_qa.errors import exit_on_user_error
from tea_qa.storage import get_default_data_directory

LATENCY_SECONDS = 0.2
CONCURRENCY = 32


def measure_rate(examples: Sequence[Example], translations: Mapping[str, Any], concurrency: int) -> float:
    """Requests per second, from an empty cache."""
    bodies = []

    def respond(body: dict[str, Any]) -> Response:
        bodies.append(body)
        time.sleep(LATENCY_SECONDS)
        return create_completion(translate_lines(body, translations.__getitem__))

    with serve_chat(respond) as url, tempfile.TemporaryDirectory() as cache_directory:
        os.environ["TEA_QA_CACHE"] = cache_directory
        arguments = TranslatorArguments(
            translator="openai",
            translation_base_url=url,
            translation_model=["stand-in"],
            translation_concurrency=concurrency,
        )
        started, cpu_started = time.perf_counter(), time.process_time()
        translate_to_pairs(examples, "es", arguments)
        rate = len(bodies) / (time.perf_counter() - started)
    cpu_milliseconds = 1000 * (time.process_time() - cpu_started) / len(bodies)
    print(f"{concurrency} at a time: {rate:.1f} requests/s, {cpu_milliseconds:.1f} ms of CPU each")
    return rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data_dir", type=Path, default=get_default_data_directory())
    examples = read_examples(parser.parse_args().data_dir, "xquad/xquad.en.json")
    texts = {text for example in examples for text in (example.context, example.question)}
    sentences = [line for text in texts for line in SegmentedText(text, "en", Glossary({})).get_inputs()]
    translations = dict(zip(sentences, ApertiumTranslator("en", "es").translate(sentences), strict=True))

    print("Warm-up, ", end="")
    measure_rate(examples[:1], translations, 1)
    serial_rate = measure_rate(examples[: len(examples) // 8], translations, 1)
    print(f"Speed-up: {measure_rate(examples, translations, CONCURRENCY) / serial_rate:.1f}×")


if __name__ == "__main__":
    with exit_on_user_error():
        main()
