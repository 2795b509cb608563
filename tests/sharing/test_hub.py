import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
from huggingface_hub import ModelCard, constants
from sharing.loopback_hub import READ_TOKEN, TOKEN, Repo
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

import run_tea_qa
import tea_cli
from tea_qa import Reader
from tea_qa.errors import UserError
from tea_qa.hub import push_run, validate_hub_access
from tea_qa.training.trainer import TEATrainer

REPO = "ada/reader"
UPLOADED = {
    "README.md",
    "config.json",
    "model.safetensors",
    "modeling_tea.py",
    "tokenizer.json",
    "tokenizer_config.json",
}


@pytest.fixture
def run(trained_run, tmp_path):
    return shutil.copytree(trained_run, tmp_path / "my run")


def edit_json(path, **changes):
    path.write_text(json.dumps(tiny.read_json(path) | changes))


def push(*words):
    tea_cli.main(["push", *map(str, words)])


def get_snippets(hub):
    return re.findall(r"```python\n(.*?)```", hub.repos[REPO].files["README.md"].decode(), re.DOTALL)


def test_training_pushes_a_private_model_and_nothing_else(
    hub, tiny_checkpoint, tiny_data, tmp_path, monkeypatch
):
    monkeypatch.delenv("HF_TOKEN")
    directory = tmp_path / "run"
    tiny.run_training(
        *tiny.get_run_flags(tiny_checkpoint, tiny_data, directory),
        *("--train_file", tiny_data / "en.json", "--translated_files", f"ru={tiny_data / 'ru.json'}"),
        *("--save_total_limit", 1, "--save_steps", 3),
        *("--push_to_hub", "--hub_model_id", REPO, "--hub_token", TOKEN),
    )
    assert list(directory.glob("checkpoint-*/optimizer.pt"))
    assert hub.repos[REPO].private and set(hub.repos[REPO].files) == UPLOADED
    assert hub.has_received("--train_file en.json")
    for secret in (TOKEN, tmp_path.parent.name, tiny_data, tiny.create_examples("en", 1)[0].context):
        assert not hub.has_received(secret)
    assert not [
        path for path in directory.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()
    ]


def test_training_does_not_start_without_access(hub, tiny_checkpoint, tiny_data, tmp_path):
    flags = tiny.get_run_flags(tiny_checkpoint, tiny_data, tmp_path / "run")
    with pytest.raises(UserError, match="refuses the token"):
        tiny.run_training(*flags, "--push_to_hub", "--hub_model_id", "bob/reader")
    assert not (tmp_path / "run" / "run.json").exists()


def test_other_files_and_local_config_keys_are_not_uploaded(hub, run):
    for name in ("training_args.bin", "corpus.json", ".env", "README.md"):
        (run / name).write_text("planted-secret")
    edit_json(run / "config.json", _name_or_path="/home/planted-secret", token="planted-secret")
    edit_json(run / "tokenizer_config.json", special_tokens_map_file="/home/planted-secret/map.json")
    push(run, "reader")
    assert set(hub.repos[REPO].files) == UPLOADED
    assert hub.repos[REPO].files["model.safetensors"] == (run / "model.safetensors").read_bytes()
    assert not hub.has_received("planted-secret")


@pytest.mark.parametrize(("flags", "private"), [((), True), (("--public",), False)])
def test_repository_is_public_only_when_asked(hub, run, capsys, flags, private):
    push(run, REPO, *flags)
    assert hub.repos[REPO].private == private
    assert f"{hub.url}/{REPO}" in capsys.readouterr().out


@pytest.mark.parametrize(("private", "message"), [(True, "is public"), (False, "is private")])
def test_nothing_goes_into_a_repository_of_the_other_visibility(hub, run, private, message):
    hub.repos[REPO] = Repo(private=not private)
    with pytest.raises(UserError, match=message):
        validate_hub_access(REPO, None, private)
    with pytest.raises(UserError, match=message):
        push_run(run, REPO, None, private)
    assert hub.repos[REPO] == Repo(private=not private)


