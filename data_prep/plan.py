"""The data flags of a training run, and the files and translations that they stand for."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from data_prep.datasets import BUILTIN_SOURCE_LANGUAGE, BuiltinDataset, CorpusFile, get_builtin_datasets
from data_prep.splits import merge_corpora
from data_prep.translation.corpora import (
    TranslatorArguments,
    validate_language_pairs,
)
from tea_qa.corpus.formats import resolve_source
from tea_qa.corpus.languages import get_default_pivot, normalize_language_code
from tea_qa.corpus.reading import Corpus
from tea_qa.errors import UserError
from tea_qa.flags import flag
from tea_qa.storage import get_default_data_directory


@dataclass
class DataArguments:
    """A file is named as `[LANG=]FILE`, and looked for in the working directory and then in `data_dir`."""

    dataset: str = flag("tydiqa", "The built-in data set: tydiqa, or the small model-written sample.")
    data_dir: str | None = flag(
        None, "Where downloads are looked for and kept. By default $TEA_QA_DATA, else the user's cache."
    )
    train_file: list[str] | None = flag(
        None, "Your labelled originals in any languages, each as [LANG=]FILE, in place of the built-in set."
    )
    pretrain_files: list[str] | None = flag(
        None, "General questions to train on first, for one epoch: [LANG=]FILE, or the sets squad and xquad."
    )
    column_mapping: list[str] | None = flag(
        None, "Which column of your files holds a field, as in context=review answers=span."
    )
    source_lang: str = flag("en", "The language of the originals, and of any file that names none.")
    translated_files: list[str] | None = flag(None, "Ready labelled translations to train on, as LANG=FILE.")
    target_langs: list[str] | None = flag(
        None,
        "Languages to train on translations in: the data set's own, else machine-translated. "
        "By default the data set's other languages, unless --translated_files is given.",
    )
    backtranslation_file: str | None = flag(None, "Ready back-translations of the originals, joined by id.")
    pivot: str | None = flag(
        None, "The language to back-translate the originals through. By default de, unless pairs are ready."
    )
    labelled_backtranslations: Literal["add"] | None = flag(
        None, "Find the answers in the back-translations and train on them too."
    )
    eval_files: list[str] | None = flag(
        None,
        "Test files as [LANG=]FILE, or built-in test sets such as sw=tydiqa, de=xquad or tydiqa. By default "
        "the data set's, or with --train_file a held-out tenth of its passages and their translations.",
    )
    eval_source_files: list[str] | None = flag(
        None,
        "For FILTER: the test and validation questions in the source language, joined by id. "
        "By default the translator makes them.",
    )
    validation_files: list[str] | None = flag(
        None,
        "Files for evaluation during training, named like --eval_files and sharing no question with them.",
    )
    max_train_samples: int | None = flag(None, "Train on at most this many questions per language.")
    max_eval_samples: int | None = flag(
        None, "Test and validate on at most this many questions per language."
    )
    calibration_questions: int = flag(
        200,
        "Training questions to hold out for calibrating the scores, at most a twentieth of them. "
        "None are held out where validation files or a held-out test set can serve.",
    )
    # None by default, because a report treats that like the absent setting of earlier runs.
    allow_training_data: bool | None = flag(
        None, "Train on test and validation questions too. The results are marked as a training-set score."
    )


class DataPlan:
    """The files to read and the translating to do. Planning validates the flags and downloads nothing."""

    def __init__(
        self, arguments: DataArguments, *, translations: bool, pairs: bool, sources: bool = False
    ) -> None:
        """The keywords say which rows the method needs."""
        for name in ("max_train_samples", "max_eval_samples"):
            if (limit := getattr(arguments, name)) is not None and limit < 1:
                raise UserError(f"--{name} must be at least 1, got {limit}.")
        if arguments.calibration_questions < 0:
            raise UserError(f"--calibration_questions must be >= 0, got {arguments.calibration_questions}.")
        self.data_dir = Path(arguments.data_dir or get_default_data_directory()).expanduser()
        self._datasets = get_builtin_datasets(self.data_dir)
        self.source_language = normalize_language_code(arguments.source_lang)
        self._column_mapping = arguments.column_mapping
        self._dataset, self.original_files = self._plan_originals(arguments)
        if not any(self.source_language in file.languages for file in self.original_files):
            self.source_language = self.original_files[0].languages[0]
        self.pretraining_files = self._resolve_files(arguments.pretrain_files, "pretraining")

        # Empty where the test set is held out of the training data.
        self.test_files = self._resolve_files(arguments.eval_files, "test") or list(
            self._dataset.test.values()
        )
        self.validation_files = self._resolve_files(arguments.validation_files, "test")
        self.source_side_files = self._resolve_files(arguments.eval_source_files if sources else None, "test")
        # A held-out test set includes translations, so then every method needs them.
        self.translated_files, self.languages_to_translate = (
            self._plan_translations(arguments) if translations or not self.test_files else ([], [])
        )
        self.backtranslations, self.pivot = (
            self._plan_pairs(arguments) if pairs or arguments.labelled_backtranslations else (None, None)
        )
        if translations and not self.translated_files and not self.languages_to_translate:
            raise UserError(
                "This method trains on translations, and none are named. Give --target_langs to make them or "
                "--translated_files LANG=FILE. To train on --train_file alone, in any language, give "
                "--method zero_shot."
            )
        for file in self.validation_files:
            if any(map(file.overlaps, self.test_files)):
                raise UserError(
                    f"--validation_files: {file.source.name} is a test file too, which would bias the test "
                    "score. Validate on other questions, or name other --eval_files."
                )

    @cached_property
    def originals(self) -> Corpus:
        return merge_corpora([file.corpus for file in self.original_files])

    def get_language_pairs(self) -> list[tuple[str, str]]:
        source = self.source_language
        round_trip = [(source, self.pivot), (self.pivot, source)] if self.pivot else []
        return [(source, target) for target in self.languages_to_translate] + round_trip

    def _plan_originals(self, arguments: DataArguments) -> tuple[BuiltinDataset, list[CorpusFile]]:
        names = [name for name, dataset in self._datasets.items() if dataset.originals]
        if arguments.dataset not in names:
            raise UserError(
                f"--dataset must be {' or '.join(names)}, got {arguments.dataset!r}. "
                "Give your own data as --train_file."
            )
        if arguments.train_file:
            return BuiltinDataset(), [self._resolve_file(spec) for spec in arguments.train_file]
        dataset = self._datasets[arguments.dataset]
        return dataset, [_select_language(dataset.originals, self.source_language, arguments.dataset)]

    def _plan_translations(self, arguments: DataArguments) -> tuple[list[CorpusFile], list[str]]:
        source = self.source_language
        files = [self._resolve_file(spec, is_original=False) for spec in arguments.translated_files or []]
        targets = list(dict.fromkeys(map(normalize_language_code, arguments.target_langs or [])))
        if source in targets:
            raise UserError(f"--target_langs includes {source}, which is the language of the originals.")
        for file in files:
            if source in file.languages:
                raise UserError(
                    f"--translated_files: {file.source.name} is read as {source}, like the originals. "
                    "Name its language as LANG=FILE, or give back-translations as --backtranslation_file."
                )
            if repeated := [language for language in targets if language in file.languages]:
                raise UserError(
                    f"{repeated[0]} is in both --target_langs and --translated_files. Remove one."
                )
        if not files and not targets:
            targets = [language for language in self._dataset.test if language != source]
        builtin = self._dataset.translations if source == BUILTIN_SOURCE_LANGUAGE else {}
        files += [builtin[language] for language in targets if language in builtin]
        return files, [language for language in targets if language not in builtin]

    def _plan_pairs(self, arguments: DataArguments) -> tuple[CorpusFile | None, str | None]:
        if arguments.backtranslation_file and arguments.pivot:
            raise UserError("Give --backtranslation_file for ready pairs or --pivot to make them, not both.")
        if arguments.backtranslation_file:
            return self._resolve_file(arguments.backtranslation_file, is_original=False), None
        if self._dataset.backtranslations and not arguments.pivot:
            return self._dataset.backtranslations, None
        pivot = normalize_language_code(arguments.pivot or get_default_pivot(self.source_language))
        if pivot == self.source_language:
            raise UserError(f"--pivot must differ from {pivot}, the language of the originals.")
        return None, pivot

    def _resolve_files(
        self, specs: list[str] | None, role: Literal["test", "pretraining"]
    ) -> list[CorpusFile]:
        """A name stands for the built-in set's files that have this role."""
        files = []
        for spec in specs or []:
            language, _, name = spec.rpartition("=")
            if not (builtin := getattr(self._datasets.get(name), role, None)):
                files.append(self._resolve_file(spec))
            elif language:
                files.append(_select_language(builtin, language, name))
            else:
                files.extend(builtin.values())
        return files

    def _resolve_file(self, spec: str, is_original: bool = True) -> CorpusFile:
        source = resolve_source(spec, self.data_dir)
        return CorpusFile(source, self.source_language, is_original, column_mapping=self._column_mapping)


def _select_language(files: dict[str, CorpusFile], language: str, dataset_name: str) -> CorpusFile:
    language = normalize_language_code(language)
    if language not in files:
        raise UserError(f"{dataset_name} has such questions in {', '.join(files)}, and none in {language}.")
    return files[language]


def validate_data_arguments(
    arguments: DataArguments, translator_arguments: TranslatorArguments, **needs: bool
) -> None:
    """`needs` are the keywords of `DataPlan`."""
    validate_language_pairs(translator_arguments, DataPlan(arguments, **needs).get_language_pairs())
