"""Every format, and every way of saving it, gives the same examples. The rows are model-written."""

import csv
import datetime
import gzip
import io
import json
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from tea_qa.corpus import formats
from tea_qa.corpus.example import Example, Span
from tea_qa.corpus.passages import stream_multi_context_rows
from tea_qa.corpus.reading import read_corpus
from tea_qa.errors import UserError

TEXTS = [
    (
        "Who opened the café?",
        ' Renée Müller opened the café in Zürich; she said "hello", twice.',
        "Renée Müller",
    ),
    ("What is his number?", "The agent's number is 007.", "007"),
    ("How much is a roll?", "A loaf is dear.\nA roll costs 1.50 francs.", "1.50"),
    ("Which code is Namibia's?", "Namibia has the code NA.", "NA"),
    ("How many came?", "None of the guests came après l'été.", "None"),
]
HEADER = ["id", "question", "context", "answer", "answer_start"]
TABLE = [[str(n), q, c, a, c.index(a)] for n, (q, c, a) in enumerate(TEXTS, 1)]
EXAMPLES = [Example(i, "en", q, c, (Span(a, s),)) for i, q, c, a, s in TABLE]
FLAT = [dict(zip(HEADER, row, strict=True)) for row in TABLE]
HUGGING_FACE = [
    {"id": i, "question": q, "context": c, "answers": {"text": [a], "answer_start": [s]}}
    for i, q, c, a, s in TABLE
]
LISTED = [
    {"id": int(i), "question": q, "context": c, "answers": [{"text": a, "answer_start": s}]}
    for i, q, c, a, s in TABLE
]
PARAGRAPHS = [
    {"context": c, "qas": [{"id": i, "question": q, "answers": [{"text": a, "answer_start": s}]}]}
    for i, q, c, a, s in TABLE
]
SQUAD = {"data": [{"paragraphs": PARAGRAPHS}]}


def to_json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def to_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def to_workbook(*sheets):
    book = openpyxl.Workbook()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    stream = io.BytesIO()
    book.save(stream)
    return stream.getvalue()


def to_parquet(rows):
    stream = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), stream)
    return stream.getvalue()


def format_answers_csv(template):
    return to_csv([[*HEADER[:3], "answers"], *([*row[:3], template.format(*row[3:])] for row in TABLE)])


