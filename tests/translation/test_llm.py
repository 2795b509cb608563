"""The official client against a loopback server whose model and network misbehave."""

import json
import threading
import traceback
from types import SimpleNamespace

import pytest
import tiny
from translation.custom_translators import PHRASE_BOOK, translate_contexts

from benchmarks.chat_server import Response, create_completion, serve_chat, translate_lines
from data_prep.translation import prompts, retries
from data_prep.translation.corpora import TranslatorArguments, translate_to_pairs, validate_language_pairs
from tea_qa.corpus.example import Example
from tea_qa.errors import UserError

KEY = "made-up-key-123"
QUESTION, MILL, OLD, RAINS = "What is ground?", "The mill grinds rye.", "It is old.", "It rains."


def respond_correctly(body):
    return create_completion(translate_lines(body, lambda line: PHRASE_BOOK.get(line, line.upper())))


def create_error(status, message, **fields):
    return Response(status, json.dumps({"error": {"message": message, **fields}}))


@pytest.fixture
def server(monkeypatch):
    """Tests replace `respond`, or queue `responses` that come before its own, and read `bodies`."""
    state = SimpleNamespace(respond=respond_correctly, responses=[], bodies=[])

    def respond(body):
        state.bodies.append(body)
        return state.responses.pop(0) if state.responses else state.respond(body)

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setattr(retries, "INITIAL_BACKOFF_SECONDS", 0.001)
    with serve_chat(respond) as state.url:
        defaults = {"translator": "openai", "translation_base_url": state.url, "translation_model": ["m"]}
        state.create_arguments = lambda **flags: TranslatorArguments(**defaults | flags)
        yield state


def translate_question(server, question=QUESTION, context=MILL, target="de", **flags):
    example = Example("1", "en", question, context)
    (pair,) = translate_to_pairs([example], target, server.create_arguments(**flags))
    return pair.drop_reason or (pair.translated.question, pair.translated.context)


def get_messages(server, role_index):
    return [body["messages"][role_index]["content"] for body in server.bodies]


def test_passage_is_sent_whole_and_then_in_view_of_its_questions(server, capsys):
    context = f"{MILL}\n{OLD}\n1931\n{RAINS}"
    assert translate_question(server, context=context) == (
        "Was wird gemahlen?",
        "Die Mühle mahlt Roggen.\nSie ist alt.\n1931\nEs regnet.",
    )
    assert get_messages(server, 1) == [f"[1] {MILL}\n[2] {OLD}\n[3] {RAINS}", f"[1] {QUESTION}"]
    instructions = get_messages(server, 0)[1]
    assert "to German" in instructions and f"{MILL} {OLD}" in instructions and "Sie ist alt." in instructions
    assert {(body["model"], body["authorization"]) for body in server.bodies} == {("m", f"Bearer {KEY}")}
    assert f"characters, which will be sent to {server.url.split('/')[2]}, then" in capsys.readouterr().err


def test_cache_key_has_the_model_and_the_prompt(server, monkeypatch):
    def count_requests(**flags):
        server.bodies.clear()
        translate_question(server, **flags)
        return len(server.bodies)

    assert [count_requests(), count_requests(), count_requests(question="Why?")] == [2, 0, 1]
    assert count_requests(translation_model=["other"]) == 2
    monkeypatch.setattr(prompts, "INSTRUCTIONS", "Translate to {target}.")
    assert count_requests() == 2


def test_long_document_is_sent_in_chunks_and_a_question_with_its_own(server):
    sentences = [f"Gate {number} is painted in colour{number}." for number in range(120)]
    question, context = translate_question(server, "Which gate has colour77?", " ".join(sentences))
    assert (question, context) == ("WHICH GATE HAS COLOUR77?", " ".join(sentences).upper())
    assert sorted(text.count("\n") + 1 for text in get_messages(server, 1)) == [1, 20, 50, 50]
    instructions = get_messages(server, 0)
    assert sentences[77] in instructions[-1] and sentences[7] not in instructions[-1]
    assert any(text.endswith(" ".join(sentences[47:50])) for text in instructions)


@pytest.mark.parametrize(
    "template",
    [
        "Sure! Here is the translation:\n\n{}\n\nLet me know if you need more.",
        "<think>\n[1] A draft.\n</think>\n{}",
        "[1] A draft.</think>{}",
        "```\n{}\n```\nNotes:\n1. A mill is a building.",
    ],
)
def test_text_around_the_numbered_lines_is_removed(server, template):
    server.respond = lambda body: create_completion(template.format(translate_lines(body, PHRASE_BOOK.get)))
    assert translate_question(server) == ("Was wird gemahlen?", "Die Mühle mahlt Roggen.")
    assert len(server.bodies) == 2


