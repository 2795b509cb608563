import json
import os
import shutil
from dataclasses import asdict

import pytest
import tiny
import torch
from filelock import FileLock

import tea_cli
from tea_qa import Reader

QUESTION = "Где сейчас этот лис?"
CONTEXT = "этот кот сейчас в саду. этот лис сейчас в гроте."
QUESTION_FLAGS = ("--question", QUESTION, "--context", CONTEXT)


def get_fields(answer):
    return {name: getattr(answer, name) for name in ("text", "start", "end", "score")}


@pytest.fixture
def predict(trained_run, capsys):
    def run(*flags, model=trained_run):
        capsys.readouterr()
        tea_cli.main(["predict", "--model", str(model), "--precision", "fp32", *map(str, flags)])
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return run


@pytest.fixture(scope="module")
def reader(trained_run):
    return Reader.from_pretrained(trained_run, dtype=torch.float32)


@pytest.fixture
def data(tmp_path):
    path = tmp_path / "questions.jsonl"
    path.write_text(json.dumps({"question": QUESTION, "context": CONTEXT}) + "\n")
    return path


def test_one_question_is_answered_on_stdout(predict, reader):
    assert predict(*QUESTION_FLAGS) == [get_fields(reader.answer(QUESTION, CONTEXT))]


def test_top_k_and_translated_reach_the_reader(predict, reader, data):
    ranked = [get_fields(answer) for answer in reader.top_answers(QUESTION, CONTEXT, 3, is_original=False)]
    expected = {**ranked[0], "answers": ranked}
    assert len(ranked) == 3
    assert predict(*QUESTION_FLAGS, "--top_k", 3, "--translated") == [expected]
    assert predict("--data", data, "--top_k", 3, "--translated") == [{"id": "1", **expected}]


def test_a_test_file_gets_the_predictions_of_training(predict, trained_run, tiny_data, tmp_path):
    output = tmp_path / "new" / "answers.jsonl"
    assert predict("--data", tiny_data / "test.ru.json", "--output", output) == []
    rows = [json.loads(line) for line in output.read_bytes().splitlines()]
    assert list(rows[0]) == ["id", "text", "start", "end", "score"]
    expected = tiny.read_json(trained_run / "predictions" / "ru.json")
    assert [(row["id"], row["text"]) for row in rows] == list(expected.items())


def test_evaluate_reads_the_output(predict, trained_run, tiny_data, tmp_path):
    data, output, scores = f"ru={tiny_data / 'test.ru.json'}", tmp_path / "a.jsonl", tmp_path / "scores.json"
    predict("--data", data, "--output", output, "--top_k", 2)
    tea_cli.main(["evaluate", "--predictions", str(output), "--data", data, "--output", str(scores)])
    expected = tiny.read_json(trained_run / "results.json")["languages"]["ru"]
    assert tiny.read_json(scores)["languages"]["ru"] == expected


def test_every_row_gets_a_line_though_blank_or_repeated(predict, tmp_path):
    table = tmp_path / "questions.csv"
    table.write_text(f"id,question,context\na,{QUESTION},{CONTEXT}\nb,{QUESTION},\na,,{CONTEXT}\n", "utf-8")
    rows = predict("--data", table)
    assert [(row["id"], bool(row["text"])) for row in rows] == [("a", True), ("b", False), ("a", True)]


def test_a_bad_last_row_is_found_before_the_model_loads(predict, data):
    data.write_text(data.read_text() * 3 + '{"question": "no passage"}\n')
    with pytest.raises(SystemExit, match="line 4"):
        predict("--data", data, model="/no/such/model")


@pytest.fixture
def interrupted_job(predict, data, tmp_path, monkeypatch):
    """The flags of a command that answered one chunk, and the ids that are answered from then on."""
    data.write_text(data.read_text() * 1000)
    flags = ["--data", data, "--device", "cpu", "--output", tmp_path / "answers.jsonl"]
    flags[-1].write_text("earlier")
    answer_groups, answered_ids = Reader.answer_groups, []

    def interrupt_second_chunk(self, groups, top_k):
        if groups[0][0].id != "1":
            raise KeyboardInterrupt
        return answer_groups(self, groups, top_k)

    def record_ids(self, groups, top_k):
        answered_ids.extend(int(group[0].id) for group in groups)
        return answer_groups(self, groups, top_k)

    monkeypatch.setattr(Reader, "answer_groups", interrupt_second_chunk)
    with pytest.raises(SystemExit, match="130"):
        predict(*flags)
    assert flags[-1].read_text() == "earlier"
    monkeypatch.setattr(Reader, "answer_groups", record_ids)
    return flags, answered_ids


def test_the_same_command_resumes_an_interrupted_job(predict, interrupted_job, data, tmp_path):
    flags, answered_ids = interrupted_job
    [progress_file] = [path for path in tmp_path.glob(".*/*") if path.name != "lock"]
    line_count = progress_file.read_bytes().count(b"\n")
    with progress_file.open("ab") as file:
        file.write(b'{"id": "incomplete li')
    predict(*flags)
    assert line_count > 0 and answered_ids == list(range(line_count + 1, 1001))
    assert [json.loads(line) for line in flags[-1].read_bytes().splitlines()] == predict(*flags[:-2])
    assert set(tmp_path.iterdir()) == {data, flags[-1]}


