import random
import time
from dataclasses import replace

import pytest

from tea_cli import main
from tea_qa.corpus.example import Example
from tea_qa.corpus.reading import read_corpus
from tea_qa.corpus.validation import (
    count_leaked,
    join_pairs,
    validate_alignment,
    validate_scorable,
    validate_trainable,
    validate_unique_ids,
)
from tea_qa.errors import UserError

EXAMPLE = Example("1", "en", "Who came?", "Ann came.")
ROW = {"question": "Who came?", "context": "Ann came."}


def test_ids_clash_only_within_a_language():
    validate_unique_ids([EXAMPLE, replace(EXAMPLE, language="de")])
    with pytest.raises(UserError, match="language en have the id '1'"):
        validate_unique_ids([EXAMPLE, replace(EXAMPLE, question="Why?")])


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([ROW], "all missing or blank"),
        ([ROW | {"answers": [{"text": "", "answer_start": 0}]}], "all missing or blank"),
        ([ROW | {"gold": "Ann"}], "the fields .'gold'. may hold them"),
        ([ROW | {"answer": "Ann came"}], "calls for retrieval"),
        ([{"question": "首都在哪里", "context": "首都是北京。", "answer": "北京"}], "as in zh="),
    ],
)
def test_unscorable_files(save, rows, cause):
    with pytest.raises(UserError, match=f"test.json.*{cause}"):
        validate_scorable(read_corpus(save("test.json", rows)))


def test_pairs_join_by_id_and_never_by_position():
    second = replace(EXAMPLE, id="2")
    back = [replace(second, question="Who arrived?"), replace(EXAMPLE, id="3")]
    assert join_pairs([EXAMPLE, second], back) == {("en", "2"): back[0]}
    with pytest.raises(UserError, match="no back-translation"):
        join_pairs([EXAMPLE], back)


def test_leaks_are_found_by_text():
    test = [replace(EXAMPLE, id="9", question="who  came? "), replace(EXAMPLE, context="Bo came.")]
    assert count_leaked(test, [EXAMPLE]) == 1


def test_leak_detection_is_linear_when_one_question_repeats():
    examples = [replace(EXAMPLE, id=str(number), context=f"Ann came {number}.") for number in range(20_000)]
    start = time.process_time()
    assert count_leaked(examples[:10_100], examples[10_000:]) == 100
    assert time.process_time() - start < 5  # Comparing all pairs takes over a minute.


@pytest.fixture(scope="module")
def xquad(real_data):
    return {
        code: read_corpus(f"{code}=xquad/xquad.{code}.json", data_dir=real_data)
        for code in ("en", "de", "zh")
    }


def number_rows(corpus, examples):
    """The corpus that a file of these rows without ids gives."""
    return replace(corpus, examples=[replace(e, id=str(n)) for n, e in enumerate(examples, 1)], has_ids=False)


def shuffle_rows(rows):
    return random.Random(0).sample(rows, len(rows))


def shuffle_within_passages(rows):
    first_indices = {row.context: index for index, row in reversed(list(enumerate(rows)))}
    return sorted(shuffle_rows(rows), key=lambda row: first_indices[row.context])


def shift_rows(rows):
    """One row is missing and a later one is extra, so the row count is unchanged."""
    return rows[:100] + rows[101:112] + rows[:1] + rows[112:]


@pytest.mark.parametrize("language", ["de", "zh"])
@pytest.mark.parametrize("step", [1, 7], ids=["shared passages", "one question per passage"])
def test_files_without_ids_are_joined_only_if_aligned(xquad, language, step):
    source, rows = number_rows(xquad["en"], xquad["en"].examples[::step]), xquad[language].examples[::step]
    validate_alignment(source, number_rows(xquad[language], rows))
    with pytest.raises(UserError, match=f"row number.*{len(rows) - 1:,} and {len(rows):,} rows"):
        validate_alignment(source, number_rows(xquad[language], rows[1:]))
    changes = [shuffle_rows, shift_rows] + ([shuffle_within_passages] if step == 1 else [])
    for change in changes:
        with pytest.raises(UserError, match="row number.*(passage starts at row|differ in length)"):
            validate_alignment(source, number_rows(xquad[language], change(rows)))


def test_a_translation_that_stores_row_numbers_may_lack_rows(xquad):
    source, other = (number_rows(xquad[code], xquad[code].examples) for code in ("en", "de"))
    validate_alignment(source, replace(other, examples=other.examples[::3], has_ids=True))


def test_equal_ids_of_different_questions_are_no_join_and_no_leak(xquad):
    source, other = xquad["en"], xquad["de"]
    validate_alignment(source, replace(other, examples=shuffle_rows(other.examples)))
    unrelated = [replace(a, id=b.id) for a, b in zip(other.examples[600:], source.examples, strict=False)]
    with pytest.raises(UserError, match="cannot be joined by id"):
        validate_alignment(source, replace(other, examples=unrelated))
    assert count_leaked(unrelated, source.examples[:600]) == 0


@pytest.mark.parametrize("language", ["de", "zh"])
def test_translations_are_leaks(xquad, language):
    source, rows = xquad["en"].examples, xquad[language].examples
    assert count_leaked(shuffle_rows(rows), source) == 1190
    assert count_leaked(rows, source[:3]) == 3
    assert count_leaked(number_rows(xquad[language], rows).examples, source) == 1190


def test_a_translation_without_ids_is_a_leak_though_repeated_rows_were_merged(xquad):
    source = xquad["en"].examples[:200]
    numbered = number_rows(xquad["de"], xquad["de"].examples[:150]).examples
    del numbered[40]
    assert count_leaked(numbered, source) == count_leaked(source, numbered) == 149
    assert count_leaked(numbered, xquad["en"].examples[600:]) == 0


def test_real_corpora_pass(real_data):
    source = read_corpus("mlqa/dev-context-en-question-en.json", data_dir=real_data)
    validate_alignment(source, read_corpus("de=mlqa/dev-context-de-question-de.json", data_dir=real_data))
    for language in ("da", "nl"):
        corpus = read_corpus(f"{language}=broken_offsets/xquad.{language}.json", data_dir=real_data)
        validate_trainable(corpus)
        validate_scorable(corpus)


def test_check_lists_rows_by_reason(save, capsys):
    absent = "".join(f"Who {number}?,Ann came.,Bo\n" for number in range(5))
    path = save("a.csv", "question,context,answer\nWho?,Ann came.,ANN\n" + absent)
    main(["check", path])
    shown = capsys.readouterr().out
    assert "1 repaired: the letter case" in shown
    assert "5 left out of training: the answer is not in the passage\n    row 3, id 2" in shown
    assert "and 2 more" in shown
    main(["check", "--all", path, path])
    shown = capsys.readouterr().out
    assert "row 7, id 6" in shown
    assert f"6 of its questions are also in {path}" in shown


def test_check_goes_on_after_an_unusable_file_and_then_fails(save, capsys):
    files = [save("cut.json", "{"), save("absent.json", [ROW | {"answer": "Bo"}]), save("pairs.json", [ROW])]
    with pytest.raises(SystemExit) as stopped:
        main(["check", *files])
    shown = capsys.readouterr()
    assert stopped.value.code == 1
    assert shown.err.count("error: ") == 2
    assert "pairs.json: 1 question (en), without answers" in shown.out
