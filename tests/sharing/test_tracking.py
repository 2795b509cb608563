import json
import struct
import sys
from types import SimpleNamespace

import pytest
import tiny
import wandb
from sharing.loopback_hub import TOKEN
from wandb.proto.wandb_internal_pb2 import Record

from run_tea_qa import Experiment, read_arguments
from tea_qa.errors import UserError
from tea_qa.training.tracking import track_run, validate_tracking

ARGS = SimpleNamespace(report_to=["wandb"], project="tea-qa", run_name=None, should_save=True)
SETTINGS = {"method": "tea", "projection": "otp", "map_loss": "cosine", "seed": 1, "learning_rate": 0.1}


@pytest.fixture(autouse=True)
def use_offline_mode(monkeypatch, tmp_path):
    """The real client, without the user's key or directories, and with no address beyond this machine."""
    for name in ("WANDB_API_KEY", "WANDB_RUN_GROUP", "WANDB_LOG_MODEL", "WANDB_IDENTITY_TOKEN_FILE"):
        monkeypatch.delenv(name, raising=False)
    for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{tiny.find_free_port()}")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_MODE", "offline")
    yield
    wandb.teardown()


def read_records(path):
    """A .wandb file is a LevelDB log: blocks of 32 KiB, whose pieces have headers of 7 bytes."""
    content, position, message = path.read_bytes(), 7, b""
    while position < len(content):
        if (left := -position % 32768) < 7:
            position += left
        length, kind = struct.unpack_from("<4xHB", content, position)
        message += content[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # A whole message, or its last piece.
            yield Record.FromString(message)
            message = b""


def parse_values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def read_logged_runs(directory):
    runs = []
    for path in directory.glob(".wandb/offline-run-*/*.wandb"):
        records = list(read_records(path))
        head = next(record.run for record in records if record.HasField("run"))
        updates = [*head.config.update, *(item for record in records for item in record.config.update)]
        history = [parse_values(record.history.item) for record in records if record.HasField("history")]
        [exit_code] = [record.exit.exit_code for record in records if record.HasField("exit")]
        runs.append(SimpleNamespace(head=head, config=parse_values(updates), history=history, exit=exit_code))
    return runs


def open_run(directory, **changes):
    with track_run(ARGS, SETTINGS | changes, directory):
        return SimpleNamespace(
            id=wandb.run.id, name=wandb.run.name, group=wandb.run.group, job_type=wandb.run.job_type
        )


def test_run_logs_its_terms_speed_scores_and_arguments_but_no_token(
    hub, tiny_checkpoint, tiny_data, tmp_path, monkeypatch
):
    directory = tmp_path / "run"
    flags = [
        *tiny.get_run_flags(tiny_checkpoint, tiny_data, directory),
        "--report_to",
        "wandb",
        "--project",
        "p",
    ]
    flags += ["--push_to_hub", "--hub_model_id", "ada/reader", "--hub_token", TOKEN]
    monkeypatch.setattr(sys, "argv", ["run_tea_qa.py", *flags])
    tiny.run_training(*flags)

    [run] = read_logged_runs(directory)
    assert (run.head.project, run.head.display_name, run.exit) == ("p", "tea-seed42", 0)
    assert (run.config["method"], run.config["map_weight"], run.config["learning_rate"]) == ("tea", 1.0, 1e-3)
    log = tiny.read_json(directory / "log.json")
    for name in ("loss_original", "loss_translated", "loss_mapping", "tokens_per_second"):
        logged = [row[f"train/{name}"] for row in run.history if f"train/{name}" in row]
        assert logged and logged == [row[name] for row in log if name in row]
    for language, scores in tiny.read_json(directory / "results.json")["languages"].items():
        for measure in ("f1", "exact_match"):
            assert run.history[-1][f"test/{language}_{measure}"] == scores[measure]
    assert not [p for p in tmp_path.rglob("*") if p.is_file() and TOKEN.encode() in p.read_bytes()]


def test_methods_and_seeds_are_runs_of_one_group(tiny_checkpoint, tiny_data, tmp_path):
    def open_run_with(*extra_flags):
        directory = tmp_path / "".join(extra_flags)
        flags = [*tiny.get_run_flags(tiny_checkpoint, tiny_data, directory), *extra_flags]
        return open_run(directory, **Experiment(read_arguments(flags)).record["settings"])

    runs = [
        open_run_with("--seed=1"),
        open_run_with("--seed=2", "--data_seed=3"),
        open_run_with("--method=stt"),
    ]
    assert [run.name for run in runs] == ["tea-seed1", "tea-seed2", "stt-seed42"]
    assert len({run.id for run in runs}) == 3
    assert runs[0].group == runs[1].group == runs[2].group != open_run_with("--learning_rate=1").group


def test_only_the_main_process_opens_a_run(tmp_path):
    with track_run(SimpleNamespace(**vars(ARGS) | {"should_save": False}), SETTINGS, tmp_path / "run"):
        assert wandb.run is None
    assert not (tmp_path / "run").exists()


def test_projection_init_changes_only_the_names_of_runs_that_use_it(tmp_path):
    plain = open_run(tmp_path / "a", projection_init="random")
    assert plain.job_type == "tea-otp-cosine"
    identity = open_run(tmp_path / "b", projection_init="identity")
    assert (identity.group, identity.job_type) == (plain.group, "tea-otp-cosine-identity")


def test_failed_run_is_closed_quietly_and_only_its_resume_continues_it(tmp_path, capfd):
    with pytest.raises(UserError, match="diverged"), track_run(ARGS, SETTINGS, tmp_path / "run"):
        raise UserError("diverged")
    [failed] = read_logged_runs(tmp_path / "run")
    assert failed.exit == 1 and wandb.run is None and "Traceback" not in capfd.readouterr().err
    assert [entry.name for entry in (tmp_path / "run").iterdir()] == [".wandb"]
    restarted = open_run(tmp_path / "run")
    assert restarted.id != failed.head.run_id
    (tmp_path / "run" / "model.safetensors").touch()
    assert open_run(tmp_path / "run", train_file="./respelled.json").id == restarted.id


def test_tracking_is_off_by_default(trained_run):
    assert tiny.read_json(trained_run / "run.json")["training_arguments"]["report_to"] == []
    assert not list(trained_run.glob("*wandb*"))


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"WANDB_MODE": "online"}, "needs a key"),
        ({"WANDB_MODE": "ofline"}, "W&B cannot start"),
        ({"WANDB_LOG_MODEL": "end"}, "unset WANDB_LOG_MODEL"),
    ],
)
def test_bad_setup_is_reported_before_any_work(
    tiny_checkpoint, tiny_data, tmp_path, monkeypatch, environment, message
):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    validate_tracking([])
    with pytest.raises(UserError, match=message):
        tiny.run_training(
            *tiny.get_run_flags(tiny_checkpoint, tiny_data, tmp_path / "run"), "--report_to", "wandb"
        )
    assert not (tmp_path / "run" / "run.json").exists()


def test_bad_project_name_is_explained(tmp_path):
    args = SimpleNamespace(**vars(ARGS) | {"project": "team/project"})
    with pytest.raises(UserError, match="team/project"), track_run(args, SETTINGS, tmp_path):
        pytest.fail("the run started")
