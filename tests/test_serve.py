import json
import re
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import pytest
import requests
import tiny
from browser import page  # noqa: F401
from playwright.sync_api import expect
from starlette.testclient import TestClient

import tea_cli
from tea_qa import Reader
from tea_qa.decoding import Answer
from tea_qa.serve import LIMITS, create_app

QUESTION = "Where is the fox?"
CONTEXTS = ["the owl is in tower.", "the fox is in cave. the bee is in field."]
BODY = {"question": QUESTION, "contexts": CONTEXTS}


@pytest.fixture(scope="module")
def reader(trained_run):
    return Reader.from_pretrained(trained_run, dtype="fp32")


@pytest.fixture(scope="module")
def url(trained_run):
    flags = ["--model", trained_run, "--precision", "fp32", "--port", 0]
    process = tiny.start_python("-m", "tea_cli", "serve", *flags)
    try:
        line = process.stdout.readline()
        assert line.startswith("Serving at http://127.0.0.1:"), line + process.stdout.read()
        yield line.split()[-1]
    finally:
        process.terminate()  # A background job ignores SIGINT.
        assert tiny.wait_for_process(process, status=-signal.SIGTERM) == ""


def ask_question(page, url, passages):  # noqa: F811
    page.goto(url)
    page.get_by_label("Passages").fill(passages)
    page.get_by_label("Question").fill(QUESTION)
    page.get_by_role("button", name="Ask").click()


def test_health_states_the_limits(url):
    health = requests.get(f"{url}/health").json()
    assert (health["status"], health["limits"]) == ("ok", LIMITS)


def test_the_endpoint_returns_the_readers_answers(url, reader):
    ranked = [asdict(answer) for answer in reader.answer_from_contexts(QUESTION, CONTEXTS, 3)]
    assert requests.post(f"{url}/answer", json=BODY).json() == ranked[0]
    assert requests.post(f"{url}/answer", json=BODY | {"top_k": 3}).json() == ranked[0] | {"answers": ranked}


def test_32_concurrent_clients_each_get_their_own_answers(url, reader):
    examples, barrier = tiny.create_examples("en", 32), threading.Barrier(32)
    bodies = [{"question": e.question, "contexts": [CONTEXTS[0], e.context]} for e in examples]

    def send_requests(body):
        with requests.Session() as session:
            barrier.wait()
            return [session.post(f"{url}/answer", json=body).json() for _ in range(3)]

    with ThreadPoolExecutor(32) as pool:
        responses = list(pool.map(send_requests, bodies))
    assert responses == [[asdict(reader.answer_from_contexts(**body)[0])] * 3 for body in bodies]


def test_a_busy_server_answers_health_checks_and_refuses_requests_over_the_limit(reader, monkeypatch):
    has_started, may_finish = threading.Event(), threading.Event()
    answers = reader.answer_from_contexts(**BODY)

    def answer_slowly(*_):
        has_started.set()
        may_finish.wait(30)
        return answers

    monkeypatch.setitem(LIMITS, "pending_requests", 1)
    monkeypatch.setattr(reader, "answer_from_contexts", answer_slowly)
    with TestClient(create_app(reader)) as client, ThreadPoolExecutor(1) as pool:
        pending = pool.submit(client.post, "/answer", json=BODY)
        assert has_started.wait(30)
        assert client.get("/health").status_code == 200
        assert client.post("/answer", json=BODY).status_code == 503
        may_finish.set()
        assert pending.result().status_code == client.post("/answer", json=BODY).status_code == 200


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b"{", 400, "not valid JSON"),
        (b"\xff\xff\xff", 400, "not valid JSON"),
        (b"[" * 100_000, 400, "not valid JSON"),
        ([], 400, "must be an object"),
        ({"question": QUESTION, "context": "a"}, 400, "with question, contexts"),
        (BODY | {"min_score": 0.5}, 400, "with question, contexts"),
        (BODY | {"question": " "}, 400, "question must be a string"),
        (BODY | {"contexts": "a"}, 400, "contexts must be a list"),
        (BODY | {"contexts": []}, 400, "contexts must be a list"),
        (BODY | {"contexts": ["a", None]}, 400, "contexts must be a list"),
        (BODY | {"contexts": ["a", "b\ud83d"]}, 400, "contexts[1] contains an unpaired surrogate"),
        (BODY | {"top_k": True}, 400, "top_k must be an integer"),
        (BODY | {"top_k": 21}, 413, "top_k is 20, got 21"),
        (BODY | {"question": "a" * 2001}, 413, "question_characters is 2,000"),
        (BODY | {"contexts": ["a"] * 101}, 413, "contexts is 100"),
        (BODY | {"contexts": ["a" * 50_001] * 2}, 413, "total_context_characters is 100,000"),
        (b" " * 2_000_001, 413, "Too Large"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_invalid_request_gets_its_cause(url, body, status, message):
    response = requests.post(f"{url}/answer", data=body if isinstance(body, bytes) else json.dumps(body))
    assert response.status_code == status and message in response.text


def test_requests_from_other_sites_are_refused(url):
    for headers, status in [({"Host": "other.example"}, 400), ({"Sec-Fetch-Site": "cross-site"}, 403)]:
        assert requests.post(f"{url}/answer", json=BODY, headers=headers).status_code == status


def test_an_unusable_port_is_reported_before_the_model_loads():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for port in (listener.getsockname()[1], 70000):
            with pytest.raises(SystemExit, match=f"cannot listen on --host 127.0.0.1 --port {port}"):
                tea_cli.main(["serve", "--model", "/no/such/model", "--port", str(port)])


@pytest.mark.parametrize(
    ("contexts", "direction"),
    [
        (CONTEXTS, "ltr"),
        (["😀😀 <img src=x onerror='document.title=1'> <b>the fox</b> &amp; 😀\nis in cave."], "ltr"),
        (["الثعلب في الكهف. البومة في البرج."], "rtl"),
    ],
)
def test_the_page_highlights_the_answer_in_plain_text(page, url, reader, contexts, direction):  # noqa: F811
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    ask_question(page, url, "\n \n".join(contexts))
    [answer] = reader.answer_from_contexts(QUESTION, contexts)
    context, passage = contexts[answer.context_index], page.locator("#passage")
    expect(passage.locator("mark")).to_be_visible(timeout=30_000)
    nodes = passage.evaluate("element => [...element.childNodes].map(node => node.textContent)")
    assert nodes == [context[: answer.start], answer.text, context[answer.end :]]
    expect(passage).to_have_css("direction", direction)
    expect(page.locator("#details")).to_contain_text(f": {answer.score:.0%}")
    assert page.locator("img, b").count() == 0
    assert requested_urls == [f"{url}/", f"{url}/health", f"{url}/answer"]


def test_the_page_shows_an_error_and_an_abstention(page, url):  # noqa: F811
    ask_question(page, url, "a\n\n" * 101)
    expect(page.get_by_role("alert")).to_have_text(re.compile("limit on contexts is 100"), timeout=30_000)
    page.route("**/answer", lambda route: route.fulfill(json=asdict(Answer("", 0, 0, 0.0))))
    ask_question(page, url, CONTEXTS[0])
    expect(page.locator("#answer")).to_have_text("No answer", timeout=30_000)
