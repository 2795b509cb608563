"""Load a training run's examples: read, exclude leaks, translate and hold out."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

from data_prep.datasets import CorpusFile
from data_prep.plan import DataArguments, DataPlan
from data_prep.projection import Pair, report_and_filter_pairs
from data_prep.splits import limit_per_language, select_calibration_rows, split_by_passage
from data_prep.translation.corpora import (
    TranslatorArguments,
    backtranslate_examples,
    project_answers,
    translate_examples,
    translate_to_pairs,
    validate_language_pairs,
)
from tea_qa.corpus.example import Example, Span, digest_examples
from tea_qa.corpus.reading import Corpus
from tea_qa.corpus.validation import (
    compute_fingerprints,
    count_leaked,
    find_leaked,
    get_scorable_examples,
    join_pairs,
    validate_alignment,
    validate_script,
    validate_trainable,
    validate_unique_ids,
)
from tea_qa.errors import NotApplicable, UserError, escape_control_characters

# The part of a TyDiQA id that identifies the question; XTREME's translations may keep only that.
LONG_NUMBER = re.compile(r"(?<![0-9a-z])\d{10,}(?![0-9a-z])")


@dataclass
class ExperimentData:
    """`backtranslations` is keyed by the original's (language, id). Test rows always count as originals."""

    originals: list[Example]
    translations: list[Example]
    test: list[Example]
    validation: list[Example]
    source_language: str
    checksums: dict[str, str]
    pretraining: list[Example] = field(default_factory=list)
    calibration: list[Example] = field(default_factory=list)
    backtranslations: dict[tuple[str, str], Example] = field(default_factory=dict)
    # For FILTER: the source-language side of translations, test and validation examples.
    source_sides: dict[Example, Example] = field(default_factory=dict)
    test_is_translated: bool = False
    test_is_training_data: bool = False
    excluded_from_training: int = 0
    notes: list[str] = field(default_factory=list)

    def exclude_training_ids(self, ids: set[str]) -> None:
        self.originals = [example for example in self.originals if example.id not in ids]
        self.translations = [example for example in self.translations if example.id not in ids]
        self.backtranslations = {key: row for key, row in self.backtranslations.items() if row.id not in ids}

    def create_record(self) -> dict[str, Any]:
        """The entries of `run.json` about the data. The digests tell which runs can be compared."""
        rows = {
            "originals": self.originals,
            "translations": self.translations,
            "pairs": list(self.backtranslations.values()),
            "test": self.test,
            "source_sides": list(self.source_sides.values()),
        }
        rows |= {"pretraining": self.pretraining} if self.pretraining else {}
        training = self.originals + self.translations + self.pretraining
        return {
            "data": self.checksums,
            "examples": {kind: digest_examples(own) if own else None for kind, own in rows.items()},
            "source_language": self.source_language,
            "training_languages": sorted({example.language for example in training}),
            "training_fingerprints": [row.serialize() for row in compute_fingerprints(training)],
            "test_is_translated": self.test_is_translated,
        }

    def get_test_properties(self) -> dict[str, Any]:
        """The entries of `results.json` that qualify the scores."""
        leak_keys = [key for key in ("test_is_training_data", "excluded_from_training") if getattr(self, key)]
        return {key: getattr(self, key) for key in ("test_is_translated", *leak_keys)}

    def format_summary(self) -> str:
        rows = {
            "pretraining": self.pretraining,
            "originals": self.originals,
            "translations": self.translations,
            "back-translation pairs": list(self.backtranslations.values()),
            "test (held out, translated)" if self.test_is_translated else "test": self.test,
            "validation": self.validation,
        }
        lines = []
        for kind, examples in rows.items():
            if counts := Counter(example.language for example in examples):
                lines.append(f"{kind}: " + ", ".join(f"{code} {count:,}" for code, count in counts.items()))
        return escape_control_characters("\n".join(lines + self.notes))


