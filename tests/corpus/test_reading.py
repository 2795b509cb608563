import contextlib
import csv
import gzip
import hashlib
import json
import time
import tracemalloc
from dataclasses import replace
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tea_cli import main
from tea_qa.corpus.example import Example, Span, digest_examples
from tea_qa.corpus.formats import Source
from tea_qa.corpus.languages import TYDIQA_LANGUAGES, normalize_language_code, parse_tydiqa_language
from tea_qa.corpus.passages import stream_multi_context_rows
from tea_qa.corpus.reading import read_corpus
from tea_qa.corpus.validation import validate_alignment
from tea_qa.corpus.writing import write_corpus
from tea_qa.errors import UserError

ROW = {"question": "Who came?", "context": "Ann and Bo came."}
ANN, BO = {"text": "Ann", "answer_start": 0}, {"text": "Bo", "answer_start": 8}


def read_languages(spec, **options):
    return [example.language for example in read_corpus(spec, **options).examples]


@pytest.mark.parametrize(
    ("code", "spellings"),
    [
        ("de", ["DE", "deu", " de_AT "]),
        ("zh", ["zh-CN", "zh-Hans", "cmn"]),
        ("zh-Hant", ["zh-TW", "zh_hk", "zh-Hant"]),
        ("sw", ["swh_Latn", "Swahili"]),
        ("sr-Latn", ["sr-latn"]),
        ("hi", ["hindi", "Hindi "]),
        ("el", ["Greek"]),
        ("he", ["iw", "Hebrew"]),
    ],
)
def test_language_spellings(code, spellings):
    assert {normalize_language_code(spelling) for spelling in spellings} == {code}


@pytest.mark.parametrize("text", ["", "xx", "und", "x-mine", "train", "d e"])
def test_unknown_language(text):
    with pytest.raises(UserError, match="not a language code"):
        normalize_language_code(text)


def test_language_comes_from_column_then_id_then_default(save):
    path = save(
        "a.json",
        [
            ROW | {"id": "korean-3543942044825767374-0", "language": "FI"},
            ROW | {"id": "korean-3543942044825767374-0"},
            ROW,
        ],
    )
    assert read_languages(path, default_language="deu") == ["fi", "ko", "de"]


def test_lang_relabels_a_file_of_one_language_and_selects_from_a_file_of_several(save):
    assert read_languages("ar=" + save("a.json", [ROW | {"id": "english--9041575374418655524-12"}])) == ["ar"]
    mixed = save(
        "b.json", [ROW | {"id": "english--9041575374418655524-12"}, ROW | {"id": "swahili-354394204482576-1"}]
    )
    assert [example.id for example in read_corpus(f"sw={mixed}").examples] == ["swahili-354394204482576-1"]
    with pytest.raises(UserError, match="contains en, sw, but no de"):
        read_corpus(f"de={mixed}")


@pytest.mark.parametrize(
    "example_id", ["korean-war-8", "korean-1950-3", "thai-2024", "thai--5-2", "finnish-20240131-1"]
)
def test_user_ids_do_not_set_the_language(save, example_id):
    assert read_languages(save("a.json", [ROW | {"id": example_id}])) == ["en"]


def test_real_tydiqa_ids_set_the_language(real_data):
    paths = list(real_data.glob("tydiqa/*/tydiqa.goldp.*.json"))
    assert paths
    for path in paths:
        languages = {parse_tydiqa_language(example.id) for example in stream_multi_context_rows(str(path))}
        assert languages == {path.name.split(".")[2]}


def test_tydiqa_names_are_language_names():
    assert {name: normalize_language_code(name) for name in TYDIQA_LANGUAGES} == TYDIQA_LANGUAGES


@pytest.mark.parametrize("others", [[""], ["", "fr"], ["French"], ["Elvish"], [None]])
def test_lang_excludes_blank_and_other_language_rows(save, others):
    rows = [ROW | {"id": index, "language": value} for index, value in enumerate(["German", *others])]
    assert [example.id for example in read_corpus("de=" + save("a.json", rows)).examples] == ["0"]


