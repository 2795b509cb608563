"""Upload a finished run to the Hugging Face Hub, with its model card."""

import argparse
import json
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, EvalResult, HfApi, ModelCardData, RepoUrl, get_token
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError
from huggingface_hub.utils import httpx, validate_repo_id
from tabulate import tabulate

from tea_qa.corpus.formats import HUB_PREFIX
from tea_qa.corpus.languages import normalize_language_code
from tea_qa.errors import UserError
from tea_qa.report.formatting import create_fence, format_code_span
from tea_qa.runs import RECORD, RESULTS, Json, RunDirectory, split_language
from tea_qa.scoring.results import ANSWERABILITY_SUBSETS, MEASURES, SUMMARY_HEADINGS, describe_test_caveats

# Nothing else is uploaded: a run directory also holds predictions and checkpoints, and perhaps user data.
MODEL_FILES = ("model.safetensors", "tokenizer.json", "config.json", "tokenizer_config.json")
# Transformers copies such keys from a base model's config files. Loading does not need them.
LOCAL_KEY = re.compile(r".*_(path|file|dir)|(use_auth_|hub_|hf_)?token")
LOGIN_ADVICE = "Run `hf auth login`, or set HF_TOKEN, with a token that may write to the repository."

TASK = "question-answering"
MEASURE_NAMES = {"exact_match": "Exact match", "f1": "F1"}
BUILTIN_HUB_DATASETS = {
    "squad": "rajpurkar/squad",
    "tydiqa": "google-research-datasets/tydiqa",
    "xquad": "google/xquad",
}
ROUTES = {
    "otp": "Original text passes through an extra layer before the answer head; translated text skips it.",
    "top": "Translated text passes through an extra layer before the answer head; original text skips it.",
    "all": "All text passes through an extra layer before the answer head.",
    "none": "There is no extra layer between the encoder and the answer head.",
}


def validate_hub_access(repo_id: str | None, token: str | None, private: bool) -> None:
    """Create the repository, empty, if it is new: no other request proves that `token` may write to it."""
    api = _create_api(repo_id, token)
    with _translate_hub_errors(f"cannot push to {repo_id}"):
        _open_repository(api, str(repo_id), private)


def push_run(
    path: Path, repo_id: str, token: str | None, private: bool, license_id: str | None = None
) -> str:
    """Upload the model and its card in one commit, and return the repository's URL."""
    if missing := [name for name in (RECORD, RESULTS, *MODEL_FILES) if not (path / name).is_file()]:
        raise UserError(f"{path} is not the directory of a finished run: it has no {missing[0]}.")
    record, results = RunDirectory(path).read_record(), RunDirectory(path).read_results()
    # Only training writes this key. The card would credit other scores to the run's test sets.
    if "test_is_translated" not in results:
        raise UserError(f"{path / RESULTS} is not as training wrote it. Restore the original.")
    if record["settings"]["method"] == "filter":
        raise UserError(f"{path} holds a FILTER baseline, which nobody could load from the Hub as trained.")
    configs = {name: _read_config(path / name) for name in MODEL_FILES if name.endswith("config.json")}
    code_files = ["modeling_tea.py"] if "auto_map" in configs["config.json"] else []
    files: dict[str, Path | bytes] = {name: path / name for name in (*MODEL_FILES, *code_files)}
    files |= {name: json.dumps(config, indent=2).encode() for name, config in configs.items()}

    api = _create_api(repo_id, token)
    retry_command = ["tea-qa", "push", str(path), repo_id]
    retry_command += ([] if private else ["--public"]) + (["--license", license_id] if license_id else [])
    advice = f"\nThe run is unchanged in {path}. To try again: {shlex.join(retry_command)}"
    with _translate_hub_errors(f"the upload to {repo_id} failed", advice):
        url = _open_repository(api, repo_id, private)
        license_id = license_id or _get_license(api, record["provenance"]["base_model"])
        card = create_model_card(url.repo_id, record, results, configs["config.json"], license_id)
        files["README.md"] = card.encode()
        additions = [CommitOperationAdd(name, content) for name, content in files.items()]
        api.create_commit(url.repo_id, additions, commit_message="Upload a model trained with tea-qa")
    return str(url)


