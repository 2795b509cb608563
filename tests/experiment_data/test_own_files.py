from dataclasses import replace
from pathlib import Path

import pandas
import pytest
from experiment_data.loading import (
    STT,
    TEA,
    ZERO_SHOT,
    count_by_language,
    get_ids,
    get_passages,
    load_data,
    validate_flags,
)

from data_prep.plan import DataArguments, DataPlan
from tea_qa.corpus.example import Span
from tea_qa.corpus.writing import write_corpus
from tea_qa.errors import UserError

OWN = {"train_file": ["en.json"], "translated_files": ["ru=ru.json"]}


def remove_answer(row):
    return replace(row, answers=(Span("nowhere", None),))


def answer_with_passage(row):
    return replace(row, answers=(Span(row.context, 0),))


@pytest.fixture(autouse=True)
def rows(use_mirror, sample):
    """Twenty passages of four questions in en.json and ru.json, and other ones in test.json."""
    rows = {"en": sample.originals[:80], "ru": sample.translations[:80], "test": sample.test[:8]}
    rows["validation"] = sample.translations[100:105]
    for name, examples in rows.items():
        write_corpus(Path(f"{name}.json"), examples)
    return rows


def test_nothing_built_in_is_mixed_in(mirror):
    data = load_data(**OWN, pivot="es", eval_files=["test.json"], max_train_samples=6)
    assert count_by_language(data.originals + data.translations) == {"en": 6, "ru": 6}
    assert len(data.test) == 8 and not data.test_is_translated
    assert set(data.checksums) == {"en.json", "ru.json", "test.json"}
    assert not mirror.requests


def test_whole_passages_are_held_out_of_every_language(mirror):
    data = load_data(**OWN, pivot="es")
    assert count_by_language(data.test) == {"en": 8, "ru": 8}
    assert count_by_language(data.originals + data.translations) == {"en": 72, "ru": 72}
    assert get_passages(data.test).isdisjoint(get_passages(data.originals + data.translations))
    assert get_ids(data.test).isdisjoint(get_ids([*data.translations, *data.backtranslations.values()]))
    assert data.test_is_translated and "held out, translated" in data.format_summary()
    assert all(example.is_original for example in data.test)
    assert not mirror.requests


def test_the_held_out_passages_depend_on_neither_method_nor_limit_nor_order(rows):
    expected = set(load_data(STT, **OWN).test)
    write_corpus(Path("en.json"), reversed(rows["en"]))
    data = load_data(ZERO_SHOT, **OWN, max_train_samples=5)
    assert set(data.test) == expected and not data.translations


def test_held_out_originals_alone_are_not_called_translated():
    data = load_data(ZERO_SHOT, train_file=["en.json"])
    assert count_by_language(data.test) == {"en": 8} and not data.test_is_translated


def test_a_question_with_an_unusable_answer_is_tested_but_not_trained_on(rows):
    write_corpus(Path("en.json"), [remove_answer(row) if row.id.endswith("a") else row for row in rows["en"]])
    held_out = load_data(ZERO_SHOT, train_file=["en.json"])
    assert (len(held_out.originals), len(held_out.test)) == (54, 8)
    assert len(load_data(ZERO_SHOT, dataset="sample", eval_files=["en.json"]).test) == 80


@pytest.mark.parametrize("train_file", ["ru.json", "RU=ru.json"])
def test_the_source_language_is_that_of_the_train_file(train_file):
    assert load_data(ZERO_SHOT, train_file=[train_file]).source_language == "ru"


def test_german_originals_go_through_english():
    flags = DataArguments(train_file=["de=en.json"], translated_files=["ru.json"])
    assert DataPlan(flags, **TEA).pivot == "en"


def test_validation_never_holds_a_test_question(rows):
    flags = {"train_file": ["en.json"], "eval_files": ["test.json"], "validation_files": ["valid.json"]}
    write_corpus(Path("valid.json"), rows["test"][:2] + rows["validation"])
    assert count_by_language(load_data(ZERO_SHOT, **flags).validation) == {"ru": 5}
    write_corpus(Path("valid.json"), rows["test"])
    with pytest.raises(UserError, match="is a test question"):
        load_data(ZERO_SHOT, **flags)