def test_lang_keeps_all_rows_where_no_row_has_a_language(save):
    assert read_languages("de=" + save("a.csv", "question,context,lang\na,c,\nb,c,\n")) == ["de", "de"]


def test_language_column_accepts_names(save):
    path = save("a.csv", "question,context,language\nकौन?,राम आया।,hindi\nயார்?,ராமன் வந்தான்.,tamil\n")
    assert (read_languages(path), read_languages(f"hi={path}")) == (["hi", "ta"], ["hi"])


GERMAN_ROW = {
    "question": "Wann fährt der Zug?",
    "context": "Der Zug fährt jeden Morgen um sieben Uhr ab und kommt erst spät am Abend wieder zurück.",
}


@pytest.mark.parametrize(
    ("prefix", "fields", "default", "declared"),
    [("fr=", {}, "de", "fr"), ("", {}, "en", "en"), ("", {}, "ru", "ru"), ("", {"lang": "es"}, "de", "es")],
)
def test_wrong_language_is_rejected(save, prefix, fields, default, declared):
    path = save("a.json", [GERMAN_ROW | fields])
    with pytest.raises(UserError, match=f"read as {declared} are in de. Name the file as de={path}"):
        read_corpus(prefix + path, default_language=default)
    assert read_languages(f"de={path}") == ["de"]


def test_resolved_source_is_read(save):
    source = Source("quiz", Path(save("a=b.json", [ROW])), "de")
    assert (read_corpus(source).source, read_languages(source)) == (source, ["de"])


def test_files_are_looked_for_here_then_in_the_data_directory(save, tmp_path, monkeypatch):
    save("a.json", [ROW])
    save("split=dev.json", [ROW])
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    assert read_languages("de=a.json", data_dir=tmp_path) == ["de"]
    assert read_languages("split=dev.json", data_dir=tmp_path) == ["en"]
    here = Path(save("here/a.json", [ROW, ROW]))
    assert read_corpus("a.json", data_dir=tmp_path).sha256 == hashlib.sha256(here.read_bytes()).hexdigest()


@pytest.mark.parametrize("spec", ["trian.json", "owner/name", "de=", "~nobody/a.json"])
def test_a_mistyped_name_is_a_missing_file(spec):
    with pytest.raises(UserError, match="there is no file"):
        stream_multi_context_rows(spec)


def test_repeated_ids_are_merged_but_streamed_apart(save):
    path = save("a.json", [ROW | {"id": "x", "answers": [answer]} for answer in (ANN, BO)])
    [example] = read_corpus(path, is_original=False).trainable
    assert (example.answers, example.is_original) == ((Span("Ann", 0), Span("Bo", 8)), False)
    assert len(list(stream_multi_context_rows(path))) == 2


def test_rows_without_ids_are_merged_by_question_and_passage(save):
    rows = [
        ROW | {"answers": [ANN]},
        ROW | {"question": "Who else?", "answers": [BO]},
        ROW | {"answers": [BO]},
    ]
    path = save("a.json", rows)
    ann, bo = Span("Ann", 0), Span("Bo", 8)
    assert [(e.id, e.answers) for e in read_corpus(path).examples] == [("1", (ann, bo)), ("2", (bo,))]
    assert [example.id for example in stream_multi_context_rows(path)] == ["1", "2", "3"]
    with_ids = save("b.json", [row | {"id": f"q{index}"} for index, row in enumerate(rows)])
    assert len(read_corpus(with_ids).examples) == 3


@pytest.mark.parametrize(
    ("ids", "expected"), [(["a", "b"], True), (["a", None], False), ([None, None], False)]
)
def test_has_ids(save, ids, expected):
    assert read_corpus(save("a.json", [ROW | {"id": value} for value in ids])).has_ids is expected


def test_corpus_written_from_a_file_without_ids_joins_with_it(save, tmp_path):
    source = read_corpus(save("a.json", [ROW | {"question": f"Who came {day}?"} for day in "aabcd"]))
    kept = source.examples[:1] + source.examples[2:3]
    write_corpus(tmp_path / "b.json", kept)
    written = read_corpus(str(tmp_path / "b.json"))
    validate_alignment(source, written)
    assert (written.has_ids, written.examples) == (True, kept)


