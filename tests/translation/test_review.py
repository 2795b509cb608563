import csv
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import openpyxl
import pytest

import tea_cli
from data_prep.review import translation, workbook
from tea_qa.corpus.example import Example, Span
from tea_qa.corpus.reading import read_corpus
from tea_qa.corpus.writing import write_corpus

WORKBOOK = Path("out/de.review.xlsx")
CONTEXT = "The king had a dog.\r\nIn 1620 the dog ran away.\x0b It came back."
# Each question's id, with its answer and the confidence that the aligner's stand-in gives it.
ANSWERS = {"007": ("1620", 0.9), "b": ("dog", 0.5), "low": ("king", 0.1), "loop": ("back", 0.8)}


def project_unchanged_offsets(pairs, arguments):
    """Exact for a translator that only changes the letter case."""
    for pair in pairs:
        confidence = ANSWERS.get(pair.source.id, ("", 0.7))[1]
        if pair.drop_reason:
            yield pair
        elif confidence < arguments.min_answer_confidence:
            yield replace(pair, drop_reason="answer confidence below 0.4", confidence=confidence)
        else:
            text = pair.translated.context
            answers = tuple(Span(text[a.start : a.start + len(a.text)], a.start) for a in pair.source.answers)
            yield replace(pair, translated=replace(pair.translated, answers=answers), confidence=confidence)


