import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from translation.custom_translators import PHRASE_BOOK, PhraseBook, select_translator, translate_contexts

from data_prep.projection import Pair, ProjectionArguments, project_answers
from data_prep.translation.corpora import (
    TranslatorArguments,
    backtranslate_examples,
    translate_to_pairs,
    validate_language_pairs,
)
from tea_qa.corpus.example import Example, Span
from tea_qa.errors import UserError

UPPERCASE, PHRASES = select_translator("Uppercase"), select_translator("PhraseBook")
RELEASE_CACHE = Path(__file__).parents[1] / "format1" / "cache"
SENTENCES = [f"Line {number} is here." for number in range(10, 50)]
SCRIPT = f"""
import sys
from translation.custom_translators import select_translator, translate_contexts
print(translate_contexts({SENTENCES}, select_translator("Uppercase")))
assert not {{"torch", "transformers", "ctranslate2", "deep_translator", "requests"}} & set(sys.modules)
"""


def start_script(**variables):
    path = os.pathsep.join(map(str, Path(__file__).parents[1:3]))
    environment = os.environ | {"PYTHONPATH": path} | variables
    return subprocess.Popen(
        [sys.executable, "-c", SCRIPT], env=environment, stdout=subprocess.PIPE, text=True
    )


def assert_succeeds(process):
    assert process.communicate()[0].strip() == str([sentence.upper() for sentence in SENTENCES])
    assert process.returncode == 0


def test_each_distinct_sentence_is_translated_once(read_log):
    contexts = ["It rains. We stay.\n\n1990", "We stay. It  rains."]
    for _ in range(2):
        assert translate_contexts(contexts, UPPERCASE) == ["IT RAINS. WE STAY.\n\n1990", "WE STAY. IT RAINS."]
    assert read_log() == ["It rains.", "We stay."]
    translate_contexts(contexts, UPPERCASE, "fr")
    assert len(read_log()) == 4


def test_killed_process_resumes(read_log):
    killed = start_script(FATAL_SENTENCE=SENTENCES[20])
    killed.communicate()
    assert (killed.returncode, read_log()) == (-signal.SIGKILL, SENTENCES[:20])
    assert_succeeds(start_script())
    assert read_log() == SENTENCES


def test_two_processes_share_the_work(read_log):
    for process in [start_script(), start_script()]:
        assert_succeeds(process)
    assert read_log() == SENTENCES


def test_faulty_output_is_retried_then_dropped_and_reported(read_log, capsys):
    examples = [Example(name, "en", "Why?", f"We {name} here.") for name in ("sit", "loop once", "loop")]
    kept = backtranslate_examples(examples, "de", UPPERCASE)
    assert kept == [
        Example("sit", "en", "WHY?", "WE SIT HERE.", is_original=False),
        Example("loop once", "en", "WHY?", "WE RECOVER HERE.", is_original=False),
    ]
    assert "kept 2 of 3 questions (66.7%)\n  dropped 1: translation looping" in capsys.readouterr().err

    sentence_count = len(read_log())
    assert backtranslate_examples(examples, "de", UPPERCASE) == kept
    assert len(read_log()) == sentence_count
    with pytest.raises(UserError, match="kept 0 of 1 .*\n  dropped 1: translation looping"):
        backtranslate_examples(examples[2:], "de", UPPERCASE)


@pytest.mark.parametrize(
    "respond",
    [
        pytest.param(lambda sentence: None, id="none"),
        pytest.param(lambda sentence: "", id="empty"),
        pytest.param(lambda sentence: sentence, id="input"),
        pytest.param(lambda sentence: "503 Service Unavailable", id="error-page"),
        pytest.param(lambda sentence: "Der Dienst wird gerade gewartet.", id="unknown-error-page"),
    ],
)
def test_outage_is_not_cached(monkeypatch, respond):
    with monkeypatch.context() as patch:
        patch.setattr(PhraseBook, "look_up", staticmethod(respond))
        (result,) = translate_contexts([" ".join(PHRASE_BOOK)], PHRASES)
        assert result.startswith("translation ")
    assert translate_contexts(PHRASE_BOOK, PHRASES) == list(PHRASE_BOOK.values())
    PhraseBook.received.clear()
    translate_contexts(PHRASE_BOOK, PHRASES)
    assert PhraseBook.received == []


def test_failure_of_a_deterministic_translator_is_cached(monkeypatch):
    monkeypatch.setattr(PhraseBook, "is_deterministic", True)
    for _ in range(2):
        assert translate_contexts(["It snows."], PHRASES) == ["translation cut off"]
    assert PhraseBook.received == ["It snows."] * 2  # The first attempt and its retry.


def test_short_sentences_are_checked_together(monkeypatch):
    french = {
        "We saw a red house.": "Nous avons vu une maison.",
        "It was very old.": "Elle était très vieille.",
    }
    monkeypatch.setattr(PhraseBook, "look_up", staticmethod(lambda sentence: french.get(sentence, sentence)))
    contexts = ["The mill grinds rye. It is old.", " ".join(french), "It is old.", "Abbey Road. Let It Be."]
    assert translate_contexts(contexts, PHRASES) == [
        "translation identical to its input",
        "translation in the wrong language",
        *contexts[2:],
    ]


