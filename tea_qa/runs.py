"""Run directories and score sheets: the one module that reads or writes them."""

import hashlib
import json
import os
import platform
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import cache
from importlib.metadata import version
from pathlib import Path, PureWindowsPath
from typing import Any

from filelock import FileLock, Timeout

from tea_qa.corpus.example import Example, digest_examples, group_by_language
from tea_qa.corpus.formats import HUB_NAME, HUB_PREFIX, LANGUAGE_PREFIX
from tea_qa.corpus.languages import get_default_pivot
from tea_qa.corpus.writing import write_corpus
from tea_qa.errors import UserError, escape_control_characters
from tea_qa.scoring.results import (
    MEASURES,
    SUMMARY_HEADINGS,
    Json,
    Predictions,
    Questions,
    describe_scoring,
    format_table,
    is_answerable,
    score_questions,
)
from tea_qa.storage import write_atomically, write_json

FORMAT_VERSION = 2
RECORD, RESULTS, LOG, QUESTIONS, LOCK = "run.json", "results.json", "log.json", "questions.json", ".lock"
PREDICTIONS, TEST_CORPUS = "predictions", "test.json"
SUFFIX = ".sheet.json"
# Sheets are published, so they take only these keys of a record.
SHEET_RECORD_KEYS = ("label", "settings", "path_digests", "provenance", "examples", "versions")
SHEET_QUESTION_KEYS = (*MEASURES, "id", "is_answerable", "digest")
PACKAGES = ("tea-qa", "torch", "transformers", "accelerate", "datasets", "tokenizers")

FILE_SETTINGS = set(
    """train_file pretrain_files translated_files backtranslation_file eval_files eval_source_files
    validation_files glossary_file""".split()
)
TRANSLATOR_SETTINGS = set(
    """translator translation_model translation_beams translation_device translation_base_url glossary_file
    translation_concurrency translation_timeout alignment_model min_answer_confidence""".split()
)
# These only select or generate examples, so the digests of the examples identify their effect.
DATA_SETTINGS = FILE_SETTINGS | TRANSLATOR_SETTINGS | {"column_mapping", "calibration_questions"}

# In the order of the paper's Table 1.
METHOD_LABELS = {"zero_shot": "Zero-shot"} | {m: m.upper() for m in "stt filter tag tst grl tea".split()}
# The settings that a label shows, with their values in the paper's baselines.
LABEL_SETTINGS = {
    "labelled_backtranslations": None,
    "map_detach": False,
    "map_loss": "none",
    "map_pooling": "mean",
    "map_weight": 1.0,
    "projection": "none",
    "projection_init": "random",
    "projection_layer": "transformer",
}
ABLATION_LABELS = {
    "STT, labelled_backtranslations=add": "(1) STT + back-translations",
    "STT, projection=all": "(2) STT + params",
    "TEA, projection=top": "(3) TOP",
    "TEA, projection_layer=mlp": "(4) MLP in OTP",
    "TEA, map_loss=mse": "(5) MSE loss",
}


def create_record(settings: Json, argument_classes: Iterable[Any]) -> Json:
    """The part of run.json that is known before any data is read. It holds no directory names.

    `provenance` has the flags that differ from their defaults in the dataclasses `argument_classes`, and the
    base model's Hub name: later, or elsewhere, the directory `models/base` would look like one.
    """
    defaults = {flag.name: flag.default for cls in argument_classes for flag in fields(cls)}
    portable = json.loads(json.dumps(_strip_directories(settings)))
    flags = {
        name: portable[name]
        for name, value in settings.items()
        if name != "method_code" and value not in (defaults.get(name), None, [], {})
    }
    model = settings["model_name_or_path"]
    paths = {name: str(value) for name, value in settings.items() if os.sep in str(value)}
    paths["model_name_or_path"] = model
    return {
        "label": _create_label(settings),
        "settings": portable,
        "path_digests": {
            name: _digest_path(Path(path))
            for name, path in paths.items()
            if name not in DATA_SETTINGS and os.path.exists(path)
        },
        "provenance": {"flags": flags, "base_model": model if _is_hub_model(model) else None},
    }


