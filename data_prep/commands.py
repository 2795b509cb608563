"""The commands that make corpora: `translate`, `backtranslate` and `project`."""

from argparse import Namespace
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from transformers import HfArgumentParser

from data_prep.outputs import write_corpora
from data_prep.projection import ProjectionArguments, pair_by_id, project_answers, report_and_filter_pairs
from data_prep.review.translation import ReviewedTranslation, read_corrections_files
from data_prep.translation.corpora import TranslatorArguments, backtranslate_examples, validate_language_pairs
from tea_qa.corpus.example import Example
from tea_qa.corpus.fields import add_column_mapping_flag
from tea_qa.corpus.languages import normalize_language_code
from tea_qa.corpus.reading import Corpus, read_corpus
from tea_qa.corpus.validation import validate_alignment
from tea_qa.corpus.writing import validate_corpus_suffix
from tea_qa.errors import UserError
from tea_qa.flags import add_corpus_arguments
from tea_qa.storage import validate_output_path


def run_translate(argv: list[str]) -> None:
    """Translate labelled data into other languages, and find each answer again in the translation."""
    parser = _create_parser("translate", run_translate.__doc__, TranslatorArguments)
    parser.add_argument(
        "--target_langs", nargs="+", required=True, type=normalize_language_code, metavar="LANG"
    )
    parser.add_argument(
        "--output_dir", required=True, type=Path, metavar="DIR", help="gets LANG.json and LANG.review.xlsx"
    )
    parser.add_argument(
        "--corrections_file",
        nargs="+",
        action="extend",
        default=[],
        metavar="[LANG=]FILE",
        help="an edited review workbook, or some of its rows and columns",
    )
    arguments, flags = parser.parse_args_into_dataclasses(argv, look_for_args_file=False)

    corpus = _read_input(flags.data, flags, requires_answers=True)
    outputs = {target: flags.output_dir / f"{target}.json" for target in flags.target_langs}
    for output in outputs.values():
        validate_output_path(output, [corpus.source.path])
    sources = {target: _select_sources(corpus.trainable, target, flags.source_lang) for target in outputs}
    corrections = read_corrections_files(flags.corrections_file, list(outputs))
    jobs = [
        ReviewedTranslation(sources[target], target, flags.output_dir, corrections[target])
        for target in outputs
    ]
    pairs = [(example.language, target) for target, examples in sources.items() for example in examples]
    _prepare_translators(arguments, pairs, flags.retry_dropped)
    flags.output_dir.mkdir(parents=True, exist_ok=True)
    write_corpora((outputs[job.target], job.run(arguments, corpus)) for job in jobs)


def run_backtranslate(argv: list[str]) -> None:
    """Translate data to a pivot language and back, which gives the pairs of TEA's mapping loss."""
    parser = _create_parser("backtranslate", run_backtranslate.__doc__, TranslatorArguments)
    parser.add_argument("--pivot", required=True, type=normalize_language_code, metavar="LANG")
    parser.add_argument("--output", required=True, type=Path, metavar="FILE")
    parser.add_argument("--labelled", action="store_true", help="also find the answers (TEA needs none)")
    arguments, flags = parser.parse_args_into_dataclasses(argv, look_for_args_file=False)

    validate_corpus_suffix(flags.output)
    corpus = _read_input(flags.data, flags, requires_answers=flags.labelled)
    validate_output_path(flags.output, [corpus.source.path])
    examples = _exclude_language(corpus.trainable if flags.labelled else corpus.examples, flags.pivot)
    pairs = [(example.language, flags.pivot) for example in examples]
    _prepare_translators(arguments, pairs + [(pivot, source) for source, pivot in pairs], flags.retry_dropped)
    round_trips = backtranslate_examples(examples, flags.pivot, arguments, labelled=flags.labelled)
    write_corpora([(flags.output, round_trips)])


def run_project(argv: list[str]) -> None:
    """Find the answers in an existing translation, joined to its source by id. Its own are ignored."""
    parser = _create_parser("project", run_project.__doc__, ProjectionArguments)
    parser.add_argument("--source", required=True, metavar="[LANG=]FILE", help="the labelled originals")
    parser.add_argument("--translated", required=True, metavar="[LANG=]FILE", help="their translation")
    parser.add_argument("--output", required=True, type=Path, metavar="FILE")
    arguments, flags = parser.parse_args_into_dataclasses(argv, look_for_args_file=False)

    validate_corpus_suffix(flags.output)
    source = _read_input(flags.source, flags, requires_answers=True)
    # The translation's own answers are ignored, so it need not have their column.
    flags.column_mapping = [entry for entry in flags.column_mapping or () if not entry.startswith("answer")]
    translated = _read_input(flags.translated, flags, requires_answers=False)
    validate_output_path(flags.output, [source.source.path, translated.source.path])
    validate_alignment(source, translated)
    pairs = project_answers(pair_by_id(source.trainable, translated.examples), arguments)
    languages = {example.language for example in translated.examples}
    title = ", ".join(sorted(languages))
    if languages == {example.language for example in source.examples}:
        print(f"Read as {title}, like the source. For another language: --translated LANG=FILE")
    write_corpora([(flags.output, report_and_filter_pairs(pairs, title))])


def _create_parser(name: str, description: str | None, arguments_class: Any) -> HfArgumentParser:
    parser = HfArgumentParser(arguments_class, prog=f"tea-qa {name}", description=description)
    add_corpus_arguments(parser)
    add_column_mapping_flag(parser)
    if arguments_class is TranslatorArguments:
        parser.add_argument("--data", required=True, metavar="[LANG=]FILE", help="the originals")
        parser.add_argument("--retry_dropped", action="store_true", help="also retry cached failures")
    return parser


def _read_input(spec: str, flags: Namespace, *, requires_answers: bool) -> Corpus:
    corpus = read_corpus(
        spec, default_language=flags.source_lang, data_dir=flags.data_dir, column_mapping=flags.column_mapping
    )
    print(corpus.format_summary(), flush=True)
    if requires_answers and not corpus.trainable:
        raise UserError(f"{corpus.name} has no answers to project. `tea-qa check` shows what it holds.")
    return corpus


def _exclude_language(examples: Sequence[Example], language: str) -> Sequence[Example]:
    """A file that is wholly in `language` is returned as it is, for the translator to reject."""
    others = [example for example in examples if example.language != language]
    if 0 < len(others) < len(examples):
        print(f"Skipping {len(examples) - len(others):,} questions that are already in {language}")
    return others or examples


def _select_sources(examples: Sequence[Example], target: str, source_language: str) -> list[Example]:
    """One example per id, preferably in `source_language`: a parallel file has one in each language."""
    examples = _exclude_language(examples, target)
    selected: dict[str, Example] = {}
    for example in examples:
        if example.id not in selected or example.language == normalize_language_code(source_language):
            selected[example.id] = example
    if skipped_count := len(examples) - len(selected):
        print(f"Skipping {skipped_count:,} questions whose id is translated from another language")
    return list(selected.values())


def _prepare_translators(
    arguments: TranslatorArguments, pairs: Collection[tuple[str, str]], retry: bool
) -> None:
    """Reject any unsupported language pair before anything is translated."""
    validate_language_pairs(arguments, pairs)
    if retry:
        for source, target in set(pairs):
            arguments.create_translator(source, target).open_cache().delete_entries_with("fault")