@pytest.mark.parametrize("change", ["flag", "data", "model"])
def test_a_changed_job_starts_again(predict, interrupted_job, data, abstaining_checkpoint, change):
    flags, answered_ids = interrupted_job
    if change == "data":
        data.write_text(data.read_text().replace("?", "!", 1))
    predict(
        *flags,
        *{"flag": ["--min_score", 0.5], "data": [], "model": ["--model", abstaining_checkpoint]}[change],
    )
    assert answered_ids == list(range(1, 1001))


def test_a_second_process_cannot_write_the_same_output(predict, tmp_path):
    with FileLock(tmp_path / ".a.jsonl.partial/lock"), pytest.raises(SystemExit, match="another process"):
        predict(*QUESTION_FLAGS, "--output", tmp_path / "a.jsonl")


def test_contexts_file_takes_a_table_or_a_directory(predict, reader, tmp_path):
    passages = {"a.txt": "этот пёс сейчас в поле.", "b.txt": CONTEXT}
    (tmp_path / "passages").mkdir()
    for name, text in passages.items():
        (tmp_path / "passages" / name).write_text(text, "utf-8")
    (tmp_path / "table.csv").write_text("\n".join(["id,body", *map(",".join, passages.items())]), "utf-8")
    answers = reader.answer_from_contexts(QUESTION, list(passages.values()), 20)
    ranked = [asdict(answer) | {"context_id": list(passages)[answer.context_index]} for answer in answers]
    assert {answer["context_id"] for answer in ranked} == set(passages)
    flags = ["--question", QUESTION, "--top_k", 20, "--contexts_file"]
    expected = [ranked[0] | {"answers": ranked}]
    assert predict(*flags, tmp_path / "passages") == expected
    assert predict(*flags, tmp_path / "table.csv", "--column_mapping", "context=body") == expected
    with pytest.raises(SystemExit, match="one of the input files"):
        predict(*flags, tmp_path / "passages", "--output", tmp_path / "passages/a.txt")


def test_each_row_can_have_a_list_of_contexts(predict, reader, data):
    lists = [["", CONTEXT], [], [CONTEXT, "этот пёс сейчас в поле."]]
    data.write_text("\n".join(json.dumps({"question": QUESTION, "contexts": texts}) for texts in lists))
    answers = [reader.answer_from_contexts(QUESTION, texts)[0] for texts in lists]
    assert predict("--data", data) == [
        asdict(answer) | {"id": str(number), "score": pytest.approx(answer.score, rel=1e-4)}
        for number, answer in enumerate(answers, start=1)
    ]
    assert answers[0].context_index == 1


def test_min_score_withholds_an_answer(predict):
    assert predict(*QUESTION_FLAGS, "--min_score", 1) == [{"text": "", "start": 0, "end": 0, "score": 0}]


def test_allow_no_answer_lets_a_stock_checkpoint_abstain(predict, abstaining_checkpoint):
    assert predict(*QUESTION_FLAGS, model=abstaining_checkpoint)[0]["text"]
    assert predict(*QUESTION_FLAGS, "--allow_no_answer", model=abstaining_checkpoint)[0]["text"] == ""


def test_terminal_escape_codes_are_escaped_in_the_output(trained_run, data, capsys):
    data.write_text(json.dumps({"id": "\x1b[2J\x9b2J", "question": QUESTION, "context": CONTEXT}))
    tea_cli.main(["predict", "--model", str(trained_run), "--data", str(data)])
    line = capsys.readouterr().out.removesuffix("\n")
    assert line.isprintable() and json.loads(line)["id"] == "\x1b[2J\x9b2J"


def test_no_input_is_overwritten(predict, data, trained_run, tmp_path):
    model = shutil.copytree(trained_run, tmp_path / "model")
    (tmp_path / "link.jsonl").symlink_to(data)
    for output in (data, tmp_path / "link.jsonl", model / "config.json"):
        before = output.read_bytes()
        with pytest.raises(SystemExit, match="one of the input files"):
            predict("--data", f"ru={data}", "--output", output, model=model)
        assert output.read_bytes() == before


def test_a_directory_or_a_pipe_is_not_replaced(predict, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for output, message in [(tmp_path, "is a directory"), (tmp_path / "pipe", "not a regular file")]:
        with pytest.raises(SystemExit, match=message):
            predict(*QUESTION_FLAGS, "--output", output)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (QUESTION_FLAGS[:2], "--question goes with --context or --contexts_file"),
        (("--data", "a.csv", "--contexts_file", "b.csv"), "--question goes with"),
        ((*QUESTION_FLAGS, "--min_score", 50), "min_score must be a probability from 0 to 1, got 50"),
        ((*QUESTION_FLAGS, "--output", "answers.csv"), "is written as JSON"),
        (("--data", "missing.json"), "no file 'missing.json'"),
        ((*QUESTION_FLAGS, "--top_k", 0), "--top_k must be >= 1, got 0"),
        ((*QUESTION_FLAGS, "--device", "gpu"), "device must be one of"),
        (("--question", "caf\udce9?", "--context", CONTEXT), "unpaired surrogate at offset 3"),
    ],
)
def test_an_invalid_argument_gets_a_message(predict, flags, message):
    with pytest.raises(SystemExit, match=f"error: .*{message}"):
        predict(*flags)