def load_experiment_data(
    arguments: DataArguments,
    translator_arguments: TranslatorArguments,
    *,
    translations: bool,
    pairs: bool,
    sources: bool = False,
) -> ExperimentData:
    plan = DataPlan(arguments, translations=translations, pairs=pairs, sources=sources)
    # Every file is read and checked first, as translating can take hours.
    data = _read_files(plan)
    _exclude_leaked_rows(data, arguments.allow_training_data)
    data.originals = limit_per_language(data.originals, arguments.max_train_samples)
    data.translations = (
        limit_per_language(data.translations, arguments.max_train_samples) if translations else []
    )
    data.pretraining = limit_per_language(data.pretraining, arguments.max_train_samples)
    data.test = limit_per_language(data.test, arguments.max_eval_samples)
    data.validation = limit_per_language(data.validation, arguments.max_eval_samples)
    if plan.backtranslations:
        validate_alignment(plan.originals, plan.backtranslations.corpus)
        data.backtranslations = join_pairs(data.originals, plan.backtranslations.corpus.examples)

    if plan.languages_to_translate:
        _add_translations(data, plan, translator_arguments, for_training=translations)
        # A test file may be the same translator's output under other ids.
        _exclude_leaked_rows(data, arguments.allow_training_data)
    if plan.pivot:
        originals = [example for example in data.originals if example.language == data.source_language]
        round_trips = backtranslate_examples(originals, plan.pivot, translator_arguments)
        data.backtranslations = join_pairs(originals, round_trips)
    if arguments.labelled_backtranslations:
        data.translations += _label_backtranslations(data, plan.pivot, translator_arguments)
    if not pairs:
        data.backtranslations = {}

    data.test_is_translated = any(not example.is_original for example in data.test)
    # Test questions take the model's path for originals, as a user's questions do.
    data.test = [replace(example, is_original=True) for example in data.test]
    # A named test set is never fitted to.
    data.calibration = data.validation or (
        _hold_out_calibration_rows(data, arguments.calibration_questions) if plan.test_files else data.test
    )
    if sources:
        _add_source_sides(data, plan, translator_arguments)
    return data


def _read_files(plan: DataPlan) -> ExperimentData:
    training_files = plan.original_files + plan.translated_files + plan.pretraining_files
    pair_files = [plan.backtranslations] if plan.backtranslations else []
    files = training_files + pair_files + plan.test_files + plan.validation_files + plan.source_side_files
    # The user's own files are read first, so that an error in one precedes any download.
    corpora = [file.corpus for file in files if not file.download]
    if missing := [
        file.source.name for file in files if file.download and not Path(str(file.source.path)).exists()
    ]:
        print(
            escape_control_characters(f"To download into {plan.data_dir}: {', '.join(missing)}"), flush=True
        )
    corpora += [file.corpus for file in files if file.download]
    notes = [each.format_summary() for each in corpora if each.repaired or each.dropped or each.unlabelled]

    for file in training_files:
        validate_trainable(file.corpus)
    translations = [file.corpus for file in plan.translated_files]
    training_corpora = [plan.originals, *translations]
    validate_unique_ids(example for corpus in training_corpora for example in corpus.examples)
    if plan.test_files:
        training = [example for corpus in training_corpora for example in corpus.trainable]
        test = get_scorable_examples([file.corpus for file in plan.test_files])
    else:
        for file in plan.original_files:
            validate_script(file.corpus)
        training, test = split_by_passage(plan.originals, translations, plan.source_language)

    validation = get_scorable_examples([file.corpus for file in plan.validation_files])
    if tested := find_leaked(validation, compute_fingerprints(test)):
        validation = [example for example in validation if example not in tested]
        if not validation:
            raise UserError("every question of --validation_files is a test question or its translation.")
        notes.append(f"{len(tested):,} test questions were excluded from the validation set")
    return ExperimentData(
        originals=[example for example in training if example.is_original],
        translations=[example for example in training if not example.is_original],
        pretraining=[example for file in plan.pretraining_files for example in file.corpus.trainable],
        test=test,
        validation=validation,
        source_language=plan.source_language,
        checksums=_get_checksums(files),
        notes=notes,
    )