def _create_label(settings: Json) -> str:
    """The method, then its own flags where they differ from the paper's."""
    method: str = settings["method"]
    paper_values = LABEL_SETTINGS | ({"projection": "otp", "map_loss": "cosine"} if method == "tea" else {})
    changed = [name for name, value in paper_values.items() if settings.get(name) not in (None, value)]
    label = METHOD_LABELS.get(method, method) + "".join(f", {name}={settings[name]}" for name in changed)
    return ABLATION_LABELS.get(label, label)


def _get_effective_settings(settings: Json, digests: Json) -> Json:
    """Omit the settings without effect on a run whose kinds of examples have these `digests`."""
    uses_pairs = digests.get("pairs") or settings.get("labelled_backtranslations")
    uses_pivot = uses_pairs and not settings.get("backtranslation_file")
    may_translate = uses_pivot or settings.get("target_langs") or settings.get("labelled_backtranslations")
    is_used = dict.fromkeys(TRANSLATOR_SETTINGS, may_translate or digests.get("source_sides")) | {
        "dataset": not settings.get("train_file"),
        "translated_files": digests.get("translations"),
        "target_langs": digests.get("translations"),
        "backtranslation_file": uses_pairs,
        "pivot": uses_pivot,
        "eval_source_files": digests.get("source_sides"),
        "validation_files": settings.get("load_best_model_at_end"),
        **dict.fromkeys(("crop_fraction", "negative_fraction"), not settings.get("all_windows")),
    }
    resolved = settings | {
        "pivot": settings.get("pivot") or get_default_pivot(settings.get("source_lang", ""))
    }
    return {name: value for name, value in resolved.items() if is_used.get(name, True)}


def split_language(spec: str) -> tuple[str | None, str]:
    match = LANGUAGE_PREFIX.fullmatch(spec)
    return (match[1], match[2]) if match and not os.path.exists(spec) else (None, spec)