@pytest.fixture
def translate(tmp_path, monkeypatch, read_log):
    """Runs the command, which has run once already, and returns its examples by id."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(translation, "project_answers", project_unchanged_offsets)
    rows = [
        (name, f"What is {name}?", CONTEXT, answer, CONTEXT.index(answer), "=1+1", "theirs")
        for name, (answer, _) in ANSWERS.items()
    ]
    write_table("en.csv", [("id", "question", "context", "answer", "answer_start", "topic", "action"), *rows])

    def run(flags="", translator="Uppercase"):
        command = (
            f"translate --data en.csv --target_langs de --output_dir out --min_answer_confidence 0.4 {flags}"
        )
        tea_cli.main([*command.split(), "--translator", f"translation.custom_translators:{translator}"])
        return {example.id: example for example in read_corpus("out/de.json").trainable}

    run()
    return run


def write_table(name, rows):
    with open(name, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


def load_cells(path=WORKBOOK):
    """The workbook, and its cells by id and column."""
    loaded = openpyxl.load_workbook(path)
    header, *rows = loaded.active.rows
    return loaded, {row[0].value: {a.value: b for a, b in zip(header, row, strict=True)} for row in rows}


def edit_workbook(destination, edits):
    loaded, cells = load_cells()
    for (example_id, column), value in edits.items():
        cells[example_id][column].value = value
    loaded.save(destination)


def get_labels(examples):
    return {key: (example.question, *example.answers) for key, example in examples.items()}


EDITS = {
    ("007", "action"): " Drop",
    ("b", "translated_question"): "Wer lief fort?",
    ("b", "answer_start"): "30",
    ("low", "action"): "keep",
    ("loop", "translated_question"): "Was geschah?",
    ("loop", "translated_answer"): "came back",
}
EXPECTED_LABELS = {
    "b": ("Wer lief fort?", Span("DOG", 33)),
    "low": ("WHAT IS LOW?", Span("KING", 4)),
    "loop": ("Was geschah?", Span("CAME BACK", 51)),
}


def test_workbook_lists_dropped_rows_first_and_holds_only_text(translate):
    _, cells = load_cells()
    assert [(key, row["confidence"].value, row["drop_reason"].value) for key, row in cells.items()] == [
        ("loop", None, "translation looping"),
        ("low", 0.1, "answer confidence below 0.4"),
        ("b", 0.5, None),
        ("007", 0.9, None),
    ]
    columns = ("source_question", "translated_question", "source_answer", "translated_answer", "topic")
    assert [cells["low"][name].value for name in columns] == [
        "What is low?",
        "WHAT IS LOW?",
        "king",
        "KING",
        "=1+1",
    ]
    assert (cells["b"]["action"].value, cells["b"]["action (yours)"].value) == (None, "theirs")
    assert {(cells["007"][name].data_type, cells["007"][name].number_format) for name in columns} == {
        ("s", "@")
    }


def test_unedited_workbook_changes_nothing(translate):
    shutil.copy(WORKBOOK, "old.xlsx")
    assert translate("--corrections_file old.xlsx", "Titlecase")["b"].question == "What Is B?"


def test_corrections_outlive_a_new_translation_and_a_partial_run(translate):
    edit_workbook("fixes.xlsx", EDITS)
    assert get_labels(translate("--corrections_file fixes.xlsx")) == EXPECTED_LABELS
    write_table("other.csv", [("id", "question", "context", "answer"), ("b", "Another?", CONTEXT, "king")])
    assert get_labels(translate("--data other.csv")) == {"b": ("ANOTHER?", Span("KING", 4))}
    assert get_labels(translate(translator="Titlecase")) == EXPECTED_LABELS


@pytest.mark.parametrize(("context", "answer"), [("A cat met a dog.", "dog"), (CONTEXT, "king")])
def test_correction_is_skipped_where_the_source_passage_or_answer_changed(translate, capsys, context, answer):
    edit_workbook("fixes.xlsx", EDITS)
    write_table("other.csv", [("id", "question", "context", "answer"), ("b", "What is b?", context, answer)])
    example = translate("--data other.csv --corrections_file fixes.xlsx")["b"]
    assert (example.question, example.answers[0].text) == ("WHAT IS B?", answer.upper())
    assert "Skipping fixes.xlsx, row 4: its source row has changed" in capsys.readouterr().out


def test_workbook_edited_in_place_is_applied_and_never_overwritten(translate):
    loaded, cells = load_cells()
    cells["007"]["id"].font = openpyxl.styles.Font(strike=True)
    cells["b"]["translated_passage"].value = "Der Dogge folgte ein DOG."
    loaded.save(WORKBOOK)
    content = WORKBOOK.read_bytes()
    for flags in ("", f"--corrections_file {WORKBOOK}"):
        (example,) = translate(flags).values()
        assert (example.context, example.answers) == ("Der Dogge folgte ein DOG.", (Span("DOG", 21),))
    assert WORKBOOK.read_bytes() == content


@pytest.mark.skipif(not shutil.which("soffice"), reason="install libreoffice-calc-nogui")
@pytest.mark.parametrize("file_type", ["xlsx", "ods", "csv:Text - txt - csv (StarCalc):59,34,76"])
def test_file_saved_by_libreoffice(translate, tmp_path_factory, capsys, file_type):
    edit_workbook("fixes.xlsx", {key: value for key, value in EDITS.items() if key[0] == "b"})
    profile = f"-env:UserInstallation={(tmp_path_factory.getbasetemp() / 'libreoffice').as_uri()}"
    conversion = ["--headless", "--convert-to", file_type, "--outdir", "saved", "fixes.xlsx", WORKBOOK]
    subprocess.run(["soffice", profile, *conversion], check=True, capture_output=True)
    examples = translate(f"--corrections_file {' '.join(map(str, Path('saved').iterdir()))}", "Titlecase")
    assert (get_labels(examples)["b"], examples["007"].question) == (EXPECTED_LABELS["b"], "What Is 007?")
    assert "1 rows replaced" in capsys.readouterr().out


def test_typed_table_changes_only_its_filled_cells(translate):
    Path("fixes.csv").write_text("ID;Translated answer;Translated question\n007;In 1620;\nb;;Wer?\n")
    expected = {"007": ("WHAT IS 007?", Span("IN 1620", 21)), "b": ("Wer?", Span("DOG", 15))}
    assert get_labels(translate("--corrections_file fixes.csv")) == expected
    assert get_labels(translate("--corrections_file fixes.csv", "Titlecase"))["007"] == expected["007"]


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("id,translated_answer\nb,Katze\nlow,Maus", "", "row 2: .*'Katze' is not in .*\n.*row 3"),
        ("id,action\nloop,keep", "", "row 2: translated_question is blank"),
        ("id,action\n7,drop", "", "row 2: no question to translate has the id '7'"),
        ("id,action\nb,maybe", "", "row 2: action must be keep, drop or blank"),
        ("id,action\nb,drop\nb,keep", "", "row 3 and fixes.csv, row 2 have the same id"),
        ("id,answer_start\nb,second", "", "answer_start must be an integer"),
        ("id,answer\nb,DOG", "", "has no header with `id` and"),
        ("id,action,language\nb,drop,fr", "", "is for fr, which is not in --target_langs"),
        ("id,action\nb,drop", "--target_langs de fr", "names no language"),
    ],
)
def test_invalid_corrections_change_no_file(translate, content, flags, message):
    Path("fixes.csv").write_text(content)
    before = {path: path.read_bytes() for path in Path("out").iterdir()}
    with pytest.raises(SystemExit, match=message):
        translate(f"--corrections_file fixes.csv {flags}")
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == before


def test_long_document_is_reviewed_as_excerpts(translate):
    document = " ".join(f"Gate {number} is open." for number in range(1200, 1700))
    answers = {name: Span(name, document.index(name)) for name in ("1300", "1600")}
    write_corpus(
        Path("long.json"), [Example(key, "en", "Which?", document, (answers[key],)) for key in answers]
    )
    translate("--data long.json", "Titlecase")
    excerpt = load_cells()[1]["1600"]["translated_passage"].value
    assert "Gate 1600 Is" in excerpt and len(excerpt) < 2100
    edits = {("1300", "translated_answer"): "Gate 1300", ("1600", "translated_passage"): f"Ja. {excerpt}"}
    edit_workbook("fixes.xlsx", edits)
    for flags in ("--corrections_file fixes.xlsx", ""):
        first, second = translate(f"--data long.json {flags}", "Titlecase").values()
        assert (first.context, first.answers) == (
            document.title(),
            (Span("Gate 1300", answers["1300"].start - 5),),
        )
        assert (second.context, second.answers[0].text) == (f"Ja. {excerpt}", "1600")


def test_full_sheet_omits_the_most_confident_rows_but_no_correction(translate, monkeypatch):
    monkeypatch.setattr(workbook, "MAX_ROW_COUNT", 3)
    Path("fixes.csv").write_text("id,action\nb,drop")
    translate("--corrections_file fixes.csv")
    assert list(load_cells()[1]) == ["loop", "low", "b"]


def test_workbook_names_missing_terms(translate):
    Path("terms.txt").write_text("king\tKönig\ndog\tHund")
    translate("--glossary_file terms.txt", "Titlecase")
    assert load_cells()[1]["b"]["missing_terms"].value == "king; dog"