def test_files_of_one_name_each_keep_a_checksum(rows):
    write_corpus(Path("other/en.json"), rows["test"])
    checksums = load_data(ZERO_SHOT, train_file=["en.json"], eval_files=["other/en.json"]).checksums
    assert len(set(checksums.values())) == 2 and not any("/" in name for name in checksums)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"dataset": "squad"}, "--dataset must be tydiqa or sample"),
        ({"source_lang": "de"}, "none in de"),
        ({"eval_files": ["de=tydiqa"]}, "none in de"),
        ({"max_train_samples": 0}, "at least 1"),
        ({"max_eval_samples": -1}, "at least 1"),
        ({"train_file": ["absent.json"]}, "no file 'absent.json'"),
        ({"translated_files": ["ar=absent.json"]}, "no file 'absent.json'"),
        ({"backtranslation_file": "absent.json"}, "no file 'absent.json'"),
        ({"eval_files": ["absent.json"]}, "no file 'absent.json'"),
        ({"validation_files": ["absent.json"]}, "no file 'absent.json'"),
        ({"train_file": ["en.json"]}, "none are named"),
        ({"pivot": "es", "backtranslation_file": "en.json"}, "not both"),
        ({"pivot": "EN"}, "--pivot must differ"),
        ({"pivot": "te"}, r"(?i)apertium.*\bte\b"),
        ({"pivot": "es", "target_langs": ["th"]}, r"(?i)apertium.*\bth\b"),
        ({"target_langs": ["en"]}, "language of the originals"),
        ({"target_langs": ["ar,ru"]}, "not a language code"),
        ({"target_langs": ["rus"], "translated_files": ["ru.json"]}, "ru is in both"),
        ({"translated_files": ["en.json"]}, "LANG=FILE"),
        ({"pivot": "es", "validation_files": ["ko=tydiqa"]}, "is a test file too"),
        (
            {"pivot": "es", "eval_files": ["test.json"], "validation_files": ["en=./test.json"]},
            "test file too",
        ),
    ],
)
def test_invalid_flags_are_refused_before_any_download(mirror, flags, cause):
    with pytest.raises(UserError, match=cause):
        validate_flags(**flags)
    assert not mirror.requests


def test_validating_flags_downloads_and_writes_nothing(mirror):
    validate_flags(pivot="es")
    assert not mirror.requests and not mirror.data_dir.exists()


@pytest.mark.parametrize(
    ("name", "change", "flags", "cause"),
    [
        ("en", lambda rows: rows[:4], {}, "has one passage"),
        ("ru", lambda rows: [replace(row, id="x" + row.id) for row in rows], {}, "shares no id"),
        ("ru", lambda rows: [replace(row, answers=None) for row in rows], {}, "tea-qa project"),
        ("ru", list, {"translated_files": ["ru.json", "ru=ru.json"]}, "have the id"),
        ("en", lambda rows: [answer_with_passage(row) for row in rows], {}, "calls for retrieval"),
        (
            "test",
            lambda rows: [answer_with_passage(row) for row in rows],
            {"eval_files": ["test.json"]},
            "calls for retrieval",
        ),
        ("en", lambda rows: rows[:8] + [remove_answer(row) for row in rows[8:]], {}, "8 of its 80 questions"),
        ("ru", lambda rows: rows[:8] + [remove_answer(row) for row in rows[8:]], {}, "8 of its 80 questions"),
        ("test", list, {"eval_files": ["test.json", "test.json"]}, "have the id"),
        ("test", list, {"pivot": None, "backtranslation_file": "test.json"}, "no back-translation has"),
        (
            "test",
            lambda rows: [replace(row, answers=None) for row in rows],
            {"eval_files": ["test.json"]},
            "cannot be scored",
        ),
    ],
)
def test_invalid_files_are_refused(rows, name, change, flags, cause):
    write_corpus(Path(f"{name}.json"), change(rows[name]))
    with pytest.raises(UserError, match=cause):
        load_data(**OWN | {"pivot": "es"} | flags)


