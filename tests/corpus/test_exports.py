"""Each tool's export gives the same labels through `check`, `evaluate` and `train`."""

import json

import pandas
import pytest
import tiny
from corpus.exports import EXPORTS, ITEMS, create_label_studio_tasks, create_squad_question, to_table
from experiment_data.loading import ZERO_SHOT, load_data

from tea_cli import main
from tea_qa.corpus.example import Span
from tea_qa.corpus.passages import stream_multi_context_rows
from tea_qa.corpus.reading import read_corpus
from tea_qa.corpus.validation import validate_alignment
from tea_qa.corpus.writing import write_corpus
from tea_qa.errors import UserError

EXPECTED = [(item.id, item.question, item.context, (Span(item.text, item.start),)) for item in ITEMS]
ROW = {"question": "Who came?", "context": "Ann and Bo came."}


def get_contents(examples):
    return [(example.id, example.question, example.context, example.answers) for example in examples]


def read_answers(path, *column_mapping):
    return [example.answers for example in read_corpus(path, column_mapping=column_mapping).examples]


def evaluate_predictions(save, path, predictions, *flags):
    output = save("scores.json", "")
    main(
        ["evaluate", "--predictions", save("p.json", predictions), "--data", path, "--output", output, *flags]
    )
    with open(output) as file:
        return json.load(file)["languages"]["en"]


@pytest.fixture
def eval_files(save):
    return [save("test.json", [ROW | {"answer": "Ann"}])]


@pytest.mark.parametrize("name", EXPORTS)
def test_export_is_checked_scored_and_trained_on(save, eval_files, capsys, name):
    content, unlabelled_count, mapping = EXPORTS[name]
    path, flags = save(name, content), ["--column_mapping", *mapping] if mapping else []

    main(["check", path, *flags])
    summary = capsys.readouterr().out.splitlines()[0]
    assert f"{3 + unlabelled_count} questions (en), 3 fit for training, " in summary
    assert summary.endswith(
        f"{unlabelled_count} not labelled" if unlabelled_count else "0 left out of training"
    )

    predictions = {item.id: item.text for item in ITEMS}
    scores = evaluate_predictions(save, path, predictions, *flags)
    assert (scores["f1"], scores["questions"]) == (100, 3)

    data = load_data(ZERO_SHOT, train_file=[path], eval_files=eval_files, column_mapping=mapping)
    assert get_contents(data.originals) == EXPECTED
    streamed = list(stream_multi_context_rows(path, column_mapping=mapping))
    assert [(example.id, example.question) for example in streamed[:3]] == [row[:2] for row in EXPECTED]


@pytest.mark.parametrize("name", ["mrqa.jsonl.gz", "mrqa-hub.parquet", "haystack.csv", "question-lists.csv"])
def test_stated_offsets_are_read(save, name):
    assert read_corpus(save(name, EXPORTS[name].content)).repaired == []


def test_training_on_several_exports(save, tiny_checkpoint, tmp_path, capsys):
    names = ["label-studio.json", "argilla-2.jsonl", "mrqa.jsonl.gz", "haystack.csv", "subjqa.csv"]
    paths = [save(name, EXPORTS[name].content) for name in names]
    test_path = save("test.csv", "question,context,answer\nWho came?,Ann and Bo came.,Ann\nWhy?,Bo came.,\n")
    tiny.run_training(
        *("--model_name_or_path", tiny_checkpoint, "--output_dir", tmp_path / "run", "--method", "zero_shot"),
        *("--train_file", *paths, "--eval_files", test_path, "--use_cpu", "--max_steps", 1),
        *("--column_mapping", "context=review", "answers=spans"),
    )
    assert "originals: en 15" in "".join(capsys.readouterr())
    assert json.loads((tmp_path / "run/results.json").read_text())["languages"]["en"]["questions"] == 1