def _create_api(repo_id: str | None, token: str | None) -> HfApi:
    if not repo_id:
        raise UserError("name the repository to push to, as in --hub_model_id OWNER/NAME.")
    try:
        validate_repo_id(repo_id)
    except ValueError as error:
        raise UserError(f"the repository needs a name of the form OWNER/NAME. {error}") from None
    if not (token := (token or get_token() or "").strip()):
        raise UserError(f"you are not logged in to the Hugging Face Hub. {LOGIN_ADVICE}")
    # The HTTP client would refuse it too, but print it in its message.
    if not re.fullmatch(r"[!-~]+", token):
        raise UserError(f"the Hub token holds a space or a non-ASCII character. {LOGIN_ADVICE}")
    return HfApi(token=token)


def _open_repository(api: HfApi, repo_id: str, private: bool) -> RepoUrl:
    url = api.create_repo(repo_id, private=private, exist_ok=True)
    api.auth_check(url.repo_id, write=True)
    # Changing it here would also show, or hide, all that the repository already holds.
    if bool(api.model_info(url.repo_id).private) != private:
        visibility, action = ("public", "add") if private else ("private", "leave out")
        raise UserError(
            f"{url.repo_id} exists and is {visibility}. Choose another name, change that at "
            f"{url}/settings, or {action} --public (in training, --hub_private_repo false)."
        )
    return url


def _get_license(api: HfApi, base_model: str | None) -> str:
    try:
        card = api.model_info(base_model).card_data if base_model else None
    except RepositoryNotFoundError:
        card = None
    # "other" points at terms that lie in the base model's repository.
    return card.license if card and card.license not in (None, "other") else "unknown"


def _read_config(path: Path) -> Json:
    def drop_local_keys(values: Json) -> Json:
        return {key: value for key, value in values.items() if not LOCAL_KEY.fullmatch(key)}

    try:
        return json.loads(path.read_bytes(), object_hook=drop_local_keys)
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}.") from None


@contextmanager
def _translate_hub_errors(subject: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    # The client reports a card that the Hub rejects as ValueError, and a lost large file as RuntimeError.
    except (httpx.HTTPError, OSError, ValueError, RuntimeError) as error:
        cause = " ".join(str(error).split())
        if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403):
            cause = f"the Hub refuses the token ({error.server_message or 'no reason given'}). {LOGIN_ADVICE}"
        elif isinstance(error, httpx.TransportError):
            cause = f"the Hub cannot be reached ({cause})."
        raise UserError(f"{subject}: {cause}{advice}") from error


def main(argv: list[str]) -> None:
    """Upload a finished run's model, with a model card, to the Hugging Face Hub."""
    parser = argparse.ArgumentParser(prog="tea-qa push", description=main.__doc__)
    parser.add_argument("directory", type=Path, metavar="DIR", help="the run directory")
    parser.add_argument("repo_id", metavar="REPO_ID", help="OWNER/NAME, or NAME for one of your own")
    parser.add_argument("--public", action="store_true", help="anyone may see it (default: private)")
    parser.add_argument(
        "--license", metavar="ID", help="the Hub's name for it, such as cc-by-4.0 (default: the base model's)"
    )
    args = parser.parse_args(argv)
    url = push_run(args.directory, args.repo_id, None, private=not args.public, license_id=args.license)
    print(f"Pushed to {url} ({'public' if args.public else 'private'})")


def create_model_card(repo_id: str, record: Json, results: Json, config: Json, license_id: str) -> str:
    """`record`, `results` and `config` hold the run's run.json, results.json and config.json."""
    settings, base_model = record["settings"], record["provenance"]["base_model"]
    specs = settings.get("train_file") or settings["dataset"]
    originals = specs if isinstance(specs, list) else [specs]
    has_code = "auto_map" in config
    route = ROUTES[config.get("projection", "none")]
    method = f"The method is {format_code_span(settings['method'])}. {route}"
    if settings.get("map_loss") not in (None, "none"):
        loss = format_code_span(settings["map_loss"])
        method += f" A {loss} loss draws together the vectors of each original and of its back-translation."
    template = (files("tea_qa") / "model_card.md").read_text()
    return template.format(
        metadata=_create_metadata(repo_id, record, results, originals, license_id).to_yaml(),
        repo_id=repo_id,
        name=format_code_span(repo_id),
        base_model=format_code_span(base_model) if base_model else "a local checkpoint",
        source_language=format_code_span(record["source_language"]),
        transformers=format_code_span(record["versions"]["transformers"]),
        remote_code_note=" The flag runs `modeling_tea.py` from this repository." if has_code else "",
        remote_code=", trust_remote_code=True" if has_code else "",
        scores=_format_scores(record, results),
        method=method,
        command=_format_command(record["provenance"]["flags"]),
        originals="tea-qa's model-written sample"
        if originals == ["sample"]
        else ", ".join(map(format_code_span, originals)),
        languages=", ".join(map(format_code_span, record["training_languages"])),
        files="\n".join(
            f"- {format_code_span(n)}, SHA-256 `{digest}`" for n, digest in record["data"].items()
        ),
        versions=", ".join(format_code_span(f"{name} {value}") for name, value in record["versions"].items()),
        max_answer_length=config["max_answer_length"],
    )