@pytest.mark.parametrize(("needs", "trained_on"), [(STT, 6), (ZERO_SHOT, 0)])
def test_only_the_rows_that_a_run_uses_are_sent_for_translation(rows, monkeypatch, needs, trained_on):
    sent = []

    def translate_all_but_first(examples, *_):
        """Mocks translation and answer projection, which needs a large encoder."""
        sent.extend(examples)
        return [row for row in rows["ru"] if row.id in get_ids(examples[1:])]

    monkeypatch.setattr("data_prep.experiment_data.translate_examples", translate_all_but_first)
    data = load_data(
        needs, train_file=["en.json"], target_langs=["ru"], max_train_samples=6, max_eval_samples=5
    )
    assert len(sent) == 5 + trained_on
    assert count_by_language(data.test) == {"en": 5, "ru": 4} and data.test_is_translated
    assert get_ids(data.test, "ru") < get_ids(data.test, "en")
    assert len(data.translations) == trained_on and get_ids(data.translations) <= get_ids(data.originals)
    assert f"dropped 1 of {len(sent)} questions" in data.format_summary()


@pytest.fixture
def sent(rows, monkeypatch):
    """The examples sent for translation, which is mocked by a lookup in the Russian rows."""
    sent = []

    def translate(examples, *_):
        sent.extend(examples)
        return [row for row in rows["ru"] if row.id in get_ids(examples)]

    monkeypatch.setattr("data_prep.experiment_data.translate_examples", translate)
    return sent


def test_questions_that_the_train_file_has_in_the_target_language_are_not_translated(rows, sent):
    write_corpus(Path("both.json"), rows["en"] + rows["ru"][:40])
    data = load_data(STT, train_file=["both.json"], target_langs=["ru"])
    assert get_ids(sent) == get_ids(rows["en"][40:])
    keys = [(row.language, row.id) for row in data.originals + data.translations + data.test]
    assert len(keys) == len(set(keys)) == 160
    assert count_by_language(data.test) == {"en": 8, "ru": 8}

    write_corpus(Path("both.json"), rows["en"] + rows["ru"])
    with pytest.raises(UserError, match="has 80 ids in ru.*--train_file en=FILE"):
        load_data(STT, train_file=["both.json"], target_langs=["ru"])


def test_held_out_questions_without_an_offset_are_translated(rows, sent):
    held_out = get_ids(load_data(ZERO_SHOT, train_file=["en.json"]).test)
    ambiguous = [
        replace(row, answers=(Span("the", None),)) if row.id in held_out else row for row in rows["en"]
    ]
    write_corpus(Path("en.json"), ambiguous)
    data = load_data(ZERO_SHOT, train_file=["en.json"], target_langs=["ru"])
    assert get_ids(data.test, "en") == get_ids(sent) == held_out
    assert all(row.answers[0].start is not None for row in sent)


def test_new_translations_that_equal_a_test_question_are_not_trained_on(rows, sent):
    write_corpus(Path("test.json"), [replace(rows["ru"][0], id="other"), *rows["test"]])
    data = load_data(STT, train_file=["en.json"], target_langs=["ru"], eval_files=["test.json"])
    assert get_ids(data.originals) == get_ids(data.translations) == get_ids(rows["en"][1:])


def test_fifty_native_examples_need_no_other_file(rows):
    write_corpus(Path("native.json"), rows["ru"][:50])
    with pytest.raises(UserError, match="--method zero_shot"):
        validate_flags(train_file=["native.json"])
    data = load_data(ZERO_SHOT, train_file=["native.json"])
    assert data.source_language == "ru" and not data.test_is_translated
    assert data.test and len(data.originals) + len(data.test) == 50


def test_test_answers_may_be_absent_from_their_passages(rows):
    write_corpus(Path("test.json"), [remove_answer(row) for row in rows["test"]])
    assert len(load_data(ZERO_SHOT, train_file=["en.json"], eval_files=["test.json"]).test) == 8