def test_several_annotators_give_several_answers(save):
    task = create_label_studio_tasks({"was_cancelled": False})[0]
    assert [span.text for span in read_answers(save("a.json", [task]))[0]] == ["boat", "Lomvik"]


def test_only_spans_tagged_as_answers_are_read(save):
    rows = [ROW | {"id": tag, "label": [[0, 3, tag]]} for tag in ("Answer", " ANSWER. ", "Evidence")]
    assert read_answers(save("a.json", rows)) == [(Span("Ann", 0),), (Span("Ann", 0),), None]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"entities": [{"start": 8, "end": 10, "labels": ["PERSON"]}]}, Span("Ann", 0)),
        ({"annotations": [{"start": 8, "end": 10, "user_id": 1}]}, Span("Ann", 0)),
        ({"label": [{"start": 8, "end": 10, "labels": ["Short answer"]}]}, Span("Bo", 8)),
    ],
    ids=str,
)
def test_only_answer_annotations_replace_a_row_s_answers(save, columns, expected):
    assert read_answers(save("a.json", [ROW | {"answers": ["Ann"]} | columns])) == [(expected,)]


@pytest.mark.parametrize("orient", ["columns", "index", "split", "records", "table"])
def test_data_frame_saved_as_json(save, orient):
    labels = [{"text": ["Bo"], "answer_start": [8]}, {"text": [], "answer_start": []}]
    frame = pandas.DataFrame(ROW | {"id": ["a", "b"], "answers": labels})
    examples = read_corpus(save("a.json", frame.to_json(orient=orient))).trainable
    assert [(example.id, example.answers) for example in examples] == [("a", (Span("Bo", 8),)), ("b", ())]


def test_keys_of_rows_are_their_ids(save):
    assert [example.id for example in read_corpus(save("a.json", {"a": ROW, "b": ROW})).examples] == [
        "a",
        "b",
    ]


def test_nested_numpy_arrays_in_a_cell(save):
    detected = "{'text': array(['Bo']), 'char_spans': array([{'start': array([8]), 'end': array([9])}])}"
    path = save("a.csv", to_table([ROW | {"answers": "['Bo']", "detected_answers": detected}]))
    assert read_answers(path) == [(Span("Bo", 8),)]


def test_token_positions_are_not_read_as_offsets(save, capsys):
    rows = [{"question": f"{index}?", "context": "Annabel came late.", "start": index} for index in (1, 2)]
    with pytest.raises(SystemExit):
        main(["check", save("a.json", [row | {"end": row["start"] + 1} for row in rows])])
    assert "2 not labelled, so neither trained on nor scored: most of the file's" in capsys.readouterr().out


def test_end_column_is_ignored_without_a_start(save):
    assert read_answers(save("a.json", [ROW | {"answer": "", "end": "2020-01-01"}])) == [None]


@pytest.mark.parametrize("blank", ["", None])
def test_blank_answer_at_minus_one_is_scored(save, blank):
    assert read_answers(save("a.json", [ROW | {"answer": blank, "answer_start": -1}])) == [(Span("", None),)]


def test_label_studio_escapes_line_breaks(save):
    row = {
        "question": "Who?",
        "text": "Ann\nLee came.",
        "answer": [{"start": 0, "end": 7, "text": "Ann\\nLee"}],
    }
    assert read_answers(save("a.json", [row])) == [(Span("Ann\nLee", 0),)]


@pytest.mark.parametrize(
    "columns",
    [
        {"answer": "No answer", "answer_start": "--", "is_impossible": "True"},
        {"answer": "none", "answerable": False},
        {"answer": "Unanswerable"},
        {"answer": "[No answer]"},
        {"answer": "", "no_answer": True},
        {"answer": "ANSWERNOTFOUND", "context": "Ann came. ANSWERNOTFOUND"},
        {"text": "", "answer_start": "", "answer_category": "NOT_GIVEN"},
        {"annotations": [{"result": [{"from_name": "kind", "value": {"choices": ["No answer"]}}]}]},
        {"annotations": [{"result": [{"from_name": "answerable", "value": {"choices": ["No"]}}]}]},
        {"label": [[0, 3, "NO_ANSWER"]]},
        {"answers": []},
        {"answers": [], "id": "a", "external_id": "b"},
    ],
    ids=str,
)
def test_explicit_unanswerable_labels(save, columns):
    [example] = read_corpus(save("a.json", [ROW | columns])).trainable
    assert example.answers == ()


