import json
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tea_qa.corpus.example import Example, Span
from tea_qa.corpus.reading import read_corpus
from tea_qa.errors import UserError
from tea_qa.scoring.normalization import METRICS, get_default_metric
from tea_qa.scoring.results import format_table, score, score_question

# Exact match in the TEA row of the paper's Table 1, and the size of each test set.
PAPER_ROW = {
    "ar": (56.5, 921),
    "bn": (60.2, 113),
    "fi": (60.9, 782),
    "id": (63.6, 565),
    "ko": (48.6, 276),
    "ru": (51.5, 812),
    "sw": (66.7, 499),
    "te": (60.7, 669),
}


def make_example(*answers, language="en", id="1"):
    return Example(id, language, "?", "", tuple(Span(text, None) for text in answers))


@pytest.fixture(scope="module")
def paper_results():
    examples, predictions = [], {}
    for language, (percent, size) in (PAPER_ROW | {"en": (100, 440)}).items():
        examples += [make_example("right", language=language, id=str(n)) for n in range(size)]
        predictions[language] = {
            str(n): "right" if n < round(size * percent / 100) else "" for n in range(size)
        }
    return score(examples, predictions)


def test_official_scores(real_data):
    directory = real_data.parent / "scores"
    if not directory.is_dir():
        pytest.skip("the official scores are not beside the data")
    cases = json.loads((directory / "expected.json").read_text())
    assert cases
    for name, official in cases.items():
        language = official["language"]
        examples = read_corpus(f"{language}={official['data']}", data_dir=real_data).examples
        predictions = {language: json.loads((directory / name).read_text())}
        ours = score(examples, predictions, metric=official["metric"])["languages"][language]
        for measure in ("exact_match", "f1"):
            assert ours[measure] == pytest.approx(official[measure], abs=1e-6), name


def test_summary_columns_are_the_papers(paper_results):
    summary = [paper_results[column]["exact_match"] for column in ("med", "all_in_one", "avg")]
    # The paper rounds both its cells and its summaries to one decimal.
    assert summary == pytest.approx([60.5, 58.6, 58.6], abs=0.1)


def test_summary_columns_differ_as_they_should():
    sizes = {"de": 1, "fi": 1, "ru": 8}
    examples = [
        make_example("x", language=code, id=str(n)) for code, size in sizes.items() for n in range(size)
    ]
    results = score(examples, {"de": {"0": "x"}, "fi": {"0": "x"}, "ru": {"0": "y"}})
    assert [results[column]["f1"] for column in ("med", "all_in_one", "avg")] == pytest.approx(
        [100, 20, 200 / 3]
    )
    assert results["languages"]["ru"] == {
        "exact_match": 0,
        "f1": 0,
        "questions": 8,
        "missing": 7,
        "metric": "squad",
    }


def test_the_source_language_counts_when_it_is_alone():
    assert score([make_example("x")], {"en": {"1": "x"}})["avg"] == {"exact_match": 100, "f1": 100}


