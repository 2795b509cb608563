import json
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from translation.custom_translators import PHRASE_BOOK, PhraseBook

import tea_cli
from data_prep import alignment
from tea_qa.corpus.example import Example, Span
from tea_qa.corpus.reading import read_corpus
from tea_qa.corpus.writing import write_corpus

CONTEXT = " The king had a dog.\r\nIn 1620 he built a big house near the river. It burned."
UPPERCASE = "--translator translation.custom_translators:Uppercase"
COMMANDS = {
    "translate": f"translate --data en.json --target_langs de --output_dir . {UPPERCASE}",
    "backtranslate": f"backtranslate --data en.json --pivot de --output de.json {UPPERCASE}",
    "project": "project --source en.json --translated en.json --output de.json",
}


def make_example(name, *answers):
    spans = tuple(Span(answer, CONTEXT.index(answer)) for answer in answers)
    return Example(name, "en", f"What is {name}?", CONTEXT, spans)


def read_keys(path):
    return [(example.language, example.id) for example in read_corpus(path).examples]


@pytest.fixture
def run_command(tmp_path, monkeypatch, tiny_checkpoint, read_log):
    """Runs a command line in a directory that holds en.json."""
    monkeypatch.chdir(tmp_path)
    write_corpus(Path("en.json"), [make_example("a", "1620"), make_example("b")])

    def run(line):
        name, *flags = line.split()
        tea_cli.main(
            [name, "--alignment_model", str(tiny_checkpoint), "--min_answer_confidence", "0", *flags]
        )

    return run


def test_apertium_translation_and_round_trip(run_command):
    flags = "--data en.json --translator apertium"
    with pytest.raises(SystemExit, match="no pair for en to te"):
        run_command(f"translate {flags} --target_langs es te --output_dir .")
    assert not Path("es.json").exists()

    run_command(f"translate {flags} --target_langs SPA --output_dir .")
    run_command(f"backtranslate {flags} --pivot es --labelled --output back.json")
    for name, language in [("es.json", "es"), ("back.json", "en")]:
        corpus = read_corpus(name)
        answered, unanswerable = corpus.trainable
        assert "1620" in answered.answers[0].text and not corpus.repaired
        assert (answered.language, unanswerable.answers) == (language, ())
    direct = subprocess.check_output(["apertium", "-u", "eng-spa"], input=CONTEXT.encode())
    assert read_corpus("es.json").examples[0].context.split() == direct.decode().split()

    run_command(f"backtranslate {flags} --pivot es --output pairs.jsonl")
    rows = map(json.loads, Path("pairs.jsonl").read_text().splitlines())
    assert ["answers" in row for row in rows] == [False, False]


def test_project_joins_by_id_and_caches_spans(run_command, capsys, monkeypatch):
    sources = [make_example("a", "big house", "house"), make_example("b"), make_example("c", "dog")]
    shifted = [replace(source, context=f"Well. {CONTEXT}", answers=(Span("Well", 0),)) for source in sources]
    write_corpus(Path("en.json"), sources)
    write_corpus(Path("shifted.json"), [shifted[1], shifted[0], replace(shifted[2], id="other")])
    command = "project --source en.json --translated shifted.json --output out.json"
    run_command(command)
    unanswerable, answered = read_corpus("out.json").examples
    assert (unanswerable.id, unanswerable.answers, answered.context) == ("b", (), shifted[0].context)
    assert answered.answers == tuple(Span(span.text, span.start + 6) for span in sources[0].answers)
    assert "dropped 1: no labelled source question has this id" in capsys.readouterr().err

    monkeypatch.setattr(alignment.TokenEncoder, "__init__", None)  # A second run loads no model.
    run_command(f"{command} --min_answer_confidence 1")
    assert "dropped 1: answer confidence below 1" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="one of the input files"):
        run_command(f"{command} --output en.json")


def test_project_rejects_files_without_ids_that_do_not_line_up(run_command):
    rows = [f"Which is {word}?,We saw the {word}.,{word}\n" for word in ("fox", "owl", "cat")]
    Path("all.csv").write_text("".join(["question,context,answer\n", *rows]))
    Path("short.csv").write_text("".join(["question,context,answer\n", *rows[1:]]))
    with pytest.raises(SystemExit, match="cannot be joined by row number"):
        run_command("project --source all.csv --translated short.csv --output out.json")


@pytest.mark.parametrize("name", ["backtranslate", "project"])
def test_unsupported_output_format_is_rejected_before_any_work(run_command, name):
    with pytest.raises(SystemExit, match="not as .csv"):
        run_command(f"{COMMANDS[name]} --output out.csv")
    assert not Path("cache").exists()