def _hold_out_calibration_rows(data: ExperimentData, limit: int) -> list[Example]:
    ids = {example.id for example in select_calibration_rows(data.originals, limit)}
    rows = [replace(row, is_original=True) for row in data.originals + data.translations if row.id in ids]
    if rows:
        data.exclude_training_ids(ids)
        leaked = find_leaked(data.pretraining, compute_fingerprints(rows))
        data.pretraining = [example for example in data.pretraining if example not in leaked]
        data.notes.append(f"{len(rows):,} rows are held out of training to calibrate the scores")
    return rows


def _get_checksums(files: list[CorpusFile]) -> dict[str, str]:
    """Keyed by file name only, as they are published with a model. A repeated name gets a number."""
    checksums: dict[str, str] = {}
    for file in files:
        name = file.source.path.name if file.source.path else file.source.name
        if checksums.setdefault(name, file.corpus.sha256) != file.corpus.sha256:
            checksums[f"{name} ({len(checksums) + 1})"] = file.corpus.sha256
    return checksums


def _exclude_leaked_rows(data: ExperimentData, allow_training_data: bool | None) -> None:
    """Excluded from training and never from the test set, which must be the same for every method."""
    training = data.originals + data.translations
    if allow_training_data:
        data.test_is_training_data |= any(
            count_leaked(data.test, rows) for rows in (training, data.pretraining)
        )
        return
    scored = [compute_fingerprints(rows) for rows in (data.test, data.validation)]

    def find_leaked_ids(rows: list[Example]) -> set[str]:
        """By id, so that a leaked row's original and its other translations are excluded with it."""
        return {example.id for fingerprints in scored for example in find_leaked(rows, fingerprints)}

    row_count = len(training) + len(data.pretraining)
    leaked_ids, leaked_pretraining_ids = find_leaked_ids(training), find_leaked_ids(data.pretraining)
    if not leaked_ids and not leaked_pretraining_ids:
        return
    data.pretraining = [example for example in data.pretraining if example.id not in leaked_pretraining_ids]
    had_translations = bool(data.translations)
    data.exclude_training_ids(leaked_ids)
    if not data.originals or (had_translations and not data.translations):
        raise UserError(
            f"every {'translated' if data.originals else 'original'} training question is a test or "
            "validation question, or a translation of one. Name other --eval_files or --validation_files, "
            "or give --allow_training_data for a score that is marked as a training-set score."
        )
    count = row_count - len(data.originals) - len(data.translations) - len(data.pretraining)
    data.excluded_from_training += count
    data.notes.append(f"{count:,} rows were excluded from training: they are test or validation questions")


def _add_translations(
    data: ExperimentData, plan: DataPlan, translator: TranslatorArguments, for_training: bool
) -> None:
    held_out = [] if plan.test_files else [e for e in data.test if e.language == data.source_language]
    originals = [e for e in data.originals if e.language == data.source_language and for_training]
    examples = [*map(_assign_offsets, held_out), *originals]
    test_ids = {example.id for example in held_out}
    existing_keys = {(example.language, example.id) for example in plan.originals.examples}
    for language in plan.languages_to_translate:
        missing = [example for example in examples if (language, example.id) not in existing_keys]
        if skipped_count := len(examples) - len(missing):
            data.notes.append(f"--train_file has {skipped_count:,} ids in {language}: not translated")
        translated = translate_examples(missing, language, translator) if missing else []
        data.translations += [example for example in translated if example.id not in test_ids]
        data.test += [example for example in translated if example.id in test_ids]
        if dropped_count := len(missing) - len(translated):
            data.notes.append(
                f"translating to {language} dropped {dropped_count:,} of {len(missing):,} questions"
            )
    if for_training and not data.translations:
        raise UserError(
            f"no translation remains to train on ({'; '.join(data.notes)}). Give --method zero_shot to train "
            f"on the file as it is, or --train_file {data.source_language}=FILE to translate that part."
        )


