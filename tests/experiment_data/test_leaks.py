import json
import unicodedata
from dataclasses import replace
from pathlib import Path

import pytest
from experiment_data.loading import STT, TEA, ZERO_SHOT, count_by_language, get_ids, load_data

from tea_qa.corpus.example import Span
from tea_qa.corpus.writing import write_corpus
from tea_qa.errors import UserError

FILTER = STT | {"sources": True}
OWN = {"train_file": ["en.json"], "translated_files": ["ru=ru.json"], "backtranslation_file": "pairs.json"}


@pytest.fixture(autouse=True)
def rows(use_mirror, sample):
    """Forty parallel passages of four questions, and other ones in `test`."""
    rows = {
        "en": sample.originals[:160],
        "ru": sample.translations[:160],
        "zh": sample.translations[276:436],
        "pairs": list(sample.backtranslations.values())[:160],
        "test": sample.test[:8],
    }
    for name, examples in rows.items():
        write_corpus(Path(f"{name}.json"), examples)
    return rows


def write_without_ids(name, examples):
    records = [
        {"language": e.language, "question": e.question, "context": e.context}
        | ({"answers": [span.text for span in e.answers]} if e.answers else {})
        for e in examples
    ]
    Path(name).write_text(json.dumps(records))


@pytest.mark.parametrize("write", [write_corpus, write_without_ids])
def test_parallel_languages_in_one_file_hold_out_the_same_tenth(rows, write):
    examples = rows["ru"] + rows["en"] + rows["zh"]
    write(Path("all.json"), examples)
    data = load_data(ZERO_SHOT, train_file=["all.json"])
    assert count_by_language(data.test) == {"ru": 16, "en": 16, "zh": 16}
    ids = {(row.question, row.context): row.id for row in examples}
    test_ids, training_ids = (
        {ids[e.question, e.context] for e in own} for own in (data.test, data.originals)
    )
    assert (len(test_ids), len(training_ids), len(test_ids | training_ids)) == (16, 144, 160)


def test_parallel_languages_without_ids_must_be_aligned(rows):
    write_without_ids("all.json", rows["en"] + rows["ru"][:100] + rows["ru"][101:])
    with pytest.raises(UserError, match="ru rows are misaligned"):
        load_data(ZERO_SHOT, train_file=["all.json"])


def test_unrelated_languages_with_equal_ids_each_hold_out_a_tenth(real_data):
    paths = {code: real_data / f"xquad/xquad.{code}.json" for code in ("en", "de")}
    english, german = (load_data(ZERO_SHOT, train_file=[f"{code}={path}"]) for code, path in paths.items())
    unrelated = [replace(a, id=b.id) for a, b in zip(german.originals[550:], english.originals, strict=False)]
    write_corpus(Path("all.json"), english.originals[: len(unrelated)] + unrelated)
    data = load_data(ZERO_SHOT, train_file=["all.json"])
    assert len(data.originals) + len(data.test) == 2 * len(unrelated)
    assert all(0.06 < count / len(unrelated) < 0.14 for count in count_by_language(data.test).values())


def test_spellings_of_one_passage_stay_in_one_split(rows):
    def respell(row, index):
        form, suffix = [("NFC", ""), ("NFC", " "), ("NFD", ""), ("NFC", "\r\n")][index % 4]
        answer = Span(unicodedata.normalize(form, row.answers[0].text), None)
        return replace(row, context=unicodedata.normalize(form, row.context) + suffix, answers=(answer,))

    write_corpus(Path("ru.json"), [respell(row, index) for index, row in enumerate(rows["ru"])])
    data = load_data(ZERO_SHOT, train_file=["ru.json"])
    passages = {row.id: row.context for row in rows["ru"]}
    test, training = ({passages[row.id] for row in own} for own in (data.test, data.originals))
    assert (len(data.test), len(test)) == (16, 4) and test.isdisjoint(training)


@pytest.mark.parametrize("flag", ["eval_files", "validation_files"])
@pytest.mark.parametrize("language", ["en", "ru", "zh"])
def test_leaked_rows_are_excluded_from_training_for_every_method(rows, flag, language):
    write_corpus(Path("leaked.json"), rows[language][:40])
    flags = OWN | {"eval_files": ["test.json"]} | {flag: ["leaked.json"]}
    zero_shot, tea = load_data(ZERO_SHOT, **flags), load_data(TEA, **flags)
    assert (zero_shot.test, zero_shot.validation) == (tea.test, tea.validation)
    assert len(tea.test if flag == "eval_files" else tea.validation) == 40
    for examples in (zero_shot.originals, tea.originals, tea.translations, tea.backtranslations.values()):
        assert get_ids(examples) == get_ids(rows["en"][40:])
    assert tea.get_test_properties() == {"test_is_translated": False, "excluded_from_training": 80}
    assert "80 rows were excluded from training" in tea.format_summary()


@pytest.mark.parametrize("test_file", ["en.json", "zh.json"])
def test_a_training_set_score_needs_the_flag_and_is_marked(test_file):
    flags = {"train_file": ["en.json"], "eval_files": [test_file]}
    with pytest.raises(UserError, match="--allow_training_data"):
        load_data(ZERO_SHOT, **flags)
    data = load_data(ZERO_SHOT, **flags, allow_training_data=True)
    assert len(data.originals) == len(data.test) == 160
    assert data.get_test_properties() == {"test_is_translated": False, "test_is_training_data": True}


def test_the_flag_marks_no_score_without_a_leak():
    data = load_data(ZERO_SHOT, train_file=["en.json"], allow_training_data=True)
    assert data.get_test_properties() == {"test_is_translated": False}


def test_the_record_contains_no_text_or_id(rows):
    record = json.dumps(load_data(ZERO_SHOT, train_file=["en.json"]).create_record())
    assert not any(text in record for row in rows["en"] for text in (row.id, row.question, row.context[:20]))


@pytest.mark.parametrize(
    ("name", "needs", "flags"),
    [
        ("ru", STT, {}),
        ("ru", FILTER, {"eval_files": ["test.json"]}),
        ("pairs", TEA, {"eval_files": ["test.json"]}),
        ("sides", FILTER, {"eval_files": ["foreign.json"], "eval_source_files": ["sides.json"]}),
    ],
)
def test_every_join_refuses_a_file_that_lacks_a_row(rows, name, needs, flags):
    files = {key: rows[key][:80] for key in ("en", "ru", "pairs")}
    files |= {"foreign": rows["zh"][80:], "sides": rows["en"][80:]}
    for key, examples in files.items():
        write_without_ids(f"{key}.json", examples)
    data = load_data(needs, **OWN, **flags)
    ids = {(row.question, row.context): row.id for examples in files.values() for row in examples}
    assert all(
        ids.get((a.question, a.context)) == ids.get((b.question, b.context))
        for a, b in data.source_sides.items()
    )

    write_without_ids(f"{name}.json", files[name][1:])
    with pytest.raises(UserError, match=f"{name}.json.*cannot be joined by row number"):
        load_data(needs, **OWN, **flags)
