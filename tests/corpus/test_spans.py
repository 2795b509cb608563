import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tea_qa.corpus.example import Span
from tea_qa.corpus.offsets import OFFSET_UNITS, count_units_before
from tea_qa.corpus.spans import locate_answer

# The answer is the second of three Annas, so only the offset can tell which.
BEFORE = "Anna 😀😀😀😀😀 café crème brûlée déjà\n\n\n\n\n\n and then came "
AFTER = "Anna, who was followed much later in the day by Anna."


def nfd(text):
    return unicodedata.normalize("NFD", text)


@pytest.mark.parametrize(
    ("before", "offset", "cause"),
    [
        (BEFORE, len(BEFORE.encode()), "UTF-8 bytes"),
        (BEFORE, len(BEFORE) + 5, "UTF-16"),
        (BEFORE.replace("\n", "\r\n"), len(BEFORE), "CRLF as one"),
        (BEFORE, len(BEFORE) + 6, "as CRLF"),
        (" " * 9 + BEFORE, len(BEFORE), "leading white space"),
        (nfd(BEFORE), len(BEFORE), "composed"),
        (BEFORE + "é é ", len(nfd(BEFORE + "é é ")), "decomposed"),
        (BEFORE, len(BEFORE) + 1, "a few characters"),
    ],
)
def test_an_offset_counted_another_way_picks_the_right_occurrence(before, offset, cause):
    span, reason = locate_answer(Span("Anna", offset), before + AFTER)
    assert span == Span("Anna", len(before))
    assert cause in reason


@pytest.mark.parametrize(
    ("answer", "offset", "context", "found"),
    [
        ("Oslo", 40, "It is in Oslo.", "Oslo"),
        (" Oslo ", 9, "It is in Oslo.", "Oslo"),
        ("OSLO", 9, "It is in Oslo.", "Oslo"),
        ("STRASSE", None, "Die große Straße dort", "Straße"),
        ("Zürich", 3, nfd("In Zürich."), nfd("Zürich")),
        (nfd("서울"), None, "수도는 서울이다", "서울"),
        ("Ann's 5 km", None, "It was Ann’s 5\u00a0km run.", "Ann’s 5\u00a0km"),
        ("a\nb", 0, "x a\r\nb", "a\r\nb"),
        ("red stone", 2, "A red  stone.", "red  stone"),
        ("red  stone", None, "A  big red\n\tstone.", "red\n\tstone"),
        ("Fahrplan", None, "Der Fahr\xadplan", "Fahr\xadplan"),
        ("\u200fمصر\u200f", None, "هي في مصر.", "مصر"),
        ("ا\u064aران", None, "در ا\u06ccران است", "ا\u06ccران"),
        ("art", None, "A party for the art of it", "art"),
        ("Helsinki", None, "Hän muutti Helsinkiin.", "Helsinki"),
        ("北京", None, "首都是北京市", "北京"),
    ],
)
def test_a_single_occurrence_is_found_as_the_passage_spells_it(answer, offset, context, found):
    assert locate_answer(Span(answer, offset), context)[0] == Span(found, context.rindex(found))


@pytest.mark.parametrize(
    ("answer", "offset", "context", "cause"),
    [
        ("x", None, "x " * 1001, "several times"),
        ("Anna", 20, BEFORE + AFTER, "several times"),
        # Counted in bytes the offset means the first, and counted with CRLF the second.
        ("x", 19, "中中中中中中 x\n\n\n\n\n x", "several times"),
        ("Bergen", 9, "It is in Oslo.", "not in the passage"),
        ("no", None, "It lies in the north.", "inside another word"),
        ("7", None, "It was 1970.", "inside another word or number"),
        ("1.5", None, "It costs 1.55 now.", "inside another word or number"),
        ("5", None, "It costs 1.5 now.", "inside another word or number"),
        ("cafe", None, nfd("A café."), "inside another word"),
        ("하", None, "한국", "not in the passage"),
        ("\u200b", None, "It is", "not in the passage"),
        (" ", 2, "It is", "blank"),
    ],
)
def test_without_clear_evidence_there_is_no_label(answer, offset, context, cause):
    span, reason = locate_answer(Span(answer, offset), context)
    assert span == Span(answer, None)
    assert cause in reason


@given(
    st.text(),
    st.text(min_size=1),
    st.text(),
    st.none() | st.integers(0, 60),
    st.sampled_from([str, str.upper, nfd]),
)
def test_a_located_span_always_points_at_its_text(before, answer, after, offset, respell):
    context = before + answer + after
    span, reason = locate_answer(Span(respell(answer), offset), context)
    if span.start is None:
        assert reason
    else:
        assert span.text.strip() and context[span.start : span.start + len(span.text)] == span.text


@given(st.text(), st.text().filter(str.strip), st.text())
def test_a_right_offset_is_left_alone(before, answer, after):
    span = Span(answer, len(before))
    assert locate_answer(span, before + answer + after) == (span, None)


@pytest.mark.parametrize(
    ("question", "before", "answer", "after"),
    [
        ("Where does the ferry stop?", "Oslo is large. The ferry stops in ", "Oslo", ". Oslo is cold."),
        ("Which city is large?", "", "Oslo", " is large. The ferry stops in Oslo."),
        ("Why?", "", "Oslo", " is large. The ferry stops in Oslo."),
        ("Куда переехала семья?", "Омск велик. Семья переехала в ", "Омск", "."),
        ("渡轮停在哪里？", "厦门很大。每天的渡轮停在", "厦门", "。厦门很热。"),
        ("เรือจอดที่ไหน", "ภูเก็ตเป็นเกาะขนาดใหญ่ทางภาคใต้ของประเทศ ทุกวันเรือจอดที่", "ภูเก็ต", ""),
        ("नाम?", "रामपुर में ", "राम", " नदी बहती है।"),
        ("여객선은 어디에 서나요?", "부산은 크다. 여객선은 ", "부산", "에 선다."),
    ],
)
def test_without_an_offset_the_occurrence_nearest_the_question_is_chosen(question, before, answer, after):
    span, reason = locate_answer(Span(answer, None), before + answer + after, question)
    assert span == Span(answer, len(before))
    assert "nearest" in reason


@given(st.text(" \r\nae\u0301\u0323😀\u1100\u1161한", min_size=1), st.integers(0, 1500))
def test_units_are_counted_in_blocks_as_in_the_whole_text(part, index):
    context = (part * 1500)[:1500]
    for count_units in OFFSET_UNITS.values():
        assert count_units_before(context, count_units, index) == count_units(context[:index])