def test_file_names_in_the_summary_are_escaped(rows):
    write_corpus(Path("\x1b[2J.json"), [remove_answer(rows["en"][0]), *rows["en"][1:]])
    summary = load_data(ZERO_SHOT, train_file=["\x1b[2J.json"]).format_summary()
    assert "\\x1b[2J.json" in summary and "\x1b" not in summary


@pytest.mark.parametrize("has_ids", [False, True])
def test_several_training_files_are_all_originals_whatever_their_ids(rows, has_ids):
    parts = {"first.csv": rows["en"][:40], "second.csv": rows["en"][40:], "native.csv": rows["ru"][:20]}
    for name, part in parts.items():
        table = [{"question": e.question, "context": e.context, "answer": e.answers[0].text} for e in part]
        pandas.DataFrame(table).to_csv(name, index=has_ids, index_label="id")
    train_files = ["first.csv", "second.csv", "ru=native.csv"]
    data = load_data(ZERO_SHOT, train_file=train_files, eval_files=["test.json"])
    assert count_by_language(data.originals) == {"en": 80, "ru": 20} and not data.translations
    assert len({(example.language, example.id) for example in data.originals}) == 100
    assert set(data.checksums) == {*parts, "test.json"}


def test_a_second_training_file_that_translates_the_first_is_held_out_with_it():
    data = load_data(ZERO_SHOT, train_file=["en.json", "ru=ru.json"])
    assert count_by_language(data.test) == {"en": 8, "ru": 8}
    assert get_ids(data.test).isdisjoint(get_ids(data.originals))


def test_test_questions_and_their_translations_are_not_pretrained_on(rows, sample):
    write_corpus(Path("general.json"), sample.originals[80:120])
    write_corpus(Path("general.ru.json"), sample.translations[80:120])
    write_corpus(Path("test.json"), sample.originals[80:88])
    pretraining = ["general.json", "ru=general.ru.json"]
    data = load_data(STT, **OWN, pretrain_files=pretraining, eval_files=["test.json"])
    assert count_by_language(data.pretraining) == {"en": 32, "ru": 32}
    assert data.excluded_from_training == 16 and len(data.originals) == 80


def test_the_built_in_pretraining_sets_are_announced_and_downloaded_once(mirror, capsys):
    for _ in range(2):
        data = load_data(STT, **OWN, pretrain_files=["squad", "ru=xquad"], eval_files=["ru=validation.json"])
    assert capsys.readouterr().out.count(": squad/squad1.en.json, xquad/xquad.ru.json") == 1
    assert count_by_language(data.pretraining) == {"en": 8, "ru": 4}
    assert {example.language for example in data.pretraining if not example.is_original} == {"ru"}
    assert mirror.requests == dict.fromkeys(
        ["squad/dev-v1.1.json", "squad/train-v1.1.json", "xquad/xquad.ru.json"], 1
    )


def test_calibration_takes_the_validation_set_or_else_a_held_out_test_set():
    data = load_data(STT, **OWN)
    assert data.calibration == data.test
    data = load_data(STT, **OWN, validation_files=["ru=validation.json"])
    assert data.calibration == data.validation != data.test


@pytest.mark.parametrize(("limit", "expected_count"), [(200, 40), (33, 32), (0, 0)])
def test_with_a_named_test_set_whole_training_passages_are_held_out_for_calibration(
    rows, limit, expected_count
):
    for language in ("en", "ru"):
        copies = [
            replace(row, id=f"{row.id}-{number}", context=f"{row.context} {number}")
            for number in range(10)
            for row in rows[language]
        ]
        write_corpus(Path(f"{language}.json"), copies)
    data = load_data(
        STT, **OWN, eval_files=["test.json"], pretrain_files=["en.json"], calibration_questions=limit
    )
    assert len(data.calibration) == 2 * expected_count and all(row.is_original for row in data.calibration)
    assert len(data.originals) == len(data.translations) == len(data.pretraining) == 800 - expected_count
    training = data.originals + data.translations + data.pretraining
    assert get_passages(data.calibration).isdisjoint(get_passages(training))