@pytest.mark.parametrize("columns", [80, 200])
def test_table_fits_the_terminal(paper_results, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    *blocks, note = format_table(paper_results, "TEA").split("\n\n")
    cells = {}
    for headings, row, intervals in (block.splitlines() for block in blocks):
        assert len(headings) == len(row) == len(intervals) <= columns
        cells.update(zip(headings.split()[1:], row.split()[1:], strict=True))
    assert list(cells) == [*sorted([*PAPER_ROW, "en"]), "med", "all-in-one", "avg"]
    assert cells["ar"] == "56.5/56.5"
    assert note == "Metric: squad. med, all-in-one and avg leave out en."


@pytest.mark.parametrize(
    ("answers", "prediction", "exact_match", "f1"),
    [
        (["The Nile"], "nile!", 100, 100),
        (["blue whale", "a whale of the sea"], "big blue whale", 0, 80),
        ([], "", 100, 100),
        ([], "Oslo", 0, 0),
        ([], None, 0, 0),
        (["Oslo"], "", 0, 0),
        (["", "Oslo"], "", 0, 0),
    ],
)
def test_one_question(answers, prediction, exact_match, f1):
    assert score_question(make_example(*answers), prediction, "squad") == {
        "exact_match": exact_match,
        "f1": f1,
    }


@pytest.mark.parametrize(
    ("language", "gold", "prediction", "metric", "f1"),
    [
        ("zh", "北京市", "北京。", "mlqa", 80),
        ("zh-Hant", "臺北市", "臺北", "mlqa", 80),
        ("ja", "東京タワー", "「タワー」", "characters", 75),
        ("ja", "1964年", "1965年", "characters", 50),
        ("th", "แม่น้ำ", "แม่", "characters", 200 / 3),
    ],
)
def test_unspaced_scripts_get_partial_credit(language, gold, prediction, metric, f1):
    scores = score([make_example(gold, language=language)], {language: {"1": prediction}})["languages"][
        language
    ]
    assert (scores["metric"], scores["f1"]) == (metric, pytest.approx(f1))


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("text", ["Hà Nội", "서울", "がっこう", "Ångström à Zürich"])
def test_canonically_equivalent_text_is_equal(metric, text):
    decomposed = unicodedata.normalize("NFD", text)
    for gold, prediction in ((text, decomposed), (decomposed, text)):
        assert score_question(make_example(gold), prediction, metric) == {"exact_match": 100, "f1": 100}


def test_accents_still_distinguish_answers():
    assert score_question(make_example("Hà"), "Ha", "squad")["f1"] == 0


def test_table_marks_training_data_and_excluded_questions(paper_results):
    plain = format_table(paper_results, "TEA")
    assert (
        format_table(paper_results | {"test_is_training_data": False, "excluded_leaked": 0}, "TEA") == plain
    )
    assert "training-set score" in format_table(paper_results | {"test_is_training_data": True}, "TEA")
    assert "training saw them: 1,200" in format_table(paper_results | {"excluded_leaked": 1200}, "TEA")
    assert "evaluation data: 3,400" in format_table(paper_results | {"excluded_from_training": 3400}, "TEA")
    assert "are translations" in format_table(paper_results | {"test_is_translated": True}, "TEA")


def test_table_escapes_control_characters(paper_results):
    headings, row = format_table(paper_results, "\x1b[2Jrun").splitlines()[:2]
    assert row.startswith(r"\x1b[2Jrun")
    assert len(headings) == len(row)


def test_benchmark_languages_keep_the_official_metric():
    languages = [*PAPER_ROW, *"de el en es hi ro tr vi".split()]
    assert {get_default_metric(language) for language in languages} == {"squad"}


@pytest.mark.parametrize(
    ("language", "gold", "prediction", "f1"),
    [
        ("am", "ባሕር ዳር", "ባሕር ዳር።", 100),
        ("am", "ባሕር ዳር", "ባሕር፡ዳር", 100),
        ("ur", "لاہور", "لاہور۔", 100),
        ("ne", "पोखरा", "पोखरा।", 100),
        ("fr", "Lyon", "« Lyon »", 100),
        ("it", "Roma", "a Roma", 200 / 3),
    ],
)
def test_other_languages_lose_all_punctuation_and_no_english_article(language, gold, prediction, f1):
    results = score([make_example(gold, language=language)], {language: {"1": prediction}})
    assert results["avg"]["f1"] == pytest.approx(f1)


@pytest.mark.parametrize(
    ("gold", "prediction", "f1"),
    [("부산", "부산까지", 200 / 3), ("1988년", "1987년", 80), ("한 강", "《한강》", 100)],
)
def test_korean_is_scored_by_syllables_on_request(gold, prediction, f1):
    example = make_example(gold, language="ko")
    assert score([example], {"ko": {"1": prediction}}, metric="characters")["avg"]["f1"] == pytest.approx(f1)
    assert score([example], {"ko": {"1": prediction}})["avg"]["f1"] == 0


def test_predictions_for_other_questions_are_rejected():
    with pytest.raises(UserError, match="language en: .*'1'.*'q1'"):
        score([make_example("x")], {"en": {"q1": "x"}})


@given(
    st.text().filter(str.strip),
    st.text(),
    st.sampled_from(list(METRICS)),
    st.sampled_from(["ar", "de", "zh"]),
)
def test_any_answer_matches_itself_and_scores_stay_in_range(gold, prediction, metric, language):
    example = make_example(gold, language=language)
    assert score_question(example, gold, metric)["exact_match"] == 100
    assert 0 <= score_question(example, prediction, metric)["f1"] <= 100


def test_the_evaluate_metric_gives_the_same_scores(tmp_path):
    from tea_qa.scoring.metric import MultilingualQA

    examples = [
        make_example(id="0"),
        make_example("a b", "c"),
        make_example("北京", language="zh"),
        make_example("x", id="2"),
    ]
    references = [
        {"id": e.id, "language": e.language, "answers": [span.text for span in e.answers]} for e in examples
    ]
    results = MultilingualQA(cache_dir=str(tmp_path)).compute(
        predictions=["", "b c", "北", None], references=references, source_language="zh"
    )
    assert results == score(examples, {"en": {"0": "", "1": "b c"}, "zh": {"1": "北"}}, source_language="zh")