@pytest.mark.parametrize("template", ["[1] **{}**", "**[1] {}**", '[1] "{}"', "[1] „{}“"])
def test_markup_around_a_translation_is_removed(server, template):
    server.respond = lambda body: create_completion(
        template.format(translate_lines(body, PHRASE_BOOK.get).removeprefix("[1] "))
    )
    assert translate_question(server) == ("Was wird gemahlen?", "Die Mühle mahlt Roggen.")


@pytest.mark.parametrize("line", ['"It is old."', "'It is old'.", '"It is old.'])
def test_quotation_keeps_its_marks(line):
    assert prompts.strip_added_markup(line, "„Sie ist alt.“") == "„Sie ist alt.“"


@pytest.mark.parametrize(
    "reply", ["1. Ja.\n2) Nein.", "**[1]** Ja.\n【2】Nein.", "[১]: Ja.\r\n\r\n[২] Nein."]
)
def test_restyled_numbers_are_parsed(reply):
    assert prompts.parse_reply(reply, 2, is_truncated=False) == ["Ja.", "Nein."]


@pytest.mark.parametrize(
    ("reply", "finish_reason", "retried"),
    [
        ("[1] Die Mühle mahlt Roggen.\n[2] Sie ist alt.\n[3] Es reg", "length", [RAINS]),
        ("[1] Die Mühle mahlt Roggen.\n[2] Sie ist alt. (Note: feminine)\n[3] Es regnet.", "stop", [OLD]),
        ("[1] Die Mühle mahlt Roggen, sie ist alt.\n[2] Es regnet.", "stop", [MILL, OLD, RAINS]),
        ("<think>[1] Die Mühle.\n[2] Alt.\n[3] Regen.\n[4]", "length", [MILL, OLD, RAINS]),
        (None, "content_filter", [MILL, OLD, RAINS]),
    ],
)
def test_failed_lines_are_retried_alone_with_the_passage_in_view(server, reply, finish_reason, retried):
    server.responses = [create_completion(reply, finish_reason)]
    _, context = translate_question(server, context=f"{MILL} {OLD} {RAINS}")
    assert context == "Die Mühle mahlt Roggen. Sie ist alt. Es regnet."
    assert sorted(get_messages(server, 1)[1:-1]) == sorted(f"[1] {line}" for line in retried)
    assert all(f"{MILL} {OLD}" in instructions for instructions in get_messages(server, 0)[1:-1])


@pytest.mark.parametrize(
    ("response", "reason"),
    [
        (create_completion("[1] Roggen."), "replaced by an answer"),
        (create_completion("[1] Was wird gemahlen? Roggen."), "replaced by an answer"),
        (create_completion("[1] Hier ist die Übersetzung: Was wird gemahlen?"), "mixed with commentary"),
        (create_completion("[1] Was wird gemahlen?", "length"), "cut off"),
        (create_completion(f"[1] {QUESTION}"), "identical to its input"),
        (create_completion("I cannot help with that."), "not numbered like its input"),
        (create_error(400, "the request exceeds the available context size"), "rejected by the server"),
    ],
)
def test_bad_reply_drops_its_question_until_a_later_run(server, response, reason):
    server.respond = lambda body: response if QUESTION in str(body) else respond_correctly(body)
    assert translate_question(server).startswith(f"translation {reason}")
    server.respond = respond_correctly
    assert translate_question(server) == ("Was wird gemahlen?", "Die Mühle mahlt Roggen.")


@pytest.mark.parametrize(
    ("translation", "fault"),
    [
        ("いつ開通しましたか。", None),
        ("春", "replaced by an answer"),
        ("1931年です。", "replaced by an answer"),
    ],
)
def test_answer_is_detected_in_a_language_without_question_marks(translation, fault):
    request = prompts.Request((), True, "It opened in spring 1931.", "1931年の春に開通した。")
    assert prompts.detect_chat_fault("When did it open?", translation, request, "ja") == fault