CSV = to_csv([HEADER, *TABLE])
IRREGULAR_TABLE = [
    ["Quiz, spring term"],
    [],
    [" ID", "Question ", "PASSAGE", "Answer Text", "Answer-Start"],
    *TABLE[:2],
]
IRREGULAR_TABLE += [["", "", "", "", ""], [], *TABLE[2:], ["Total", "", "", "", 99]]
FILES = {
    "squad.json": SQUAD,
    "indented.json": json.dumps(SQUAD, indent=2).replace("\n", "\r\n"),
    "no-suffix": SQUAD,
    "array.json": HUGGING_FACE,
    "wrapped.json": {"data": HUGGING_FACE},
    "lines.jsonl": to_json_lines(HUGGING_FACE),
    "lines-called.json": "\n" + to_json_lines(LISTED).replace("\n", "\r\n\r\n"),
    "flat.jsonl": to_json_lines(FLAT),
    "bare-decimal.jsonl": to_json_lines(FLAT).replace('"1.50"', "1.50"),
    "answers-as-strings.jsonl": to_json_lines(
        row | {"answers": row["answers"]["text"]} for row in HUGGING_FACE
    ),
    "joined-with-marks.jsonl": "\ufeff" + to_json_lines(FLAT[:2]) + "\ufeff" + to_json_lines(FLAT[2:]),
    "lines.jsonl.gz": gzip.compress(to_json_lines(HUGGING_FACE).encode()),
    "hub.parquet": to_parquet(HUGGING_FACE),
    "listed.parquet": to_parquet(LISTED),
    "plain.csv": CSV,
    "plain.CSV.gz": gzip.compress(CSV.encode()),
    "joined.csv": to_csv([HEADER, *TABLE[:2], HEADER, *TABLE[2:]]),
    "semicolons.csv": "sep=;\r\n" + to_csv([HEADER, *TABLE], delimiter=";"),
    "quoted.csv": to_csv([HEADER, *TABLE], quoting=csv.QUOTE_ALL),
    "padded.csv": to_csv([HEADER, *TABLE], quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "irregular.csv": to_csv(IRREGULAR_TABLE),
    "no-ids-or-offsets.csv": to_csv(row[1:4] for row in [HEADER, *TABLE]),
    "floats.csv": to_csv([HEADER, *([f"{i}.0", q, c, a, float(s)] for i, q, c, a, s in TABLE)]),
    "serialized-json.csv": format_answers_csv('[{{"text": "{}", "answer_start": {}}}]'),
    "serialized-arrays.csv": format_answers_csv(
        "{{'text': array(['{}'], dtype=object), 'answer_start': array([{}])}}"
    ),
    "tabs.tsv": to_csv([HEADER, *TABLE], delimiter="\t"),
    "tabs.txt": to_csv([HEADER, *TABLE], delimiter="\t").encode("utf-16"),
    "plain.xlsx": to_workbook([HEADER, *TABLE]),
    "irregular.xlsx": to_workbook([["Notes"]], IRREGULAR_TABLE),
    "numbers.xlsx": to_workbook(
        [HEADER, *([int(i), q, c, {"007": 7, "1.50": 1.5}.get(a, a), s] for i, q, c, a, s in TABLE)]
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_each_form_gives_the_same_examples(save, name):
    path = save(name, FILES[name])
    corpus = read_corpus(path)
    assert corpus.examples == corpus.trainable == EXAMPLES
    assert not corpus.repaired
    rows = [(row.id, row.question, row.contexts[0].text) for row in stream_multi_context_rows(path)]
    assert rows == [(e.id, e.question, e.context) for e in EXAMPLES]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("name", ["plain.csv", "lines.jsonl"])
def test_encodings(save, name, encoding):
    assert read_corpus(save(name, FILES[name], encoding)).examples == EXAMPLES


@pytest.mark.parametrize(
    ("encoding", "question", "context"),
    [
        ("cp1250", "Kde leží Plzeň?", "Plzeň leží v západních Čechách na soutoku čtyř řek."),
        ("cp1251", "Где стоит Казань?", "Казань стоит на левом берегу Волги."),
        ("cp1254", "İzmir nerede?", "İzmir Ege kıyısında büyük bir liman şehridir."),
        ("cp1256", "أين تقع القاهرة؟", "تقع القاهرة على ضفاف نهر النيل في مصر."),
        ("cp932", "富士山はどこですか", "富士山は静岡県と山梨県の間にあります。"),
        ("cp949", "서울은 어디에 있나요", "서울은 한강 옆에 있는 큰 도시입니다."),
    ],
)
def test_code_pages_are_read_and_named(save, caplog, encoding, question, context):
    [example] = stream_multi_context_rows(
        save("a.csv", f"question,context\n{question},{context}\n", encoding)
    )
    assert (example.question, example.contexts[0].text) == (question, context)
    assert "is not UTF-8" in caplog.text


def test_text_after_a_long_ascii_start_is_never_misread(save):
    rows = [{"question": "Why?", "context": "plain " * 200_000}, {"question": "Où?", "context": "À Nîmes."}]
    assert read_corpus(save("a.jsonl", to_json_lines(rows))).examples[1].context == "À Nîmes."
    with pytest.raises(UserError, match="b.jsonl.*Save it as UTF-8"):
        read_corpus(save("b.jsonl", to_json_lines(rows), "cp1252"))


def test_tsv_without_quoting_keeps_its_quotation_marks(save):
    text = (
        'question\tcontext\tanswer\nWhich song?\t"Yesterday" is a song.\tYesterday\nSize?\tA 7" disc.\t7"\n'
    )
    examples = read_corpus(save("a.tsv", text)).trainable
    assert [example.context for example in examples] == ['"Yesterday" is a song.', 'A 7" disc.']


def test_a_merged_cell_belongs_to_each_of_its_rows(tmp_path):
    book = openpyxl.Workbook()
    for row in [["context", "question"], ["Ann came late.", "Who?"], [None, "When?"]]:
        book.active.append(row)
    book.active.merge_cells("A2:A3")
    book.save(tmp_path / "a.xlsx")
    assert [e.context for e in read_corpus(str(tmp_path / "a.xlsx")).examples] == ["Ann came late."] * 2


def test_answer_that_looks_like_a_list_stays_text(save):
    text = to_csv([HEADER[1:4], ["Which list?", "It prints ['a'] and stops.", "['a']"]])
    assert read_corpus(save("a.csv", text)).trainable[0].answers == (Span("['a']", 10),)


@pytest.mark.parametrize(
    ("answers", "starts", "expected"),
    [
        ("['1904' 'in 1904']", "", [("1904", 28), ("in 1904", 25)]),
        ("['1904'\n 'in 1904']", "[28 25]", [("1904", 28), ("in 1904", 25)]),
        ("""["Ann's 'old' mill" '1904']""", "[ 0 28]", [("Ann's 'old' mill", 0), ("1904", 28)]),
        ("[{'text': '1904'}\n {'text': 'in 1904'}]", "", [("1904", 28), ("in 1904", 25)]),
        ("['1904', 'in 1904']", "[28, 25]", [("1904", 28), ("in 1904", 25)]),
        ("[]", "", []),
        ("[]", "[]", []),
        ("[]", "-1", []),
        ("[]", "41", [("[]", 41)]),
    ],
)
def test_serialized_answer_lists(save, answers, starts, expected):
    row = ["When?", "Ann's 'old' mill started in 1904. Use int[] here.", answers, starts]
    corpus = read_corpus(save("a.csv", to_csv([HEADER[1:], row])))
    assert corpus.trainable[0].answers == tuple(Span(*span) for span in expected)
    assert not corpus.repaired


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", "id,question,context\n3.0,a,c\n3,b,c\n", ["3.0", "3"]),
        ("a.csv", "id,question,context\n3.0,a,c\n3.1,b,c\n", ["3.0", "3.1"]),
        ("pandas.csv", "id,question,context\n7.0,a,c\n,b,c\n9.0,d,c\n", ["7", "2", "9"]),
        ("a.json", [FLAT[0] | {"id": 3}, FLAT[1] | {"id": 3.0}], ["3", "3.0"]),
        ("a.xlsx", to_workbook([HEADER[:3], [3, "a", "c"], ["3.0", "b", "c"]]), ["3", "3.0"]),
        ("a.parquet", to_parquet([FLAT[0] | {"id": 3.0}, FLAT[1] | {"id": 3.5}]), ["3", "3.5"]),
    ],
    ids=["integer", "decimal", "pandas", "json", "workbook", "parquet"],
)
def test_distinct_ids_stay_distinct(save, name, content, expected):
    path = save(name, content)
    assert [example.id for example in stream_multi_context_rows(path)] == expected
    assert [example.id for example in read_corpus(path).examples] == expected


DATED = to_workbook([HEADER[1:4], ["When?", "It began on 5 May 1999.", datetime.date(1999, 5, 5)]])
ROW = {"question": "Who?", "context": "Ann came."}
INVALID_FILES = {
    "empty.json": ("", "contains no questions"),
    "header-only.csv": ("question,context\n", "contains no questions"),
    "headless.csv": ("Who?,Ann came.,Ann\n", "no header.*no question and no context among"),
    "stray-comma.csv": ("question,context,answer\nWho?,Ann, a cook,Ann\n", "row 2: has 4 cells"),
    "stray-break.csv": ("question,context\nWho?,Ann\ncame.\n", "row 3: has 1 cells"),
    "open-quote.csv": ('question,context\nWho?,Ann\nWho?,"Bo came.\nWho?,Cy\n', "row 3: a quotation mark"),
    "open-quote.tsv": ('question\tcontext\nWho?\t"Bo\ncame.\n', "row 2: a quotation mark"),
    "surrogate-id.json": ([ROW | {"id": "\ud83d"}], "question 1: id contains an unpaired surrogate"),
    "twice.csv": ("question,context,Context\nWho?,Ann,Bo\n", "row 1: 'context' and 'Context'"),
    "offset.csv": ("question,context,answer,start\nWho?,Ann,Ann,first\n", "row 2: answer_start.*'first'"),
    "flag.csv": ("question,context,is_impossible\nWho?,Ann,maybe\n", "row 2: is_impossible"),
    "language.csv": ("question,context,lang\nWho?,Ann,Elvish\n", "row 2: 'Elvish' is not a language"),
    "cut.json": (json.dumps(SQUAD, indent=1)[:200], r"line \d+, column \d+: this is not valid JSON"),
    "third-line.jsonl": (to_json_lines([ROW, ROW]) + "{oops}\n" + to_json_lines([ROW]), "line 3, column 2"),
    "no-context.jsonl": (to_json_lines([ROW, {"question": "Who?"}]), "line 2: there is no context"),
    "numbers.json": ([1, 2], "expected JSON objects"),
    "no-qas.json": ({"data": [{"paragraphs": [{"context": "Ann"}]}]}, "no question among the fields"),
    "listed-context.json": ([ROW | {"context": ["a", "b"]}], "question 1: context should be text"),
    "uneven.json": (
        [ROW | {"answers": {"text": ["a", "b"], "answer_start": [0]}}],
        "2 answers but 1 offsets",
    ),
    "half-an-emoji.json": (
        [ROW | {"context": "Ann \ud83d"}],
        "context contains an unpaired surrogate at offset 4",
    ),
    "faq.csv": ("Help centre\nQuestion,Answer\nWho?,Ann\n", "fields .'Question', 'Answer'.*as in an FAQ"),
    "faq.xlsx": (to_workbook([["Help"], ["Question", "Answer"], ["Who?", "Ann"]]), "as in an FAQ"),
    "faq.json": ({"faqs": [{"question": "Who?", "answer": "Ann"}]}, "as in an FAQ"),
    "review.csv": ("question,review\nWho?,Ann\n", "'review'.*--column_mapping context=COLUMN"),
    "splits.json": ({"train": [ROW], "test": [ROW]}, "'train' and 'test' both contain rows"),
    "uneven-questions.jsonl": (
        {"context": "Ann came.", "questions": ["Who?", "Why?"], "answers": ["Ann"]},
        "line 1: there are 2 questions, but 'answers' has no item for each",
    ),
    "textless.json": ([ROW | {"answers": [{"content": "Ann"}]}], "question 1: an answer needs.*'content'"),
    "cut.jsonl.gz": (FILES["lines.jsonl.gz"][:-20], "gzip data is damaged"),
    "cut.parquet": (FILES["hub.parquet"][:-20], "Parquet data is damaged"),
    "cut.xlsx": (FILES["plain.xlsx"][:-200], "cannot be read as a workbook"),
    "two-sheets.xlsx": (to_workbook([HEADER, *TABLE], [HEADER, *TABLE]), "all contain questions"),
    "date.xlsx": (DATED, "row 2: the answer is stored as the value 1999-05-05"),
    "picture.png": (b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "is not JSON"),
    "deep.json": ("[" * 100_000 + "]" * 100_000, "nested too deeply"),
    "long-number.json": ('{"id": ' + "9" * 5000 + "}", "a number is too long"),
    "long-question.json": ([ROW | {"question": "?" * 100_001}], "question 1: question has 100,001"),
    "long-passage.csv": ("question,context\nWho?," + "a" * 5_000_001, "row 2: context has 5,000,001"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_error_names_file_row_and_cause(save, name):
    content, cause = INVALID_FILES[name]
    with pytest.raises(UserError, match=f"(?s){name}.*{cause}"):
        read_corpus(save(name, content))


def test_streaming_ignores_invalid_answers(save):
    assert [example.question for example in stream_multi_context_rows(save("a.xlsx", DATED))] == ["When?"]


def test_size_is_limited_after_decompression(save, monkeypatch):
    monkeypatch.setattr(formats, "MAX_FILE_BYTES", 20_000)
    rows = [ROW | {"context": "a" * 30_000}]
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as parts:
        parts.writestr("xl/sharedStrings.xml", "a" * 30_000)
    compressed = {
        "a.jsonl.gz": gzip.compress(to_json_lines(rows).encode()),
        "a.xlsx": archive.getvalue(),
        "a.parquet": to_parquet(rows),
    }
    assert all(len(content) < 20_000 for content in compressed.values())
    for name, content in [*compressed.items(), ("a.json", rows)]:
        with pytest.raises(UserError, match="exceeds the limit of 20,000"):
            read_corpus(save(name, content))


def test_large_input_under_the_limits_is_read(save):
    nested = json.loads("[" * 200 + "]" * 200)
    row = {
        "question": "?" * 10_000,
        "context": "é " * 500_000 + "End",
        "answer": "end",
        "start": 3,
        "extra": nested,
    }
    assert read_corpus(save("a.json", [row])).trainable[0].answers == (Span("End", 1_000_000),)


@pytest.mark.parametrize(
    "context",
    [
        "Renée Müller öffnete das Café.",
        "Der Zug fährt am Morgen von Hamburg nach Berlin und kommt dort gegen Mittag an. " * 20,
        "The shop on the corner is a café, and it opens early in the morning.",
        "Казань стоит на левом берегу Волги.",
    ],
    ids=["short", "long", "one non-ASCII character", "Cyrillic"],
)
@pytest.mark.parametrize("stray_byte", [b"\xa0", b"\xe9", b"\x92"])
def test_utf8_with_a_damaged_byte_is_rejected(save, context, stray_byte):
    content = f'question,context\nWho?,"{context}"\nWo?,In'.encode() + stray_byte + b"Bern.\n"
    with pytest.raises(UserError, match=f"quiz.csv is not valid UTF-8: byte 0x{stray_byte.hex()} in .*Bern"):
        list(stream_multi_context_rows(save("quiz.csv", content)))


@pytest.mark.parametrize("control", ["\x0b", "\x0c", "\x01", "\x1b[31m"])
@pytest.mark.parametrize("row_count", [1, 50])
def test_ascii_with_a_control_character_is_read_as_utf8(tmp_path, caplog, control, row_count):
    path = tmp_path / "word.csv"
    path.write_text("question,context\n" + "Who?,Ann came\n" * (row_count - 1) + f"Who?,Bo{control}came\n")
    assert read_corpus(str(path)).examples[-1].context == f"Bo{control}came"
    assert not caplog.records