def _create_metadata(
    repo_id: str, record: Json, results: Json, originals: list[str], license_id: str
) -> ModelCardData:
    """The YAML header, by which the Hub finds and ranks a model."""
    eval_results = []
    for language, scores in results["languages"].items():
        name = _get_test_name(record, language)
        is_translated = results["test_is_translated"] and language != record["source_language"]
        qualifiers = ", translated" if is_translated else ""
        qualifiers += ", training data" if results.get("test_is_training_data") else ""
        dataset: Json = {
            "dataset_type": _get_hub_dataset(name) or "custom",
            "dataset_name": f"{name} ({language}{qualifiers})",
            "dataset_config": language,
        }
        for measure, title in MEASURE_NAMES.items():
            value = round(scores[measure], 2)
            eval_results.append(
                EvalResult(TASK, metric_type=measure, metric_name=title, metric_value=value, **dataset)
            )
    settings = record["settings"]
    training_specs = (
        originals + (settings.get("translated_files") or []) + (settings.get("pretrain_files") or [])
    )
    datasets = {_get_hub_dataset(split_language(spec)[1]) for spec in training_specs}
    # The Hub rejects a region or a script in a language code.
    languages = {code.partition("-")[0] for code in (*record["training_languages"], *results["languages"])}
    return ModelCardData(
        model_name=repo_id.partition("/")[2],
        language=sorted(languages),
        license=license_id,
        base_model=record["provenance"]["base_model"],
        datasets=sorted(filter(None, datasets)) or None,
        library_name="transformers",
        pipeline_tag=TASK,
        tags=["tea-qa", "extractive-qa", "cross-lingual"],
        metrics=list(MEASURE_NAMES),
        eval_results=eval_results,
    )


def _get_test_name(record: Json, language: str) -> str:
    """Where the settings do not say which file holds `language`, every file that may."""
    settings = record["settings"]
    if not settings["eval_files"]:
        return "held-out training passages" if settings["train_file"] else settings["dataset"]
    specs = map(split_language, settings["eval_files"])
    names = [name for prefix, name in specs if prefix is None or normalize_language_code(prefix) == language]
    return " ".join(", ".join(dict.fromkeys(names)).split())


def _get_hub_dataset(name: str) -> str | None:
    if name.startswith(HUB_PREFIX) and ", " not in name:
        return name.split(":")[1]
    return BUILTIN_HUB_DATASETS.get(name)


def _format_scores(record: Json, results: Json) -> str:
    rows = []
    for language, scores in results["languages"].items():
        # A vertical bar ends a cell even inside a code span.
        test_name = format_code_span(_get_test_name(record, language)).replace("|", r"\|")
        values = [scores[key] for key in (*MEASURES, "questions", "metric")]
        rows.append([format_code_span(language), *values, test_name])
    subsets = {name: results[name]["avg"] for name in ANSWERABILITY_SUBSETS if "avg" in results.get(name, ())}
    rows += [[f"avg, {name}", *(scores[m] for m in MEASURES)] for name, scores in subsets.items()]
    rows += [[heading, *(results[key][m] for m in MEASURES)] for key, heading in SUMMARY_HEADINGS.items()]
    headers = ["Language", *MEASURE_NAMES.values(), "Questions", "Metric", "Test set"]
    averaged = ", ".join(map(format_code_span, results["averaged_languages"]))
    note = f"The last rows are the median, the mean over all questions and the mean over {averaged}."
    caveats = [f"**{caveat}**" for caveat in describe_test_caveats(results)]
    return "\n\n".join([tabulate(rows, headers, "pipe", floatfmt=".1f", intfmt=","), note, *caveats])


def _format_command(flags: Json) -> str:
    def format_words(value: Any) -> list[str]:
        if isinstance(value, list):
            return [word for item in value for word in format_words(item)]
        if isinstance(value, str):
            # Quotes would not stop a file named -x from being parsed as a flag.
            return [f"./{value}" if value.startswith("-") else value]
        return [] if value is True else [json.dumps(value)]

    lines = [shlex.join([f"--{name}", *format_words(value)]) for name, value in flags.items()]
    command = " \\\n  ".join(["tea-qa train", *lines])
    return f"{create_fence(command, 3)}sh\n{command}\n{create_fence(command, 3)}"
