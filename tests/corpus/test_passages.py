import pytest

from tea_qa.corpus.passages import MultiContextRow, Passage, read_passages, stream_multi_context_rows
from tea_qa.errors import UserError

WITH_IDS = [Passage("Ann came.", "a"), Passage("Bo left.", "b")]
WITHOUT_IDS = [Passage("Ann came."), Passage("Bo left.")]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", "doc_id;text\na;Ann came.\nb;Bo left.\n", WITH_IDS),
        ("a.csv", "passage\nAnn came.\nBo left.\n", WITHOUT_IDS),
        ("a.txt", "id\tcontext\na\tAnn came.\nb\tBo left.\n", WITH_IDS),
        ("a.txt", "Ann came.\nBo left.", [Passage("Ann came.\nBo left.", "a.txt")]),
        ("a.json", ["Ann came.", "Bo left."], WITHOUT_IDS),
        ("a.json", {"docs": [{"id": p.id, "content": p.text} for p in WITH_IDS]}, WITH_IDS),
        (
            "a.json",
            {"data": [{"paragraphs": [{"context": p.text, "qas": []} for p in WITH_IDS]}]},
            WITHOUT_IDS,
        ),
    ],
)
def test_passage_files(save, name, content, expected):
    assert read_passages(save(name, content)) == expected


def test_passage_table_needs_a_mapping_for_other_names(save):
    path = save("a.csv", "key,review\na,Ann came.\nb,Bo left.\n")
    with pytest.raises(UserError, match="'review'.*--column_mapping context=COLUMN"):
        read_passages(path)
    assert read_passages(path, column_mapping=["context=review", "id=key"]) == WITH_IDS


def test_directory_of_text_files(save, tmp_path, caplog):
    (tmp_path / "more").mkdir()
    save("a.txt", "Zoë came.\r\n", "utf-16")
    for name in ("more/b.md", ".hidden.txt", "c.pdf"):
        save(name, "Bo left.")
    assert read_passages(str(tmp_path)) == [
        Passage("Zoë came.\r\n", "a.txt"),
        Passage("Bo left.", "more/b.md"),
    ]
    assert "1 files, such as c.pdf, are skipped" in caplog.text


@pytest.mark.parametrize(
    ("columns", "contexts", "has_context_list"),
    [
        ({"context": "Ann came."}, WITHOUT_IDS[:1], False),
        ({"contexts": ["Ann came.", "Bo left."]}, WITHOUT_IDS, True),
        ({"contexts": "['Ann came.' 'Bo left.']"}, WITHOUT_IDS, True),
        ({"contexts": [{"id": p.id, "text": p.text} for p in WITH_IDS]}, WITH_IDS, True),
    ],
)
def test_rows_with_one_or_several_contexts(save, columns, contexts, has_context_list):
    rows = stream_multi_context_rows(save("a.json", [{"question": "Who?"} | columns]))
    assert list(rows) == [MultiContextRow("1", "Who?", tuple(contexts), has_context_list)]