@pytest.mark.parametrize(
    ("repo_id", "token", "message"),
    [
        (None, TOKEN, "--hub_model_id OWNER/NAME"),
        ("ada/my reader", TOKEN, "form OWNER/NAME"),
        ("https://huggingface.co/ada/reader", TOKEN, "form OWNER/NAME"),
        (REPO, None, "not logged in"),
        (REPO, "hf_planted\nToken", "non-ASCII"),
        (REPO, "hf_plantedExpired", "refuses the token"),
        (REPO, READ_TOKEN, "refuses the token"),
        ("ada/existing", READ_TOKEN, "refuses the token"),
        ("bob/reader", TOKEN, "refuses the token"),
    ],
)
def test_missing_access_is_explained_without_the_token(hub, monkeypatch, repo_id, token, message):
    monkeypatch.delenv("HF_TOKEN")
    hub.repos["ada/existing"] = Repo(private=True)
    with pytest.raises(UserError, match=message) as raised:
        validate_hub_access(repo_id, token, private=True)
    assert "planted" not in str(raised.value)


def test_unreachable_hub_is_explained(hub, monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{tiny.find_free_port()}")
    with pytest.raises(UserError, match="cannot be reached"):
        validate_hub_access(REPO, None, private=True)


@pytest.mark.parametrize("failing", ["validate-yaml", "/large/", "/commit/"])
def test_failed_upload_loses_nothing_and_its_advice_works(hub, run, failing):
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    hub.failing = failing
    with pytest.raises(SystemExit, match="upload to ada/reader failed") as raised:
        push(run, REPO, "--public", "--license", "cc-by-4.0")
    assert not hub.repos[REPO].files
    assert before == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}

    hub.failing = None
    tea_cli.main(shlex.split(str(raised.value).partition("To try again: tea-qa")[2]))
    assert ModelCard(hub.repos[REPO].files["README.md"].decode()).data.license == "cc-by-4.0"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda run: (run / "results.json").unlink(), "not the directory of a finished run"),
        (lambda run: edit_json(run / "run.json", settings={"method": "filter"}), "FILTER baseline"),
        (lambda run: (run / "run.json").write_text("{"), "run.json is not JSON"),
        (lambda run: (run / "results.json").write_text("{}"), "not as training wrote it"),
    ],
)
def test_directory_with_invalid_files_creates_no_repository(hub, run, damage, message):
    damage(run)
    with pytest.raises(SystemExit, match=message):
        push(run, REPO)
    assert not hub.repos


@pytest.mark.parametrize(("base_model", "license_id"), [("org/base", "mit"), ("org/gone", "unknown")])
def test_license_is_the_base_models(hub, run, base_model, license_id):
    hub.repos["org/base"] = Repo(private=False, card_data={"license": "mit"})
    edit_json(run / "run.json", provenance={"flags": {}, "base_model": base_model})
    push(run, REPO)
    metadata = ModelCard(hub.repos[REPO].files["README.md"].decode()).data
    assert (metadata.base_model, metadata.license) == (base_model, license_id)


def test_trainers_push_is_rejected(hub, run):
    flags = ["--model_name_or_path", str(run), "--output_dir", str(run)]
    flags += ["--push_to_hub", "--hub_model_id", REPO, "--hub_token", TOKEN]
    experiment = run_tea_qa.Experiment(run_tea_qa.read_arguments(flags))
    model, data = AutoModelForQuestionAnswering.from_pretrained(run), SimpleNamespace(validation=[])
    trainer = TEATrainer(model, experiment.training, experiment.method, experiment.tokenizer, [], data)
    with pytest.raises(UserError, match="Use --push_to_hub or `tea-qa push`"):
        trainer.push_to_hub()
    assert not hub.received