@pytest.mark.parametrize(("answer", "start"), [("No answer", "--"), ("n/a", "unknown"), ("", "0")])
def test_is_impossible_overrides_a_placeholder(save, answer, start):
    row = ROW | {"answer": answer, "answer_start": start, "is_impossible": "True"}
    corpus = read_corpus(save("a.json", [row]))
    assert corpus.examples == corpus.trainable
    assert corpus.examples[0].answers == ()


@pytest.mark.parametrize("step", [1, -1])
def test_rows_that_disagree_on_answerability_are_not_trained_on(save, step):
    corpus = read_corpus(save("a.json", [ROW | {"answers": [ANN]}, ROW | {"is_impossible": True}][::step]))
    assert (corpus.examples[0].answers, corpus.trainable) == ((Span("Ann", 0),), [])
    assert "both answerable and unanswerable" in corpus.dropped[0].reason


def test_check_escapes_control_characters(save, capsys):
    paths = [save("a\x1b[2J.json", [ROW | {"id": "\x1b[31m", "answer": "Cy"}]), "b\x1b[2J.json"]
    with pytest.raises(SystemExit):
        main(["check", *paths])
    output = "".join(capsys.readouterr())
    assert "\x1b" not in output
    assert r"id \x1b[31m" in output


def test_rows_share_their_passage(save):
    first, second = read_corpus(save("a.json", [ROW, ROW | {"question": "Who else?"}])).examples
    assert first.context is second.context


def test_invalid_rows_are_tested_on_but_never_trained_on(save):
    absent = {"text": "Cy", "answer_start": 0}
    rows = {
        "valid": {"answers": [ANN]},
        "moved": {"answers": [BO | {"answer_start": 500}]},
        "half": {"answers": [absent, ANN]},
        "impossible": {"answers": [], "is_impossible": True, "plausible_answers": [ANN]},
        "no answer": {"answers": {"text": [], "answer_start": []}},
        "marked": {"answer": "", "is_impossible": "TRUE"},
        "absent": {"answers": [absent]},
        "blank": {"answer": "", "answer_start": -1},
        "contradictory": {"answers": [ANN], "is_impossible": True},
        "unasked": {"answers": [ANN], "question": " "},
        "blank cell": {"answer": ""},
        "forgotten": {"answers": [], "is_impossible": False},
        "unlabelled": {},
        "rejected": {"answers": [ANN], "status": "Rejected"},
    }
    corpus = read_corpus(save("a.json", [ROW | row | {"id": name} for name, row in rows.items()]))
    assert [example.id for example in corpus.examples] == list(rows)
    assert corpus.examples[2].answers == (Span("Cy", None), Span("Ann", 0))
    ann, bo = (Span("Ann", 0),), (Span("Bo", 8),)
    assert [example.answers for example in corpus.trainable] == [ann, bo, ann, (), (), ()]
    assert [issue.id for issue in corpus.repaired] == ["moved", "half"]
    assert [issue.id for issue in corpus.dropped] == list(rows)[6:10]
    assert [issue.id for issue in corpus.unlabelled] == list(rows)[10:]
    assert [example.answers for example in corpus.examples[10:]] == [None] * 4
    assert corpus.format_summary().endswith(
        "6 fit for training (3 unanswerable), 2 repaired, 4 left out of training, 4 not labelled"
    )