def test_transient_faults_are_retried(server, capsys):
    stalled, released = threading.Event(), threading.Event()

    def stall_once(body):
        if not stalled.is_set():
            stalled.set()
            released.wait()
        return respond_correctly(body)

    server.respond = stall_once
    server.responses = [
        Response(429, "", {"Retry-After": "1"}),
        create_error(503, "Loading model"),
        Response(200, "<html>Login", {"Content-Type": "text/html"}),
        Response(200, "{"),
        Response(200, '{"choices": []}'),
    ]
    assert translate_question(server, translation_timeout=1.5)[0] == "Was wird gemahlen?"
    released.set()
    log = capsys.readouterr().err
    assert "(HTTP 429); retrying in 1 s" in log and "no response within 1.5 s" in log


def test_outage_keeps_every_finished_request(server):
    contexts = [f"Line {number} is here." for number in range(10, 30)]
    barrier = threading.Barrier(len(contexts), timeout=30)

    def fail_one_passage(body):
        if len(server.bodies) <= len(contexts):
            barrier.wait()  # Passes only if all requests are concurrent.
        return create_error(502, "down") if "Line 15" in str(body) else respond_correctly(body)

    server.respond = fail_one_passage
    arguments = server.create_arguments(translation_concurrency=len(contexts))
    with pytest.raises(UserError, match="failed 8 times in a row: busy"):
        translate_contexts(contexts, arguments)
    server.respond, server.bodies[:] = respond_correctly, []
    assert translate_contexts(contexts, arguments) == [context.upper() for context in contexts]
    assert get_messages(server, 1) == ["[1] Line 15 is here."]


def test_temperature_is_omitted_for_a_model_that_rejects_it(server):
    server.responses = [create_error(400, "Unsupported value", param="temperature")]
    assert translate_question(server)[0] == "Was wird gemahlen?"
    assert [body.get("temperature") for body in server.bodies] == [0, None, None]


@pytest.mark.parametrize(
    ("response", "message"),
    [
        (create_error(401, f"Incorrect API key provided: {KEY}"), "Set OPENAI_API_KEY"),
        (create_error(403, f"{KEY} is suspended"), "suspended"),
        (create_error(404, "No such model"), "Check --translation_model"),
        (create_error(429, "Out of credit", code="insufficient_quota"), "Out of credit"),
    ],
)
def test_permanent_error_stops_the_job_and_hides_the_key(server, capsys, tmp_path, response, message):
    server.respond = lambda body: response
    with pytest.raises(UserError, match=message) as error:
        translate_contexts(PHRASE_BOOK, server.create_arguments(translation_concurrency=2))
    assert len(server.bodies) == 2
    assert KEY not in "".join([*traceback.format_exception(error.value), *capsys.readouterr()])
    assert not any(KEY.encode() in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"translation_base_url": None}, "needs --translation_base_url"),
        ({"translation_model": ["en-fr=m"]}, "--translation_model NAME for en to de"),
        ({"translation_base_url": f"http://me:{KEY}@127.0.0.1/v1"}, "without a user, password"),
        ({"translation_base_url": f"http://127.0.0.1/v1?key={KEY}"}, "without a user, password"),
        ({"translation_base_url": "127.0.0.1:8080"}, "must have the form"),
        ({"translation_concurrency": 0}, "must be above 0"),
        ({"translator": "local"}, "is for --translator openai"),
    ],
)
def test_invalid_flags_are_rejected_before_any_request(server, monkeypatch, flags, message):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    with pytest.raises(UserError, match=message) as error:
        validate_language_pairs(server.create_arguments(**flags), [("en", "de")])
    assert KEY not in str(error.value) and server.bodies == []


def test_run_directory_and_log_have_no_key_or_url_path(server, tiny_checkpoint, tiny_data, tmp_path, capsys):
    tiny.run_training(
        *tiny.get_run_flags(tiny_checkpoint, tiny_data, tmp_path / "run"),
        *(
            "--backtranslation_file",
            "",
            "--max_steps",
            1,
            "--translator",
            "openai",
            "--translation_model",
            "m",
        ),
        *("--translation_base_url", server.url.replace("/v1", f"/{KEY}/v1")),
    )
    assert server.bodies and '"translator": "openai"' in (tmp_path / "run" / "run.json").read_text()
    assert KEY not in "".join(capsys.readouterr())
    assert not any(KEY.encode() in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


def test_only_the_terms_of_a_request_are_in_its_prompt(server, tmp_path):
    (tmp_path / "terms.csv").write_text("rye,Roggen\nferry,Fähre\n", encoding="utf-8")
    translate_question(server, glossary_file=str(tmp_path / "terms.csv"))
    instructions, _ = get_messages(server, 0)
    assert "rye = Roggen" in instructions and "ferry" not in instructions