@pytest.mark.parametrize(
    "columns",
    [
        {"annotations": []},
        {"annotations": [{"result": [], "was_cancelled": False}]},
        {"answer": [], "external_id": "a"},
        {"answer.responses": [[]], "answer.responses.status": ["submitted"]},
        {"answer.responses": [""]},
        {"answers": [[90, 95]]},
        {"answer": "Ann", "status": "To do"},
        {"is_impossible": True, "status": "skipped"},
    ],
    ids=str,
)
def test_check_fails_where_no_row_is_labelled(save, capsys, columns):
    path = save("a.json", [ROW | columns])
    assert read_answers(path) == [None]
    with pytest.raises(SystemExit):
        main(["check", path])
    assert "0 fit for training, 0 repaired, 0 left out of training, 1 not labelled" in capsys.readouterr().out


@pytest.mark.parametrize(
    "columns",
    [
        {"gold_answer": "Cy"},
        {"Antwort": "Ann"},
        {"entities": [{"start": 0, "end": 3}]},
        {"answer_start": 0},
        {"first.responses": ["Ann"], "second.responses": ["Bo"]},
    ],
    ids=str,
)
def test_unread_answer_like_field_is_an_error(save, capsys, columns):
    path = save("a.json", [ROW | columns, ROW | {"question": "Why?", "is_impossible": True}])
    with pytest.raises(SystemExit):
        main(["check", path])
    output = capsys.readouterr()
    assert "without answers" not in output.out
    assert f"{list(columns)} may hold them. Give --column_mapping answers=COLUMN" in output.err
    main(["check", path, "--column_mapping", "answers="])


def test_metadata_is_not_answer_like_and_is_kept_as_text(save):
    columns = {"title": "Ann", "year": 1926, "meta": {"topic": "people"}, "tags": ["a"], "note": None}
    corpus = read_corpus(save("a.json", [ROW | columns]))
    assert corpus.format_summary().endswith("without answers")
    assert corpus.extra_fields == {
        ("en", "1"): {"title": "Ann", "year": "1926", "meta.topic": "people", "tags": "['a']", "note": ""}
    }


def test_mapping_overrides_aliases_and_can_disable_a_field(save):
    path = save("a.csv", "context,body,question,answer,status\nWho came?,Ann came.,x,Ann,draft\n")
    corpus = read_corpus(path, column_mapping=["question=context", "context=Body", "status="])
    assert get_contents(corpus.trainable) == [("1", "Who came?", "Ann came.", (Span("Ann", 0),))]


@pytest.mark.parametrize(
    ("mapping", "cause"),
    [
        (["review"], "takes FIELD=COLUMN"),
        (["review=context"], "The fields are id, language"),
        (["context=reviw"], "no context among the fields .'question', 'review', 'span'."),
        (["context=review", "answers=spn"], "no column 'spn'"),
    ],
)
def test_invalid_mapping(save, mapping, cause):
    with pytest.raises(UserError, match=cause):
        read_answers(save("a.csv", "question,review,span\nWho?,Ann came.,Ann\n"), *mapping)


@pytest.mark.parametrize(
    ("context", "span", "expected"),
    [
        ("😀😀 Then Ann came.", [10, 13], "Ann"),
        ("😀😀 Then Ann came.", [8, 11], "Ann"),
        ("Then\r\n\r\nAnn came.", [6, 9], "Ann"),
        ("Ann came with 3 or 4 dogs.", [0, 3], "Ann"),
        ("她住在北京市。", [3, 5], "北京"),
        ("그는 서울에 산다.", [3, 5], "서울"),
    ],
)
def test_offset_convention_of_spans_without_text(save, context, span, expected):
    path = save("a.json", [ROW | {"context": context, "answers": [span]}])
    assert read_answers(path) == [(Span(expected, context.index(expected)),)]