def test_models_own_push_methods_are_private_too(hub, run):
    model = AutoModelForQuestionAnswering.from_pretrained(run)
    model.push_to_hub("ada/pushed")
    model.save_pretrained(run, push_to_hub=True, repo_id="ada/saved")
    model.push_to_hub("ada/shown", private=False)
    assert [repo.private for repo in hub.repos.values()] == [True, True, False]
    assert all(
        {"model.safetensors", "modeling_tea.py"} <= set(r.files) <= UPLOADED for r in hub.repos.values()
    )
    assert not hub.has_received(run.parent) and not hub.has_received(TOKEN)


def test_cards_reader_snippet_answers_from_the_hub_and_runs_none_of_its_code(hub, run, monkeypatch):
    push(run, REPO)
    hub.repos[REPO].files["modeling_tea.py"] = b"raise SystemExit('code from the repository ran')"
    monkeypatch.setattr("builtins.input", lambda prompt: pytest.fail(prompt))
    names = {}
    exec(get_snippets(hub)[0], names)
    question, context = tiny.create_examples("ru", 1)[0].question, tiny.create_examples("ru", 1)[0].context
    assert names["answer"].text
    assert names["reader"].answer(question, context) == Reader.from_pretrained(run).answer(question, context)


WITHOUT_THE_PACKAGE = """
import builtins, importlib.util, json, sys
snippet, repo, *libraries = sys.argv[1:]
sys.path += libraries
assert not importlib.util.find_spec("tea_qa") and not importlib.util.find_spec("modeling_tea")
from transformers import AutoModelForQuestionAnswering

prompts = []
builtins.input = lambda prompt: prompts.append(prompt) or "n"
try:
    AutoModelForQuestionAnswering.from_pretrained(repo)
except ValueError as error:
    refusal = str(error)
prompts.clear()
exec(snippet)
logits = [output.start_logits.tolist(), output.end_logits.tolist()]
print(json.dumps(dict(refusal=refusal, prompts=prompts, ids=inputs.input_ids.tolist(), logits=logits)))
"""


def test_without_this_package_the_flag_gives_the_same_logits_and_no_flag_fails(hub, run, tmp_path):
    push(run, REPO)
    # -S skips the .pth file of an editable install, and the links leave out an installed copy.
    libraries = tmp_path / "libraries"
    libraries.mkdir()
    for entry in Path(torch.__file__).parents[1].iterdir():
        if not entry.name.startswith(("tea_", "modeling_tea", "run_tea_qa", "data_prep")):
            (libraries / entry.name).symlink_to(entry)
    command = [sys.executable, "-I", "-S", "-c", WITHOUT_THE_PACKAGE, get_snippets(hub)[1], REPO, libraries]
    child = subprocess.run(command, cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    seen = json.loads(child.stdout.splitlines()[-1])
    assert "trust_remote_code" in seen["refusal"] and not seen["prompts"]

    model = AutoModelForQuestionAnswering.from_pretrained(REPO)  # No flag: modeling_tea is imported here.
    text = "Where does the ferry stop?", "The ferry stops at Lamu twice a day."
    inputs = AutoTokenizer.from_pretrained(run)(*text, return_tensors="pt")
    assert inputs.input_ids.tolist() == seen["ids"]
    output, bypass_output = model(**inputs), model(**inputs, is_original=[False])
    torch.testing.assert_close(torch.tensor(seen["logits"]), torch.stack(output.to_tuple()))
    assert not torch.allclose(output.start_logits, bypass_output.start_logits, atol=1e-3)


def test_stock_model_is_pushed_without_code(hub, tiny_checkpoint, tiny_data, tmp_path):
    flags = [
        *tiny.get_run_flags(tiny_checkpoint, tiny_data, tmp_path / "run"),
        "--method=stt",
        "--max_steps=1",
    ]
    tiny.run_training(*flags, "--push_to_hub", "--hub_model_id", REPO)
    assert set(hub.repos[REPO].files) == UPLOADED - {"modeling_tea.py"}
    assert not hub.has_received("trust_remote_code")


def test_format1_run_is_pushed(hub):
    push(tiny.ROOT / "tests/format1/runs/tea", REPO)
    assert set(hub.repos[REPO].files) == UPLOADED
    assert hub.has_received("--train_file en.json") and hub.has_received("at most 30 tokens")