def test_parallel_file_gives_one_row_per_language_and_id(run_command):
    english = make_example("a", "1620")
    spanish = Example("a", "es", "¿Cuándo?", "Fue en 1620.", (Span("1620", 7),))
    german = Example("a", "de", "Wann?", "Es war 1620.", (Span("1620", 7),))
    write_corpus(
        Path("en.json"), [spanish, english, german, replace(spanish, id="b"), replace(german, id="c")]
    )
    run_command(COMMANDS["translate"])
    rows = [(row.language, row.id, row.question) for row in read_corpus("de.json").examples]
    assert rows == [("de", "a", "WHAT IS A?"), ("de", "b", "¿CUÁNDO?")]

    run_command(COMMANDS["backtranslate"])
    assert read_keys("de.json") == [("es", "a"), ("en", "a"), ("es", "b")]
    with pytest.raises(SystemExit, match="an id in several languages"):
        run_command(COMMANDS["project"])
    run_command(f"{COMMANDS['project']} --source en=en.json")
    assert read_keys("de.json") == [("es", "a"), ("en", "a"), ("de", "a")]


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_rerun_replaces_only_unedited_output(run_command, command):
    output = Path("de.json")
    run_command(command)
    write_corpus(Path("en.json"), [make_example("c", "dog")])
    run_command(command)
    assert [example_id for _, example_id in read_keys("de.json")] == ["c"]
    shutil.rmtree("cache")
    run_command(command)

    edited = output.read_text().replace("?", " exactly?")
    output.write_text(edited)
    with pytest.raises(SystemExit, match="did not overwrite de.json"):
        run_command(command)
    assert output.read_text() == edited


def test_edited_output_does_not_block_other_languages(run_command):
    Path("de.json").write_text("an unfinished edit")
    with pytest.raises(SystemExit, match="did not overwrite de.json:"):
        run_command(f"{COMMANDS['translate']} --target_langs de fr")
    assert Path("de.json").read_text() == "an unfinished edit"
    assert read_keys("fr.json") == [("fr", "a"), ("fr", "b")]


def test_retry_dropped_resends_only_cached_failures(run_command, read_log):
    write_corpus(Path("en.json"), [make_example("a", "dog"), make_example("loop", "dog")])
    for flags, attempt_count in [("", 2), ("", 2), ("--retry_dropped", 4)]:
        run_command(f"{COMMANDS['translate']} {flags}")
        assert (read_log().count("What is loop?"), read_log().count("What is a?")) == (attempt_count, 1)


def test_error_page_and_untranslated_text_are_dropped(run_command, monkeypatch):
    def respond(sentence):
        return "Error 500 (Server Error). Please try again later." if "bridge" in sentence else sentence

    monkeypatch.setattr(PhraseBook, "look_up", staticmethod(respond))
    mill, _, ferry, bridge, _, old = list(PHRASE_BOOK)[1:7]
    contexts = [f"{mill} {ferry} {old}", bridge]
    write_corpus(Path("en.json"), [Example(text, "en", "Why?", text) for text in contexts])
    with pytest.raises(SystemExit, match="kept 0 of 2.*\n.*identical to its input\n.*an error page"):
        run_command(f"{COMMANDS['backtranslate']} --translator translation.custom_translators:PhraseBook")
    assert not Path("de.json").exists()


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_column_mapping_names_the_input_fields(run_command, command):
    Path("en.json").write_text(json.dumps({"id": "a", "ask": "When?", "review": CONTEXT, "span": "1620"}))
    Path("agency.json").write_text(json.dumps({"id": "a", "ask": "When?", "review": CONTEXT}))
    command = command.replace("--translated en.json", "--translated agency.json")
    run_command(f"{command} --column_mapping question=ask context=review answers=span")
    assert [example_id for _, example_id in read_keys("de.json")] == ["a"]


def test_long_document_is_written_once(run_command):
    document = " ".join(f"Gate {number} is open." for number in range(1000, 1600))
    write_corpus(Path("en.json"), [Example(str(index), "en", "Which?", document) for index in range(50)])
    run_command(f"{COMMANDS['backtranslate']} --translator translation.custom_translators:Titlecase")
    assert Path("de.json").stat().st_size < 2 * len(document)
    assert [example.context for example in read_corpus("de.json").examples] == [document.title()] * 50


def test_control_characters_in_paths_are_escaped(run_command, capsys):
    Path("en.json").rename("in\x1b[2J.json")
    run_command(f"{COMMANDS['backtranslate']} --data in\x1b[2J.json --output out\x1b[2J.json")
    printed = capsys.readouterr().out
    assert "\x1b" not in printed and printed.count(r"\x1b[2J") == 2
