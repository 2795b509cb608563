"""Apertium, and the real Google clients against a loopback server that stalls, throttles and misbehaves."""

import html
import json
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlparse

import pytest
from deep_translator.constants import BASE_URLS
from google.cloud import translate_v2
from translation.custom_translators import translate_contexts

from data_prep.translation import external, retries
from data_prep.translation.corpora import TranslatorArguments
from tea_qa.errors import UserError

KEY = "made-up-key-123"
SENTENCE = 'Tom & "Ann" ask?q=<b>'
STALL = (0, "")
PAGE = '<div class="result-container">{}</div>'


def make_cloud_error(status, message):
    return status, json.dumps({"error": {"code": status, "message": message}})


class Service(BaseHTTPRequestHandler):
    """Translates into capitals, once the server's `faults` are used up. None among them is no fault."""

    def do_GET(self):
        address = urlparse(self.path)
        if address.path.endswith("/languages"):
            languages = [{"language": code} for code in ("en", "de", "zh-CN")]
            return self.send(200, json.dumps({"data": {"languages": languages}}))
        query = {name: values[0] for name, values in parse_qs(address.query).items()}
        self.translate([query["q"]], query["tl"], PAGE.format(html.escape(query["q"].upper())))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.headers["x-goog-api-key"] != KEY or body["format"] != "text" or len(body["q"]) > 128:
            return self.send(*make_cloud_error(400, "Bad request"))
        translations = [{"translatedText": text.upper()} for text in body["q"]]
        self.translate(body["q"], body["target"], json.dumps({"data": {"translations": translations}}))

    def translate(self, texts, target, response):
        self.server.requests.append((texts, target))
        fault = self.server.faults.pop(0) if self.server.faults else None
        if fault == STALL:
            self.server.closing.wait()
        else:
            self.send(*(fault or (200, response)))

    def send(self, status, text):
        self.send_response(status)
        self.send_header("Content-Type", "text/html; charset=utf-8")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Service) as server:
        server.faults, server.requests, server.closing = [], [], threading.Event()
        address = f"http://127.0.0.1:{server.server_port}"

        class LoopbackClient(translate_v2.Client):
            def __init__(self, credentials):
                super().__init__(credentials=credentials, client_options={"api_endpoint": address})

        monkeypatch.setattr(translate_v2, "Client", LoopbackClient)
        monkeypatch.setitem(BASE_URLS, "GOOGLE_TRANSLATE", address)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv(external.API_KEY_VARIABLE, KEY)
        monkeypatch.setattr(external, "REQUEST_TIMEOUT_SECONDS", 1.5)
        monkeypatch.setattr(retries, "INITIAL_BACKOFF_SECONDS", 0.001)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


def translate_with(name, texts, target="zh"):
    return translate_contexts(texts, TranslatorArguments(translator=name), target)


@pytest.mark.parametrize(
    ("name", "faults"),
    [
        ("google", [(429, ""), (200, "<p>Captcha"), (200, PAGE.format("Error 500 (Server Error)!!1"))]),
        (
            "google-cloud",
            [make_cloud_error(403, "User Rate Limit Exceeded"), (200, "<p>Login"), (200, "{}"), (200, "[]")],
        ),
    ],
)
def test_recovers_from_faults(server, capsys, name, faults):
    server.faults = [STALL, (503, "down"), *faults]
    assert translate_with(name, [SENTENCE]) == [SENTENCE.upper()]
    assert server.requests == [([SENTENCE], "zh-CN")] * (len(faults) + 3)
    first_line, *later = capsys.readouterr().err.splitlines()
    assert f"{len(SENTENCE)} characters, which will be sent to Google" in first_line
    assert any("no response within" in line for line in later)


@pytest.mark.parametrize(("name", "batch_size"), [("google", 1), ("google-cloud", 32)])
def test_stops_after_max_attempts_and_resumes(server, name, batch_size):
    texts = [f"Line {number}" for number in range(100, 101 + batch_size)]
    server.faults = [None] + [(429, "")] * retries.MAX_ATTEMPTS
    with pytest.raises(UserError, match="run the same command later"):
        translate_with(name, texts)
    server.requests.clear()
    assert translate_with(name, texts) == [text.upper() for text in texts]
    assert server.requests == [(texts[-1:], "zh-CN")]


def test_empty_response_is_dropped(server):
    server.faults = [(200, PAGE.format("..."))] * 2
    assert translate_with("google", [SENTENCE]) == ["translation empty"]


def test_rejected_key_is_not_retried_shown_or_saved(server, capsys, tmp_path):
    server.faults = [make_cloud_error(403, f"Consumer 'api_key:{KEY}' has been suspended.")]
    with pytest.raises(UserError, match="suspended") as error:
        translate_with("google-cloud", [SENTENCE])
    assert len(server.requests) == 1
    assert KEY not in "".join([*traceback.format_exception(error.value), *capsys.readouterr()])
    assert not any(KEY.encode() in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


def test_unsupported_pair_is_rejected_before_any_text_is_sent(server):
    with pytest.raises(UserError, match="does not translate the language 'te'"):
        translate_with("google-cloud", [SENTENCE], "te")
    assert server.requests == []


def test_missing_credentials(server, monkeypatch, tmp_path):
    monkeypatch.delenv(external.API_KEY_VARIABLE)
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "absent.json"))
    with pytest.raises(UserError, match="no usable Google Cloud credentials"):
        translate_with("google-cloud", [SENTENCE])


def test_apertium_keeps_sentences_apart_and_treats_its_own_syntax_as_text():
    texts = ["The red", "house is big", "The dog ^eats$ [a] <b> \\ / @ $(cat) \x00 today.", "-u the cat"]
    red, house, dog, cat = map(str.lower, translate_with("apertium", texts, "es"))
    assert "rojo" in red and "casa" in house and "gato" in cat
    assert all(part in dog for part in ("perro", "^", "<b>", "\\", "@", "$(", "hoy"))
