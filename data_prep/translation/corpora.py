"""Translation and back-translation of examples. Importing this loads no model library or client."""

import pkgutil
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from data_prep.projection import Pair, ProjectionArguments, project_answers, report_and_filter_pairs
from data_prep.translation.glossary import (
    TERM,
    TRANSLATION,
    Entry,
    Glossary,
    is_kept,
    read_glossary,
    select_glossary,
)
from data_prep.translation.segments import SegmentedText, translate_in_place
from data_prep.translation.translator import Translator, find_model_choice
from tea_qa.corpus.example import Example, group_by_language
from tea_qa.errors import UserError
from tea_qa.flags import flag

EXTERNAL_TRANSLATORS = {
    "apertium": "data_prep.translation.external:ApertiumTranslator",
    "google": "data_prep.translation.external:GoogleWebTranslator",
    "google-cloud": "data_prep.translation.external:GoogleCloudTranslator",
}
DEFAULT_CONCURRENCY = 8
DEFAULT_TIMEOUT_SECONDS = 300.0


@dataclass
class TranslatorArguments(ProjectionArguments):
    """These are saved with a run, so API keys come from the environment and never from here."""

    translator: str = flag(
        "local",
        "local, openai, apertium, google, google-cloud, or MODULE:CLASS for your own. "
        "openai sends your text to --translation_base_url, and the two Google ones to Google.",
    )
    translation_model: list[str] | None = flag(
        None,
        "A Hub name or directory, or for openai the server's model: NAME, or en-de=NAME de-en=NAME. "
        "By default opus-mt for a few large languages and MADLAD-400 for the others.",
    )
    translation_beams: int = flag(1, "The local translator's beam size.")
    translation_device: Literal["auto", "cpu", "cuda"] = flag("auto", "Where the local translator runs.")
    # These default to None, because a report treats that like the absent setting of earlier runs.
    translation_base_url: str | None = flag(
        None, "For openai: the server, as in http://localhost:8080/v1. Its key comes from OPENAI_API_KEY."
    )
    translation_concurrency: int | None = flag(
        None, f"For openai: the number of simultaneous requests. By default {DEFAULT_CONCURRENCY}."
    )
    translation_timeout: float | None = flag(
        None, f"For openai: the timeout of a request in seconds. By default {DEFAULT_TIMEOUT_SECONDS:g}."
    )
    glossary_file: str | None = flag(
        None, "A table of terms to keep, or to translate as its second column or a language's column says."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("translation_base_url", "translation_concurrency", "translation_timeout"):
            value = getattr(self, name)
            if value is not None and self.translator != "openai":
                raise UserError(f"--{name} is for --translator openai, not {self.translator}.")
            if isinstance(value, int | float) and not 0 < value < 1e6:
                raise UserError(f"--{name} must be above 0 and below 1,000,000, got {value}.")
        if self.translation_base_url is not None:
            _validate_base_url(self.translation_base_url)

    @cached_property
    def glossary_entries(self) -> list[Entry]:
        return read_glossary(Path(self.glossary_file).expanduser()) if self.glossary_file else []

    def create_glossary(self, source: str, target: str, round_trip_language: str | None = None) -> Glossary:
        """A round trip ignores the TRANSLATION column, which is not in the pivot language."""
        columns = {TERM: round_trip_language} if round_trip_language else {TERM: source, TRANSLATION: target}
        return select_glossary(self.glossary_entries, source, target, columns)

    def create_translator(self, source: str, target: str) -> Translator:
        if source == target:
            raise UserError(f"the text is already in '{target}'. Name another language to translate it to.")
        if self.translator == "local":
            from data_prep.translation.local import LocalTranslator, select_model

            model = select_model(self.translation_model or [], source, target)
            return LocalTranslator(source, target, model, self.translation_beams, self.translation_device)
        if self.translator == "openai":
            return self._create_openai_translator(source, target)
        if self.translation_model:
            raise UserError(
                f"--translation_model is for --translator local or openai, not {self.translator}."
            )
        name = EXTERNAL_TRANSLATORS.get(self.translator, self.translator)
        if ":" not in name:
            raise UserError(
                f"--translator is local, openai, {', '.join(EXTERNAL_TRANSLATORS)} or MODULE:CLASS, "
                f"not '{name}'."
            )
        try:
            translator_class = pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise UserError(f"cannot load --translator {name}: {error}. Is it on PYTHONPATH?") from error
        if not (isinstance(translator_class, type) and issubclass(translator_class, Translator)):
            raise UserError(f"{name} must be a subclass of data_prep.translation.translator.Translator.")
        return translator_class(source, target)

    def _create_openai_translator(self, source: str, target: str) -> Translator:
        from data_prep.translation.llm import OpenAITranslator

        model = find_model_choice(self.translation_model or [], source, target)
        # No default, and no OPENAI_BASE_URL: text goes only to a server that the command names.
        if not (self.translation_base_url and model):
            raise UserError(
                "--translator openai needs --translation_base_url URL, and --translation_model NAME for "
                f"{source} to {target}."
            )
        concurrency = self.translation_concurrency or DEFAULT_CONCURRENCY
        timeout = self.translation_timeout or DEFAULT_TIMEOUT_SECONDS
        return OpenAITranslator(source, target, self.translation_base_url, model, concurrency, timeout)


def _validate_base_url(url: str) -> None:
    """The error does not quote `url`, which may hold a credential."""
    with suppress(ValueError):
        parts = urlsplit(url)
        is_plain = url.isprintable() and set(url).isdisjoint("@?# ")
        if is_plain and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return
    raise UserError(
        "--translation_base_url must have the form http[s]://HOST[:PORT][/PATH], without a user, password "
        "or query. Put the key in OPENAI_API_KEY."
    )


def validate_language_pairs(arguments: TranslatorArguments, pairs: Iterable[tuple[str, str]]) -> None:
    """Raise UserError unless the translator and the glossary support every (source, target) pair.

    A round trip is listed as its two directions.
    """
    counts = Counter(pairs)
    for source, target in counts:
        arguments.create_translator(source, target)
    targets = sorted({target for (source, target), count in counts.items() if count > counts[target, source]})
    entries = arguments.glossary_entries if counts else []
    if len(targets) > 1 and any(TRANSLATION in entry and not is_kept(entry) for entry in entries):
        raise UserError(
            f"{arguments.glossary_file} does not say which language its translations are in. Give it a "
            f"header with one column for each: {','.join([TERM, *targets])}"
        )


def translate_examples(
    examples: Sequence[Example], target_language: str, arguments: TranslatorArguments
) -> list[Example]:
    """Labelled translations with the same ids, without those whose text or answer failed a check."""
    pairs = translate_to_pairs(examples, target_language, arguments)
    return report_and_filter_pairs(project_answers(pairs, arguments), target_language)


def backtranslate_examples(
    examples: Sequence[Example], pivot: str, arguments: TranslatorArguments, *, labelled: bool = False
) -> list[Example]:
    """The examples after a round trip through `pivot`, with the same ids and language."""
    pairs = translate_to_pairs(examples, pivot, arguments, and_back=True)
    return report_and_filter_pairs(
        project_answers(pairs, arguments) if labelled else pairs, f"through {pivot}"
    )


def translate_to_pairs(
    examples: Sequence[Example], language: str, arguments: TranslatorArguments, *, and_back: bool = False
) -> list[Pair]:
    """Each example with its unlabelled translation, in order."""
    pairs = {}
    for source, rows in group_by_language(examples).items():
        groups = defaultdict(list)
        for example in rows:
            groups[example.context].append(example)
        route = [(source, language), (language, source)] if and_back else [(source, language)]
        translators = [arguments.create_translator(*direction) for direction in route]
        for translator in translators:
            translator.glossary = arguments.create_glossary(
                translator.source, translator.target, source if and_back else None
            )
        segment = partial(SegmentedText, language=source, glossary=translators[0].glossary)
        passages = [
            (segment(context), [segment(row.question) for row in group]) for context, group in groups.items()
        ]
        for translator in translators:
            translate_in_place(passages, translator)
        for group, (context, questions) in zip(groups.values(), passages, strict=True):
            text, ranges = context.join_sentences()
            for example, question in zip(group, questions, strict=True):
                translated = Example(
                    example.id, translator.target, question.join_sentences()[0], text, is_original=False
                )
                pairs[example] = Pair(
                    example, translated, ranges, _get_drop_reason(example, question, context)
                )
        if omitted_count := sum(len(context.faults) for context, _ in passages if context.sentences):
            print(f"Omitted {omitted_count:,} failed sentences from their passages", file=sys.stderr)
    return [pairs[example] for example in examples]


def _get_drop_reason(example: Example, question: SegmentedText, context: SegmentedText) -> str | None:
    """A question needs its own text and its answers' sentences, but not the rest of the passage."""
    faults = [*(() if context.sentences else context.faults.values()), *question.faults.values()]
    for answer in example.answers or ():
        if answer.start is not None:
            faults += context.get_faults(answer.start, answer.start + len(answer.text))
    return f"translation {faults[0]}" if faults else None
