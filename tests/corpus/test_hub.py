"""A data set by name, from a loopback server that answers as the Hub does."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tea_qa.corpus.reading import read_corpus
from tea_qa.errors import UserError

COMMIT = "0" * 40
ROW = {
    "id": "a",
    "question": "Wer?",
    "context": "Ann kam.",
    "answers": {"text": ["Ann"], "answer_start": [0]},
}
CONTENT = json.dumps(ROW).encode()
FILE = {"type": "file", "path": "train.jsonl", "size": len(CONTENT), "oid": hashlib.sha1(CONTENT).hexdigest()}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path, status, headers = self.path.partition("?")[0], 200, {"X-Repo-Commit": COMMIT}
        if "/team/quiz" not in path:
            body, status, headers = {}, 404, {"X-Error-Code": "RepoNotFound"}
        elif path.endswith("/train.jsonl"):
            body, headers["ETag"] = ROW, FILE["oid"]
        elif "/resolve/" in path or ("/tree/" in path and not path.endswith(COMMIT)):
            body, status, headers["X-Error-Code"] = {}, 404, "EntryNotFound"
        elif "/tree/" in path or "/paths-info/" in path:
            body = [FILE]
        else:
            body = {"id": "team/quiz", "sha": COMMIT, "siblings": [{"rfilename": FILE["path"]}]}
        content = json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(content))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_HEAD = do_POST = do_GET


def test_data_set_by_name(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        # The proxy keeps what the library sends to other hosts on this machine too.
        environment = {
            "PATH": os.environ["PATH"],
            "HF_HOME": str(tmp_path),
            "HF_ENDPOINT": address,
            "HF_HUB_DISABLE_XET": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "USE_TORCH": "0",
            "https_proxy": address,
        }
        specs = ["de=hf:team/quiz:train", "hf:team/quiz:tset", "hf:team/qiuz:train"]
        command = [sys.executable, "-m", "tea_cli", "check", *specs]
        run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
        server.shutdown()
    assert "hf:team/quiz:train: 1 question (de), 1 fit for training" in run.stdout, run.stderr
    assert "hf:team/quiz:tset could not be loaded" in run.stderr
    assert "hf:team/qiuz:train could not be loaded" in run.stderr
    assert "Traceback" not in run.stderr


def test_the_split_is_never_guessed():
    with pytest.raises(UserError, match="name the split"):
        read_corpus("hf:team/quiz")