def _assign_offsets(example: Example) -> Example:
    """Answer projection needs an offset. Scoring compares text only, so any occurrence serves a test row."""
    answers = [
        Span(span.text, example.context.find(span.text))
        if span.start is None and span.text.strip() and span.text in example.context
        else span
        for span in example.answers or ()
    ]
    return replace(example, answers=tuple(answers))


def _label_backtranslations(
    data: ExperimentData, pivot: str | None, translator: TranslatorArguments
) -> list[Example]:
    originals = [row for row in data.originals if (row.language, row.id) in data.backtranslations]
    if pivot:
        # From the cache, and with the sentence pairs that narrow the search.
        labelled = backtranslate_examples(originals, pivot, translator, labelled=True)
    else:
        pairs = [Pair(row, data.backtranslations[row.language, row.id]) for row in originals]
        labelled = report_and_filter_pairs(project_answers(pairs, translator), "back-translations")
    # Under the original's id, a row would be joined to the original's back-translation.
    return [replace(example, id=f"{example.id}-back") for example in labelled]


def _add_source_sides(data: ExperimentData, plan: DataPlan, translator: TranslatorArguments) -> None:
    """FILTER reads each question together with its version in the source language."""
    language = data.source_language

    def get_rows(corpus: Corpus, in_source_language: bool) -> list[Example]:
        return [row for row in corpus.examples if (row.language == language) == in_source_language]

    def validate_join(sources: list[Corpus], others: list[Corpus]) -> None:
        for source, other in product(sources, others):
            validate_alignment(
                replace(source, examples=get_rows(source, in_source_language=True)),
                replace(other, examples=get_rows(other, in_source_language=False)),
            )

    validate_join([plan.originals], [file.corpus for file in plan.translated_files])
    originals = [row for row in plan.originals.trainable if row.language == language]
    training_sides = _join_by_id(data.translations, originals)
    if not training_sides:
        raise NotApplicable(
            "FILTER reads each translation together with its original, and these translations share no ids "
            "with the originals."
        )
    scored = data.test + data.validation
    foreign = [example for example in scored if example.language != language]
    # Held-out questions have their originals.
    if sources := [f.corpus for f in plan.source_side_files] or ([] if plan.test_files else [plan.originals]):
        tests = [file.corpus for file in plan.test_files] or [plan.originals]
        validate_join(sources, tests + [file.corpus for file in plan.validation_files])
        test_sides = _join_by_id(foreign, [row for corpus in sources for row in get_rows(corpus, True)])
        if foreign and not test_sides:
            raise UserError(f"--eval_source_files has no {language} row with the id of a test question.")
    else:
        validate_language_pairs(translator, [(example.language, language) for example in foreign])
        pairs = translate_to_pairs(foreign, language, translator)
        test_sides = {pair.source: pair.translated for pair in pairs if not pair.drop_reason}
    data.notes.append(
        f"with a source side: {len(training_sides):,} of {len(data.translations):,} translations (others are "
        f"excluded), {len(test_sides):,} of {len(foreign):,} scored questions (others are read alone)"
    )
    data.source_sides = training_sides | test_sides | {e: e for e in scored if e.language == language}


def _join_by_id(examples: Sequence[Example], sources: Sequence[Example]) -> dict[Example, Example]:
    """By the whole id, or else by its long number where only one source has that."""

    def get_number(example: Example) -> str:
        return match[0] if (match := LONG_NUMBER.search(example.id)) else ""

    counts = Counter(map(get_number, sources))
    index = {number: source for source in sources if (number := get_number(source)) and counts[number] == 1}
    index |= {source.id: source for source in sources}
    return {e: source for e in examples if (source := index.get(e.id) or index.get(get_number(e)))}
