import json
import re
import subprocess
import sys

import pytest

from data_prep import datasets
from data_prep.datasets import (
    OFFICIAL_MANIFEST,
    TYDIQA_PATH,
    XQUAD_LANGUAGES,
    XQUAD_PATH,
    fetch_file,
    run_download,
)
from tea_qa.errors import UserError

OFFICIAL_FILES = json.loads(OFFICIAL_MANIFEST.read_bytes())
NAME = XQUAD_PATH.format("de")


def list_files(directory):
    return {str(path.relative_to(directory)) for path in directory.rglob("*.*") if path.suffix != ".lock"}


def test_the_command_gets_everything_once(mirror, tmp_path, capsys):
    for _ in range(2):
        run_download(["--data_dir", str(tmp_path)])
    assert mirror.requests == dict.fromkeys(OFFICIAL_FILES, 1)
    assert len(list_files(tmp_path)) == len(OFFICIAL_FILES) + 2 * 9 + 1
    assert "100%" in capsys.readouterr().err


def test_splitting_by_language_keeps_rows_as_published_and_files_that_were_there(mirror):
    user_file = mirror.data_dir / "tydiqa/dev/tydiqa.goldp.fi.dev.json"
    user_file.parent.mkdir(parents=True)
    user_file.write_text("mine")
    run_download([])
    published = json.loads(mirror.files[TYDIQA_PATH.format("dev")])["data"]
    korean = json.loads(user_file.with_name("tydiqa.goldp.ko.dev.json").read_bytes())["data"]
    assert korean == [article for article in published if "korean-" in json.dumps(article)] != []
    assert user_file.read_text() == "mine"


def test_the_command_names_every_failure_and_gets_the_rest(mirror):
    del mirror.files[TYDIQA_PATH.format("dev")], mirror.files[NAME]
    with pytest.raises(UserError) as caught:
        run_download([])
    assert str(caught.value).count("put it at") == 2
    assert XQUAD_PATH.format("zh") in list_files(mirror.data_dir)


@pytest.mark.parametrize("fault", ["missing", "other content", "truncated", "timeout", "down"])
def test_a_failed_download_writes_nothing_and_names_the_url_and_path(mirror, monkeypatch, fault):
    content, url = mirror.files[NAME], mirror.get_manifest()[NAME]["url"]
    match fault:
        case "missing":
            del mirror.files[NAME]
        case "other content":
            mirror.files[NAME] = b"<html>Sign in</html>"
        case "truncated":
            mirror.truncates = True
        case "timeout":
            mirror.delay = 5
            monkeypatch.setattr(datasets, "TIMEOUT_SECONDS", 0.1)
        case "down":
            mirror.shutdown()
            mirror.server_close()
    with pytest.raises(UserError, match=re.escape(url)) as caught:
        fetch_file(NAME, mirror.data_dir)
    assert not list_files(mirror.data_dir)

    path = mirror.data_dir / NAME
    assert f"put it at {path}" in str(caught.value)
    path.write_bytes(content)
    assert fetch_file(NAME, mirror.data_dir) == path


def test_a_wrong_file_placed_manually_is_refused_and_kept(mirror):
    path = mirror.data_dir / NAME
    path.parent.mkdir(parents=True)
    path.write_text("{}")
    with pytest.raises(UserError, match="is not the published file"):
        fetch_file(NAME, mirror.data_dir)
    assert path.read_text() == "{}" and not mirror.requests


def test_two_processes_download_each_file_once(mirror):
    mirror.delay = 0.05
    command = [sys.executable, "-m", "tea_cli", "download"]
    processes = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for _ in range(2)]
    assert [process.wait(60) for process in processes] == [0, 0]
    assert mirror.requests == dict.fromkeys(OFFICIAL_FILES, 1)
    assert all((mirror.data_dir / name).read_bytes() == content for name, content in mirror.files.items())


@pytest.mark.parametrize("manifest", ["{", "[]", "{}", json.dumps({NAME: {"url": "x"}})])
def test_a_broken_manifest_is_refused(mirror, tmp_path, monkeypatch, manifest):
    (tmp_path / "manifest.json").write_text(manifest)
    monkeypatch.setenv("TEA_QA_MANIFEST", "manifest.json")
    with pytest.raises(UserError, match="TEA_QA_MANIFEST"):
        fetch_file(NAME, mirror.data_dir)


@pytest.mark.parametrize("language", XQUAD_LANGUAGES)
def test_the_official_checksums_match_the_real_xquad(real_data, language):
    name = XQUAD_PATH.format(language)
    assert datasets.pooch.file_hash(str(real_data / name)) == OFFICIAL_FILES[name]["sha256"]