def test_failed_sentence_drops_only_the_questions_that_need_it(read_log, capsys):
    context = "We sit.\nWe loop. We stay.  We go."
    answers = {"before": "sit", "inside": "loop", "across": "loop. We stay", "after": "go"}
    examples = [
        Example(name, "en", "Why?", context, (Span(text, context.index(text)),))
        for name, text in answers.items()
    ]
    examples += [
        Example("unanswerable", "en", "Why?", context, ()),
        Example("question", "en", "We loop. Why?", context),
        Example("most sentences", "en", "Why?", "We loop. We sit. They loop."),
        Example("unchanged remainder", "en", "Why?", "We loop. OK."),
    ]
    pairs = translate_to_pairs(examples, "de", UPPERCASE, and_back=True)
    assert [pair.source.id for pair in pairs if not pair.drop_reason] == ["before", "after", "unanswerable"]
    assert {pair.drop_reason for pair in pairs} == {None, "translation looping"}
    assert pairs[0].translated.context == "WE SIT.\nWE STAY.  WE GO."
    assert pairs[0].sentence_ranges == (((0, 7), (0, 7)), ((17, 25), (8, 16)), ((27, 33), (18, 24)))
    assert "Omitted 1 failed sentences" in capsys.readouterr().err


def test_subclass_can_translate_whole_passages():
    rows = [("Who?", "We sit. We stay."), ("Who?", "We sit."), ("Why?", "We sit. We stay.")]
    examples = [Example(str(index), "en", *row) for index, row in enumerate(rows)]
    pairs = translate_to_pairs(examples, "de", select_translator("ContextAware"))
    assert [(pair.translated.question, pair.translated.context) for pair in pairs] == [
        ("WHO? 2/2", "WE SIT. 2/2 WE STAY. 2/2"),
        ("WHO? 1/1", "WE SIT. 1/1"),
        ("WHY? 2/2", "WE SIT. 2/2 WE STAY. 2/2"),
    ]
    assert pairs[0].sentence_ranges == (((0, 7), (0, 11)), ((8, 16), (12, 24)))


def test_release_translation_cache_is_read_and_checked(tmp_path):
    """It holds three valid entries, a copy, an error page, French, an outage's failure and a loop."""
    shutil.copytree(RELEASE_CACHE, tmp_path / "cache")
    assert translate_contexts(PHRASE_BOOK, PHRASES) == [
        *list(PHRASE_BOOK.values())[:-1],
        "translation looping",
    ]
    assert set(PhraseBook.received) == set(list(PHRASE_BOOK)[3:-1])


def test_release_answers_cache_is_kept_but_not_reused(tmp_path):
    shutil.copytree(RELEASE_CACHE, tmp_path / "cache")
    # The cache is named after this file's size and time. There are no weights to compute anything with.
    config = tmp_path / "encoder" / "config.json"
    config.parent.mkdir()
    config.write_text("{}")
    os.utime(config, ns=(0, 0))
    answers = (Span("rye", 16), Span("grinds rye", 9))
    source = Example("1", "en", "What is ground?", "The mill grinds rye.", answers)
    translated = Example("1", "de", "Was wird gemahlen?", "Die Mühle mahlt Roggen.")
    (released,) = (tmp_path / "cache" / "answers").glob("*.sqlite")
    content = released.read_bytes()
    with pytest.raises(UserError, match="--alignment_model"):
        project_answers([Pair(source, translated)], ProjectionArguments(str(config.parent), 0))
    assert released.read_bytes() == content


def test_corrupt_cache_is_named(tmp_path):
    translate_contexts(["It rains."], PHRASES)
    next(tmp_path.rglob("*.sqlite")).write_text("not a database" * 100)
    with pytest.raises(UserError, match=r"cannot use the cache .*\.sqlite"):
        translate_contexts(["It rains."], PHRASES)


@pytest.mark.parametrize(
    ("flags", "target", "message"),
    [
        ({}, "en", "already in 'en'"),
        ({"translator": "deepl"}, "de", "MODULE:CLASS"),
        ({"translator": "no_such_module:X"}, "de", "cannot load"),
        ({"translator": "pathlib:Path"}, "de", "subclass"),
        ({"translator": "google"}, "tlh", "does not translate the language 'tlh'"),
        ({"translator": "apertium"}, "te", "no pair for en to te"),
        ({"translator": "google", "translation_model": ["x"]}, "de", "is for --translator local"),
        ({"translation_model": ["one", "two"]}, "de", "two models for one direction"),
        ({"translation_model": ["de=one"]}, "de", "NAME or en-de=NAME"),
    ],
)
def test_invalid_arguments_are_rejected(flags, target, message):
    with pytest.raises(UserError, match=message):
        validate_language_pairs(TranslatorArguments(**flags), [("en", target)])