def _strip_directories(settings: Json) -> Json:
    """Reduce each path to its last component, and a server's address to a placeholder."""

    def strip_value(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [strip_value(name, item) for item in value]
        if not isinstance(value, str):
            return value
        if name.endswith("_url"):
            return "URL"
        language, path = split_language(value)
        is_path = name in FILE_SETTINGS or os.path.isabs(path) or os.path.exists(path)
        if path.startswith(HUB_PREFIX) or not (is_path or ("model" in name and not _is_hub_model(path))):
            return value
        basename = PureWindowsPath(path).name or "."  # Splits at both kinds of slash.
        return f"{language}={basename}" if language else basename

    return {name: strip_value(name, value) for name, value in settings.items()}


def _is_hub_model(name: str) -> bool:
    return bool(HUB_NAME.fullmatch(name)) and not os.path.exists(name)


def _digest_path(path: Path) -> str:
    """The digest of a file, or of the config and weights in a model directory."""
    digest = hashlib.sha256()
    weights = sorted(path.glob("*.safetensors")) or sorted(path.glob("*.bin"))
    for file in [path] if path.is_file() else [*path.glob("config.json"), *weights]:
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()


def _migrate_record(record: Json, format_version: int, path: Path) -> Json:
    """Give the record of a run or a sheet the current keys. Its `format_version` stays as written."""
    if format_version > FORMAT_VERSION:
        raise UserError(f"{path} has format_version {format_version}, of a newer tea-qa. Upgrade to read it.")
    if format_version == FORMAT_VERSION:
        return record
    settings = {"projection_init": "random", "all_windows": True} | record["settings"]
    flags = record["provenance"]["flags"]
    basenames = {name: value for name, value in flags.items() if name in FILE_SETTINGS or "model" in name}
    # Format 1 has no digest of a local model. That of its path keeps two models of one name apart.
    path_digest = hashlib.sha256(ascii(settings["model_name_or_path"]).encode()).hexdigest()
    return record | {
        "label": _create_label(settings),
        "settings": _get_effective_settings(settings | basenames, record["examples"]),
        "path_digests": {} if record["provenance"]["base_model"] else {"model_name_or_path": path_digest},
    }


def _convert_scores(entry: Json) -> Json:
    """Raises where a score is missing or not a number."""
    return entry | {measure: float(entry[measure]) for measure in MEASURES}


@dataclass(eq=False)
class Run:
    """A finished run, read from its directory or from a score sheet."""

    path: Path
    record: Json
    results: Json
    log: list[Json]
    # A directory also supplies each question's text, answers and prediction. Old runs have no `digest`.
    questions: Questions

    def __post_init__(self) -> None:
        # Sorted, as a JSON formatter may have reordered the keys.
        languages = dict(sorted(self.results["languages"].items()))
        for language, summary in languages.items():
            if len(self.questions.get(language, ())) != summary["questions"]:
                raise ValueError(f"its scores and its summary disagree on the questions in {language}")
        self.questions = {code: list(map(_convert_scores, self.questions[code])) for code in languages}
        self.results = self.results | {key: _convert_scores(self.results[key]) for key in SUMMARY_HEADINGS}

    @property
    def has_texts(self) -> bool:
        return not _is_sheet(self.path)

    @property
    def is_external(self) -> bool:
        """Whether the scores are of a model, or of predictions, whose training is not on record."""
        return "seed" not in self.record["settings"]

    @property
    def seed(self) -> str:
        seeds = map(self.record["settings"].get, ("seed", "data_seed"))
        return "/".join(str(seed) for seed in dict.fromkeys(seeds) if seed is not None)

    @property
    def update_count(self) -> int | None:
        """Each stage ends with an entry that has its runtime, and counts its steps from 0."""
        return sum(entry["step"] for entry in self.log if "train_runtime" in entry) or None

    def find_validation_scores(self) -> tuple[str, Json] | None:
        """An identifier of the validation set and its metrics, and the saved model's average scores on it."""
        if validation := self.results.get("validation"):
            return validation["labels_digest"] + describe_scoring(validation), validation["avg"]
        # Earlier versions have only the log, and the names of the files.
        settings = self.record["settings"]
        entries = [{m: entry[f"eval_{m}"] for m in MEASURES} for entry in self.log if "eval_f1" in entry]
        if not entries:
            return None
        if settings.get("load_best_model_at_end"):
            entries = [max(entries, key=lambda scores: scores[settings["metric_for_best_model"] or "f1"])]
        return str(self.record["provenance"]["flags"].get("validation_files")), entries[-1]


class RunDirectory:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._lock = FileLock(self.path / LOCK)
        self._is_new = not self.path.exists()

    def is_finished(self) -> bool:
        return (self.path / RESULTS).exists() and (self.path / RECORD).exists()

    def has_saved_work(self) -> bool:
        return self.is_finished() or any(self.path.glob("**/*.safetensors"))

    def read_record(self) -> Json:
        with _translate_read_errors(self.path):
            record = _read_json(self.path / RECORD)
            record = _migrate_record(record, record["format_version"], self.path)
            return {key: record[key] for key in SHEET_RECORD_KEYS} | record

    def read_results(self) -> Json:
        with _translate_read_errors(self.path):
            return _read_json(self.path / RESULTS)

    def acquire_lock(self) -> None:
        """Exclude other writers. A finished run needs no lock, and may be on a read-only file system."""
        if self.is_finished():
            return
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            raise UserError(f"another run is writing to {self.path}; choose another --output_dir") from None

    def release_lock(self) -> None:
        was_locked = self._lock.is_locked
        self._lock.release()
        # A rejected run leaves nothing that a report would list as unfinished.
        if was_locked and {entry.name for entry in self.path.iterdir()} <= {LOCK}:
            (self.path / LOCK).unlink(missing_ok=True)
            if self._is_new:
                self.path.rmdir()

    def validate_resume_state(self, record: Json) -> None:
        """Raise UserError, and write nothing, unless the run of `record` may start, resume or be shown here.

        Call it before `acquire_lock`, and again whenever `record` has gained the data's keys or `features`.
        """
        if all(entry.name.startswith(".") for entry in self.path.glob("*")):
            return
        try:
            stored = self.read_record()
        except UserError as error:
            message = f"{self.path} holds files that are not a run's. Choose another --output_dir"
            raise UserError(f"{message}\n{error}" if (self.path / RECORD).exists() else message) from None
        is_finished = self.is_finished()
        if not self.has_saved_work():
            return
        if stored["format_version"] == 1 and not is_finished:
            markers = list(self.path.glob("**/complete")) or list(self.path.glob("**/*.safetensors"))
            raise UserError(
                f"{self.path} holds an unfinished run of tea-qa 0.1.0, which cannot resume: this version "
                "computes other windows and labels. Nothing was deleted. To train on from its weights, give "
                f"--model_name_or_path {max(markers, key=os.path.getmtime).parent} and another --output_dir"
            )
        for subject, changes in _find_changes(stored, record, is_finished):
            if changes:
                raise UserError(
                    f"{self.path} holds {'a finished' if is_finished else 'an unfinished'} run with other "
                    f"{subject} ({'; '.join(changes)}). Choose another --output_dir, or delete the directory"
                )

    def write_record(self, record: Json, training_arguments: Json) -> None:
        content = record | {
            "settings": _get_effective_settings(record["settings"], record["examples"]),
            "training_arguments": _strip_directories(training_arguments),
            "versions": {"python": platform.python_version()} | {name: version(name) for name in PACKAGES},
        }
        write_json(self.path / RECORD, {"format_version": FORMAT_VERSION, **content})

    def write_results(
        self, examples: Sequence[Example], predictions: Predictions, results: Json, log: list[Any]
    ) -> None:
        write_corpus(self.path / TEST_CORPUS, examples)
        write_json(self.path / QUESTIONS, _score_questions(examples, predictions, results))
        for language, texts in predictions.items():
            write_json(self.path / PREDICTIONS / f"{language}.json", texts)
        write_json(self.path / LOG, log)
        # Last, because it marks the run as finished.
        write_json(self.path / RESULTS, results)

    def format_summary(self) -> str:
        """A finished run's first answers, right or wrong, and its scores."""
        run, lines = read_run(self.path), [""]
        for language, questions in list(run.questions.items())[:3]:
            for question in questions[:2]:
                gold = next(iter(question["answers"]), "")
                lines.append(f"[{language}] {question['question']!r}")
                lines.append(f"     {question['prediction']!r} (gold: {gold!r})")
        lines += ["", format_table(run.results, run.record["label"])]
        lines.append(f"The model, predictions/, {TEST_CORPUS} and {RESULTS} are in {self.path}")
        return escape_control_characters("\n".join(lines))


def _find_changes(stored: Json, record: Json, is_finished: bool) -> Iterator[tuple[str, list[str]]]:
    """Yield each subject on which two records must agree, with the descriptions of their differences."""
    old, new = stored["settings"], _get_effective_settings(record["settings"], stored["examples"])
    old_flags, new_flags = stored["provenance"]["flags"], record["provenance"]["flags"]
    old_digests = stored["path_digests"] if stored["format_version"] > 1 else {}
    digested = old_digests.keys() & record["path_digests"].keys()
    # A default that a later version adds or changes does not make a finished run another command's.
    names = {*old_flags, *new_flags, *(() if is_finished else old)} - {"method_code"}
    names = (names & new.keys()) - DATA_SETTINGS - digested
    changes = [f"{n} was {old.get(n)} and is now {new[n]}" for n in sorted(names) if old.get(n) != new[n]]
    changes += [f"{n} has other content" for n in digested if old_digests[n] != record["path_digests"][n]]
    yield "settings", changes
    if "method_code" in old and old["method_code"] != new.get("method_code"):
        yield "code", [f"the source code of --method {old['method']} has changed since the run started"]
    if "data" in record:
        files = {digest: name for name, digest in [*stored["data"].items(), *record["data"].items()]}
        changed_digests = {*stored["data"].values()} ^ {*record["data"].values()}
        yield "data", sorted({files[digest] for digest in changed_digests})
        # The same files and flags can give other examples in a later version, or when translated again.
        has_same_flags = all(old_flags.get(n) == new_flags.get(n) for n in (*DATA_SETTINGS, "target_langs"))
        if not (is_finished and has_same_flags and stored["data"] == record["data"]):
            kinds = [k for k, digest in stored["examples"].items() if record["examples"][k] != digest]
            yield "data", [f"the {kind} examples differ" for kind in kinds]
    if "features" in record and stored["features"] != record["features"]:
        yield "features", ["the tokenizer, the windows or the labels differ"]


def _score_questions(examples: Sequence[Example], predictions: Predictions, results: Json) -> Questions:
    """A question's `digest` identifies it in another test set, where its id may differ or be reused."""
    digest_context = cache(_digest_text)
    questions: Questions = {}
    for language, own in group_by_language(examples).items():
        questions[language] = score_questions(
            own, predictions[language], results["languages"][language]["metric"]
        )
        for example, question in zip(own, questions[language], strict=True):
            content = [example.question, digest_context(example.context), sorted(set(question["answers"]))]
            question |= {"question": example.question, "digest": _digest_text(json.dumps(content))}
    return questions


def _digest_text(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=6).hexdigest()


def find_runs(paths: Iterable[Path]) -> list[Path]:
    """The run directories in or under `paths`, finished or not, and then the score sheets; each once."""
    found: dict[Path, Path] = {}
    for path in paths:
        if not path.is_dir() and not _is_sheet(path):
            raise UserError(f"{path} is not a directory or a *{SUFFIX} file.")
        runs = list(_walk_runs(path, set()))
        if not runs:
            raise UserError(f"{path} holds no run: there is no {RECORD} or *{SUFFIX} in it or below it.")
        for run in runs:
            found.setdefault(run.resolve(), run)
    # Of a run and its sheet the first counts, and only the directory has the texts.
    return sorted(found.values(), key=_is_sheet)


def _walk_runs(path: Path, visited: set[Path]) -> Iterator[Path]:
    if path.resolve() in visited:  # Symbolic links can form a cycle.
        return
    visited.add(path.resolve())
    # A run that is still preparing its data has only its lock.
    if _is_sheet(path) or (path / RECORD).exists() or os.listdir(path) == [LOCK]:
        yield path
        return
    for entry in sorted(path.iterdir()):
        if (entry.is_dir() or _is_sheet(entry)) and not entry.name.startswith("."):
            yield from _walk_runs(entry, visited)


def is_run_directory(path: Path) -> bool:
    """Other programs also write a run.json. A truncated one still counts, so that reading reports it."""
    return (path / RECORD).is_file() and b'"format_version"' in (path / RECORD).read_bytes()


def is_finished(path: Path) -> bool:
    return _is_sheet(path) or RunDirectory(path).is_finished()


def _is_sheet(path: Path) -> bool:
    return path.name.endswith(SUFFIX) and path.is_file()


def read_run(path: Path) -> Run:
    with _translate_read_errors(path):
        if _is_sheet(path):
            sheet = _read_json(path)
            format_version = sheet["format_version"]
            record = _migrate_record(sheet.get("run"), format_version, path)
            results, log, questions = sheet["results"], sheet["log"], {}
            for language, scores in sheet["scores"].items():
                keys = [key for key in SHEET_QUESTION_KEYS if key in scores]
                rows = enumerate(zip(*map(scores.get, keys), strict=False))
                # An old sheet has no ids, so its questions count as unrelated.
                questions[language] = [
                    {"id": f"{language}-{index}"} | dict(zip(keys, row, strict=True)) for index, row in rows
                ]
        else:
            record = RunDirectory(path).read_record()
            format_version = record["format_version"]
            results, log, questions = (_read_json(path / name) for name in (RESULTS, LOG, QUESTIONS))
            for language in results["languages"]:
                predictions = _read_json(path / PREDICTIONS / f"{language}.json")
                for question in questions.get(language, ()):
                    question["prediction"] = predictions.get(question["id"], "")
                    question["is_answerable"] = is_answerable(question["answers"])
        # Format 1 split Korean at spaces under this name, so its scores must not be compared with today's.
        korean = results["languages"].get("ko", {})
        if format_version == 1 and korean.get("metric") == "characters":
            korean["metric"] = "characters-0.1.0"
        return Run(path, {key: record[key] for key in SHEET_RECORD_KEYS}, results, log, questions)


def _read_json(path: Path) -> Any:
    try:
        # A format 1 log may hold Infinity or NaN, which are not JSON.
        return json.loads(path.read_bytes(), parse_constant=lambda _: None)
    except FileNotFoundError:
        raise KeyError(path.name) from None
    except ValueError:
        raise ValueError(f"{path.name} is not JSON") from None


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise UserError(f"{path} is damaged, or was not written by tea-qa ({cause}).") from None


def create_external_record(label: str, paths: Sequence[Path]) -> Json:
    """The record of a model, or of predictions, that no finished run made. `paths` are their local files."""
    digests = sorted(_digest_path(path) for path in paths if path.exists())
    return dict.fromkeys(SHEET_RECORD_KEYS, {}) | {
        "label": label,
        "path_digests": {"files": _digest_text("".join(digests))} if digests else {},
        "provenance": {"flags": {}, "base_model": None},
    }


def write_evaluation_sheet(
    path: Path,
    record: Json,
    log: list[Json],
    examples: Sequence[Example],
    predictions: Predictions,
    results: Json,
) -> None:
    """Write the sheet that the run of `record` would have if `examples` had been its test set."""
    record = record | {"examples": record["examples"] | {"test": digest_examples(examples)}}
    # The groups' names are the user's text.
    results = {"test_is_translated": False} | {k: v for k, v in results.items() if k != "groups"}
    write_sheets([(path, Run(path, record, results, log, _score_questions(examples, predictions, results)))])


def replace_test_files(record: Json, files: Sequence[str]) -> Json:
    settings = _strip_directories({"eval_files": list(files), "max_eval_samples": None})
    return record | {"settings": record["settings"] | settings}


def write_sheets(sheets: Sequence[tuple[Path, Run]]) -> None:
    """Write each run to its path. A sheet can be all that is left of a run, so none is replaced."""
    for path, run in sheets:
        # The sheet of an earlier version has only the measures of each question.
        if path.exists() and _create_sheet(read_run(path), MEASURES) != _create_sheet(run, MEASURES):
            raise UserError(f"{path} holds another run's sheet. Delete it, or write the sheet elsewhere.")
    for path, run in sheets:
        if not path.exists():
            with write_atomically(path) as temporary_path:
                content = _create_sheet(run, SHEET_QUESTION_KEYS)
                temporary_path.write_text(json.dumps(content, separators=(",", ":")) + "\n")


def _create_sheet(run: Run, question_keys: Sequence[str]) -> Json:
    # An id may be the user's text, and the intervals need to know only which ids are equal.
    numbers: dict[str, int] = {}
    scores = {}
    for language, own in run.questions.items():
        rows = [question | {"id": numbers.setdefault(question["id"], len(numbers))} for question in own]
        scores[language] = {key: [row[key] for row in rows] for key in question_keys if key in rows[0]}
    return {
        "format_version": FORMAT_VERSION,
        "run": run.record,
        "results": run.results,
        # The run's own test scores would contradict those on another test set.
        "log": [entry for entry in run.log if "test_f1" not in entry],
        "scores": scores,
    }
