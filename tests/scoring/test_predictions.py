"""Which language and question each prediction is assigned to. The rows are model-written."""

import json
import shutil
from pathlib import Path

import pytest

from tea_cli import main
from tea_qa.corpus.passages import stream_multi_context_rows


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def evaluate_exact_match(predictions, data, *flags):
    main(["evaluate", "--predictions", predictions, "--data", data, "--output", "scores.json", *flags])
    languages = json.loads(Path("scores.json").read_text())["languages"]
    return {language: (scores["exact_match"], scores["questions"]) for language, scores in languages.items()}


@pytest.mark.parametrize(
    ("predictions", "is_run", "expected_language"),
    [("predictions/my.json", False, "en"), ("predictions/my.json", True, "my"), ("predictions", False, "my")],
)
def test_file_name_is_a_language_only_in_a_run_or_a_named_directory(predictions, is_run, expected_language):
    Path("test.csv").write_text("question,context,answer\nWho came?,Ann came late.,Ann\n")
    Path("predictions").mkdir()
    Path("predictions/my.json").write_text('{"1": "Ann"}')
    if is_run:
        shutil.copy(Path(__file__).parents[1] / "format1/runs/tea/run.json", "run.json")
    assert evaluate_exact_match(predictions, "test.csv") == {expected_language: (100, 1)}


def test_table_with_one_row_per_gold_answer_is_scored_per_question(capsys):
    Path("test.csv").write_text(
        "language,question,context,answer\n"
        "en,When?,It opened in 1904 at last.,1904\n"
        "de,Wann?,Es wurde 1904 fertig.,1904\n"
        "en,When?,It opened in 1904 at last.,in 1904\n"
        "de,Wann?,Es wurde 1904 fertig.,1904 fertig\n"
    )
    lines = [
        json.dumps({"id": example.id, "text": "1904"}) for example in stream_multi_context_rows("test.csv")
    ]
    Path("answers.jsonl").write_text("\n".join(lines))
    assert len(lines) == 4
    assert evaluate_exact_match("answers.jsonl", "test.csv") == {"de": (100, 1), "en": (100, 1)}
    assert "match no question" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "table",
    [
        'id,PredictionString\n0c4,"1904"\n1e5,ஆற்றில்\n007,\n',
        "\ufeffID;Prediction\r\n1e5;ஆற்றில்\r\n0c4;1904\r\n007;\r\n\r\n",
        "id,answer,text\n0c4,x,1904\n1e5,x,ஆற்றில்\n007,x,\n",
    ],
)
def test_kaggle_submission(table):
    Path("train.csv").write_text(
        "id,context,question,answer_text,is_impossible,language\n"
        "0c4,स्कूल 1904 में खुला।,स्कूल कब खुला?,1904,false,hindi\n"
        "1e5,படகு ஆற்றில் உள்ளது.,படகு எங்கே?,ஆற்றில்,false,tamil\n"
        "007,படகு ஆற்றில் உள்ளது.,யார் வந்தார்?,,true,tamil\n"
    )
    Path("submission.csv").write_text(table)
    assert evaluate_exact_match("submission.csv", "train.csv") == {"hi": (100, 1), "ta": (100, 2)}


def test_gold_table_is_not_read_as_predictions():
    Path("test.csv").write_text("id,question,context,answer\n1,Who came?,Ann came late.,Ann\n")
    with pytest.raises(SystemExit, match="test.csv, row 2: a prediction has no text"):
        evaluate_exact_match("test.csv", "test.csv")


@pytest.mark.parametrize("name", ["predictions.csv", "predictions.jsonl"])
@pytest.mark.parametrize(
    "row",
    [
        {"id": "a", "text": "Ann came late.", "prediction": "Ann"},
        {"QID": "a", "question": "Who?", "answer": "late", "predicted_answer": "Ann"},
        {"id": "a", "answer": "Ann", "score": "0.5"},
    ],
)
def test_tables_and_json_rows_have_the_same_field_names(name, row):
    Path("test.csv").write_text("id,question,context,answer\na,Who?,Ann came late.,Ann\n")
    table = f"{','.join(row)}\n{','.join(row.values())}"
    Path(name).write_text(table if name.endswith(".csv") else json.dumps(row))
    assert evaluate_exact_match(name, "test.csv") == {"en": (100, 1)}


def test_first_item_of_each_nbest_list_is_the_prediction():
    Path("test.csv").write_text(
        "id,question,context,answer\na,Who?,Ann met Bo.,Ann\nb,Whom?,Ann met Bo.,Bo\n"
    )
    nbest = [{"text": "Ann", "probability": 0.7, "start_logit": 2.5}, {"text": "Bo", "probability": 0.3}]
    for second_list, exact_match in [(nbest, 50), (nbest[::-1], 100), (["Bo", "Ann"], 100), ([], 50)]:
        Path("nbest_predictions.json").write_text(json.dumps({"a": nbest, "b": second_list}, indent=4))
        assert evaluate_exact_match("nbest_predictions.json", "test.csv") == {"en": (exact_match, 2)}


def test_reused_id_is_scored_only_from_predictions_in_the_order_of_the_rows():
    Path("test.csv").write_text(
        "id,question,context,answer\n7,Who?,Ann met Bo.,Ann\n7,Whom?,Ann met Bo.,Bo\n"
    )
    Path("rows.jsonl").write_text('{"id": "7", "text": "Ann"}\n{"id": "7", "text": "Bo"}')
    assert evaluate_exact_match("rows.jsonl", "test.csv") == {"en": (100, 2)}
    Path("mapping.json").write_text('{"7": "Ann"}')
    with pytest.raises(SystemExit, match="'7' belongs to different questions"):
        evaluate_exact_match("mapping.json", "test.csv")


def test_column_mapping_applies_to_the_test_file():
    Path("test.csv").write_text("id,question,review,span\n1,Who came?,Ann came late.,Ann\n")
    Path("submission.csv").write_text("id,PredictionString\n1,Ann\n")
    flags = ["--column_mapping", "context=review", "answers=span"]
    assert evaluate_exact_match("submission.csv", "test.csv", *flags) == {"en": (100, 1)}
