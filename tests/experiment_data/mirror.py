"""A loopback mock of the official addresses, with small files in the official shapes.

    from experiment_data.mirror import mirror  # noqa: F401

While the fixture lives, this process and those it starts download from it alone. The files reuse the
sample's text, so "Swahili" is Russian here, in upper case, on which language identification abstains.
"""

import hashlib
import json
import threading
import time
from collections import Counter
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from data_prep.datasets import (
    SAMPLE_DIRECTORY,
    SQUAD_PATH,
    TYDIQA_LANGUAGES,
    TYDIQA_PATH,
    XQUAD_LANGUAGES,
    XQUAD_PATH,
    XTREME_LANGUAGES,
    XTREME_PATH,
)

LANGUAGE_NAMES = dict(
    zip(
        TYDIQA_LANGUAGES,
        "arabic bengali english finnish indonesian korean russian swahili telugu".split(),
        strict=True,
    )
)
TRAIN_QUESTIONS = 12
TRANSLATED_QUESTIONS = 9  # Of those, one is left out of each translation and two have no usable answer.
TEST_QUESTIONS = 4
FIRST_NUMBERS = {"train": 7000000000000000000, "test": 8000000000000000000}


def make_paragraphs(kind, language, count):
    """One question each, with the leading space that many TyDiQA passages have."""
    sample = json.loads(
        (SAMPLE_DIRECTORY / f"sample.{kind}.{'en' if language == 'en' else 'ru'}.json").read_bytes()
    )
    convert = str if language == "en" else str.upper
    pairs = [(passage, qa) for passage in sample["data"][0]["paragraphs"] for qa in passage["qas"]]
    return [
        {
            "context": " " + convert(passage["context"]),
            "qas": [
                {
                    "id": f"{LANGUAGE_NAMES.get(language, 'other')}--{FIRST_NUMBERS[kind] + number}-0",
                    "question": convert(qa["question"]),
                    "answers": [
                        {"text": convert(span["text"]), "answer_start": span["answer_start"] + 1}
                        for span in qa["answers"]
                    ],
                }
            ],
        }
        for number, (passage, qa) in enumerate(pairs[:count])
    ]


def make_squad(rows):
    return {"version": "TyDiQA-GoldP-1.1", "data": [{"title": "A", "paragraphs": [row]} for row in rows]}


def make_xtreme():
    """No titles, the English ids, fewer rows in another order, a repeated id and impossible offsets."""
    rows = make_paragraphs("train", "ru", TRAIN_QUESTIONS)
    for row in rows:
        row["qas"][0]["id"] = row["qas"][0]["id"].replace("russian", "english")
    rows[1]["qas"][0]["answers"] = [{"text": "нет в тексте", "answer_start": -1}]
    rows[2]["qas"][0]["answers"] = [{"text": "тоже нет", "answer_start": 9999}]
    repeat = {**rows[0]["qas"][0], "answers": [{"text": rows[0]["context"][1:9], "answer_start": 1}]}
    rows[-1] = {"context": rows[0]["context"], "qas": [repeat]}
    return {"data": [{"paragraphs": [row]} for row in reversed(rows)]}


@cache
def make_published_files():
    documents = {
        TYDIQA_PATH.format(split): make_squad(
            row for code in TYDIQA_LANGUAGES for row in make_paragraphs(kind, code, count)
        )
        for split, kind, count in [("train", "train", TRAIN_QUESTIONS), ("dev", "test", TEST_QUESTIONS)]
    }
    documents |= dict.fromkeys(map(XTREME_PATH.format, XTREME_LANGUAGES), make_xtreme())
    documents |= {
        XQUAD_PATH.format(code): make_squad(make_paragraphs("test", code, 8)[4:]) for code in XQUAD_LANGUAGES
    }
    general = make_paragraphs("train", "en", 128)[120:]
    documents |= {
        SQUAD_PATH.format("dev"): make_squad(general[:3]),
        SQUAD_PATH.format("train"): make_squad(general[3:]),
    }
    return {name: json.dumps(document).encode() for name, document in documents.items()}


class Mirror(ThreadingHTTPServer):
    """Change `files`, `delay` or `truncates` to inject faults. `requests` counts by file name."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files = dict(make_published_files())
        self.requests = Counter()
        self.delay = 0
        self.truncates = False

    def get_manifest(self):
        return {
            name: {
                "url": f"http://127.0.0.1:{self.server_port}/{name}",
                "sha256": hashlib.sha256(content).hexdigest(),
            }
            for name, content in self.files.items()
        }


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.lstrip("/")
        self.server.requests[name] += 1
        if name not in self.server.files:
            return self.send_error(404)
        content = self.server.files[name]
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        time.sleep(self.server.delay)
        self.wfile.write(content[:100] if self.server.truncates else content)

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror(tmp_path_factory, monkeypatch):
    """Also makes a new, empty directory, `mirror.data_dir`, the default `--data_dir`."""
    directory = tmp_path_factory.mktemp("mirror")
    with Mirror() as server:
        server.data_dir = directory / "data"
        (directory / "manifest.json").write_text(json.dumps(server.get_manifest()))
        monkeypatch.setenv("TEA_QA_MANIFEST", str(directory / "manifest.json"))
        monkeypatch.setenv("TEA_QA_DATA", str(server.data_dir))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