def test_pairs_have_no_answers_and_nothing_is_dropped(save):
    corpus = read_corpus(save("a.json", [ROW]))
    assert (corpus.examples[0].answers, corpus.trainable, corpus.dropped) == (None, [], [])


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_streaming_holds_little_of_the_file(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    rows = [{"question": "Who?", "context": f"{number} " * 1000} for number in range(4000)]
    rows.append({"question": "Who?", "context": ""})
    if suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif suffix == "csv":
        path.write_text("question,context\n" + "".join(f"Who?,{row['context']}\n" for row in rows))
    else:
        path.write_text("\n".join(map(json.dumps, rows)))
    examples = stream_multi_context_rows(str(path))
    next(examples)
    tracemalloc.start()
    try:
        pairs = zip(examples, rows[1:], strict=True)
        assert sum(example.contexts[0].text == row["context"] for example, row in pairs) == 4000
        assert tracemalloc.get_traced_memory()[1] < sum(len(row["context"]) for row in rows) / 4
    finally:
        tracemalloc.stop()


@st.composite
def generate_examples(draw):
    part = st.text(max_size=8)  # The whole context stays too short for language identification.
    before, answer, after = draw(part), draw(part.filter(str.strip)), draw(part)
    return Example(
        id=draw(st.text(min_size=1).filter(lambda text: text == text.strip())),
        language=draw(st.sampled_from(["en", "te", "zh-Hant"])),
        question=draw(st.text()),
        context=before + answer + after,
        answers=draw(st.sampled_from([None, (), (Span(answer, len(before)),)])),
    )


CORPORA = st.lists(generate_examples(), min_size=1, max_size=3, unique_by=lambda example: example.id)


@given(CORPORA, st.sampled_from(["a.json", "a.jsonl", "a.json.gz"]))
def test_what_is_written_is_read_back(tmp_path_factory, written, name):
    path = tmp_path_factory.getbasetemp() / name
    write_corpus(path, written)
    assert read_corpus(str(path)).examples == written


@pytest.mark.parametrize("answers", [None, (Span("Ann", 0),)], ids=["unlabelled", "labelled"])
@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.jsonl.gz"])
def test_each_document_is_written_and_stored_once(tmp_path, name, answers):
    documents = [f"Ann came on day {number}. " * 2000 for number in range(2)]
    written = [Example(str(n), "en", f"Who {n}?", documents[n % 2], answers) for n in range(200)]
    write_corpus(tmp_path / name, written)
    with (gzip.open if name.endswith(".gz") else open)(tmp_path / name, "rt") as file:
        text = file.read()
    assert [text.count(document) for document in documents] == [1, 1]
    examples = read_corpus(str(tmp_path / name)).examples
    assert examples == written[::2] + written[1::2]
    assert len({id(example.context) for example in examples}) == 2


def test_paragraphs_are_written_as_one_flat_line_for_each_question(tmp_path):
    write_corpus(tmp_path / "a.jsonl", [Example(name, "en", "Who?", "Ann came.") for name in "ab"])
    assert [json.loads(line) for line in (tmp_path / "a.jsonl").read_text().splitlines()] == [
        {"id": name, "language": "en", "question": "Who?", "context": "Ann came."} for name in "ab"
    ]


def test_digest_is_that_of_released_runs():
    example = Example("1", "de", "Wer?", "Zoë kam.", (Span("Zoë", 0),))
    serialized = json.dumps(["de", "1", "Wer?", "Zoë kam.", [["Zoë", 0]]]).encode()
    assert digest_examples([example, example]) == hashlib.sha256(serialized * 2).hexdigest()


def test_reading_time_does_not_grow_with_questions_times_length(save):
    """Both files have the same text and questions, with offsets in UTF-16 units."""

    def measure_seconds(sentence_count):
        paragraphs = []
        for number in range(10_000 // sentence_count):
            sentence = "😀😀 The café is in Oslo and it opens at nine each morning. "
            starts = [index * (len(sentence) + 2) + 20 for index in range(0, sentence_count, 10)]
            spans = [{"start": start, "end": start + 4} for start in starts]
            questions = [{"question": f"Where {n}?", "answers": [span]} for n, span in enumerate(spans)]
            paragraphs.append({"context": sentence * sentence_count + str(number), "qas": questions})
        path = save("a.json", paragraphs)
        start = time.process_time()
        corpus = read_corpus(path)
        seconds = time.process_time() - start
        assert [e.answers[0].text for e in corpus.trainable] == ["Oslo"] * 1000
        return seconds

    assert measure_seconds(10_000) < 5 * measure_seconds(20) + 1


@pytest.mark.parametrize("name", ["a.csv", "a.TSV.gz", "a.xlsx", "a.parquet"])
def test_suffix_of_another_format_is_rejected(tmp_path, name):
    with pytest.raises(UserError, match="ends in .json or .jsonl"):
        write_corpus(tmp_path / name, [Example("1", "en", "Who?", "Ann came.")])
    assert not list(tmp_path.iterdir())


@given(CORPORA, st.sampled_from(",;\t"), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_any_text_survives_a_table(tmp_path_factory, written, delimiter, encoding):
    path = tmp_path_factory.getbasetemp() / "a.csv"
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(
            [("question", "context"), *((e.question, e.context) for e in written)]
        )
    read = stream_multi_context_rows(str(path))
    assert [(row.question, row.contexts[0].text) for row in read] == [
        (e.question, e.context) for e in written
    ]


KEYS = st.sampled_from(
    ["data", "paragraphs", "qas", "id", "language", "question", "context", "answers", "text", "answer_start"]
    + [
        "questions",
        "annotations",
        "result",
        "value",
        "from_name",
        "start",
        "end",
        "status",
        "label",
        "answer",
    ]
)
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=8,
)


@given(
    st.binary() | st.dictionaries(KEYS, ANY_JSON, max_size=2).map(lambda row: json.dumps(ROW | row).encode())
)
def test_any_file_gives_valid_labels_or_a_message(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "any"
    path.write_bytes(content)
    with contextlib.suppress(UserError):
        corpus = read_corpus(str(path))
        assert all(
            e.context.startswith(span.text, span.start) for e in corpus.trainable for span in e.answers
        )


def test_labelled_rows_are_written_as_squad_and_a_failed_write_keeps_the_file(tmp_path):
    path = tmp_path / "de.json"
    example = Example("1", "de", "Wer?", "Ann kam.", (Span("Ann", 0),))
    write_corpus(path, [example, replace(example, id="2")])
    with pytest.raises(UnicodeEncodeError):
        write_corpus(path, [replace(example, question="\ud83d")])
    [paragraph] = json.loads(path.read_text())["data"][0]["paragraphs"]
    assert [question["answers"] for question in paragraph["qas"]] == [[ANN], [ANN]]
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(("language", "repaired", "dropped"), [("da", 75, 304), ("nl", 34, 332)])
def test_real_broken_offsets(real_data, language, repaired, dropped):
    corpus = read_corpus(f"{language}=broken_offsets/xquad.{language}.json", data_dir=real_data)
    assert (len(corpus.examples), len(corpus.repaired), len(corpus.dropped)) == (1190, repaired, dropped)
    assert all(e.context.startswith(span.text, span.start) for e in corpus.trainable for span in e.answers)


@pytest.mark.parametrize("defect", ["bytes", "stripped", "no offsets"])
@pytest.mark.parametrize("language", ["ar", "fi", "ko"])
def test_repairs_of_real_data_land_on_the_gold_span(real_data, tmp_path, language, defect):
    gold = read_corpus(f"tydiqa/dev/tydiqa.goldp.{language}.dev.json", data_dir=real_data).trainable
    damaged, expected = [], {}
    for example in gold:
        context, span = example.context, example.answers[0]
        start = {"bytes": len(context[: span.start].encode()), "stripped": span.start}.get(defect)
        kept = context.lstrip() if defect == "stripped" else context
        damaged.append(replace(example, context=kept, answers=(Span(span.text, start),)))
        first = span.start + len(span.text) - len(span.text.lstrip())
        expected[example.id] = first - (len(context) - len(kept))
    write_corpus(tmp_path / "a.json", damaged)
    corpus = read_corpus(str(tmp_path / "a.json"))
    chosen_ids = {issue.id for issue in corpus.repaired if "nearest" in issue.reason}
    trainable = [example for example in corpus.trainable if example.id not in chosen_ids]
    located = {e.id: e.context.index(e.answers[0].text.strip(), e.answers[0].start) for e in trainable}
    assert located.items() <= expected.items()
    assert len(corpus.trainable) >= 0.99 * len(gold)