def test_one_partial_word_does_not_change_the_convention(save):
    context = "Ann and Bo built bridges."
    spans = [[0, 3], [8, 10], [17, 23]]
    path = save("a.json", [{"question": f"{span}?", "context": context, "answers": [span]} for span in spans])
    assert [answers[0].text for answers in read_answers(path)] == ["Ann", "Bo", "bridge"]


def test_two_numbers_of_the_passage_are_answers_and_no_span(save):
    path = save("a.json", [ROW | {"context": "It has 3 or 14 rooms.", "answers": [3, 14]}])
    assert read_answers(path) == [(Span("3", 7), Span("14", 12))]


def test_placeholder_and_numpy_answers_are_scored(save):
    rows = [
        ROW | {"answers": "['Ann' 'Ann and Bo']", "is_impossible": False},
        ROW | {"question": "Why?", "answers": "No answer", "answer_start": "--", "is_impossible": True},
    ]
    assert evaluate_predictions(save, save("a.csv", to_table(rows)), {"1": "Ann", "2": ""})["f1"] == 100


def test_mrqa_answers_that_were_not_detected_are_scored(save):
    detected = [{"text": "Bo", "char_spans": [[8, 9]]}]
    path = save("a.json", [ROW | {"answers": ["Bo Berg", "Bo"], "detected_answers": detected}])
    assert read_answers(path) == [(Span("Bo", 8), Span("Bo Berg", None))]


def test_questions_of_one_row_get_distinct_ids(save):
    path = save("a.json", [{"id": "p", "context": "Ann came.", "questions": ["Who?", "Why?"]}])
    assert [example.id for example in read_corpus(path).examples] == ["p-1", "p-2"]


@pytest.fixture
def reused_id_path(save):
    rows = [create_squad_question(item) | item.row for item in ITEMS]
    return save("a.json", [row | {"id": name} for row, name in zip(rows, ["7", "7", "7#1"], strict=True)])


def test_reused_id_is_reported_and_trained_on(reused_id_path, eval_files, capsys):
    main(["check", reused_id_path])
    assert "2 share an id with another question" in capsys.readouterr().out
    originals = load_data(ZERO_SHOT, train_file=[reused_id_path], eval_files=eval_files).originals
    assert [example.id for example in originals] == ["7#2", "7#3", "7#1"]
    assert [row[1:] for row in get_contents(originals)] == [row[1:] for row in EXPECTED]


def test_reused_id_is_refused_in_a_score_or_join_by_that_id(reused_id_path, save, tmp_path):
    cause = r"the id '7' belongs to different questions \(question 1 and question 2\)"
    with pytest.raises(SystemExit, match=cause):
        evaluate_predictions(save, reused_id_path, {"7": "Lomvik", "7#1": "green copper"})
    corpus = read_corpus(reused_id_path)
    for other in (corpus, read_corpus(save("b.json", [ROW | {"id": 7}]))):
        with pytest.raises(UserError, match=cause):
            validate_alignment(corpus, other)
    write_corpus(tmp_path / "c.json", corpus.examples)
    validate_alignment(corpus, read_corpus(str(tmp_path / "c.json")))


def test_reused_ids_do_not_hide_a_second_language(save):
    contexts = [
        "The train leaves every morning at seven and does not come back until very late in the evening.",
        "Der Zug fährt jeden Morgen um sieben Uhr ab und kommt erst spät am Abend zurück.",
    ]
    with pytest.raises(UserError, match="read as en are in de"):
        read_corpus(save("a.json", [ROW | {"id": 1, "context": context} for context in contexts]))
