from unittest.mock import Mock

import pytest
import sentencex
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.nllb.tokenization_nllb import FAIRSEQ_LANGUAGE_CODES as NLLB_CODES

from data_prep.translation.sentences import BLOCK_LENGTH, MAX_SENTENCE_LENGTH, detect_fault, split_sentences
from data_prep.translation.translator import match_language_code, require_language_code
from tea_qa.corpus.languages import normalize_language_code
from tea_qa.corpus.reading import read_corpus
from tea_qa.errors import UserError


@pytest.mark.parametrize(
    ("language", "sentences", "gap"),
    [
        ("en", ["See Vol. 2 of Dr. Lee's book.[8]", "It sold 😀 well.[9][10]", "Then it ended."], " "),
        ("en", ["Early life", "She was born in a\nsmall town."], "\r\n"),
        ("zh", ["他来了。", "她走了！"], ""),
        ("hi", ["वह आया।", "वह गई।"], " "),
    ],
)
def test_sentences(language, sentences, gap):
    text = f" {gap.join(sentences)}\n"
    assert [text[start:end] for start, end in split_sentences(text, language)] == sentences


@pytest.mark.parametrize(
    ("language", "sentence", "gap"),
    [("en", "See Vol. 2 of the book.", " "), ("zh", "他在那年去了北京。", "")],
)
def test_long_line_is_split_in_bounded_blocks(monkeypatch, language, sentence, gap):
    get_boundaries = Mock(wraps=sentencex.get_sentence_boundaries)
    monkeypatch.setattr(sentencex, "get_sentence_boundaries", get_boundaries)
    text = gap.join([sentence] * 3000)
    assert [text[start:end] for start, end in split_sentences(text, language)] == [sentence] * 3000
    lengths = [len(call.args[1]) for call in get_boundaries.call_args_list]
    assert max(lengths) <= BLOCK_LENGTH < len(text) <= sum(lengths) < 1.1 * len(text)


@given(st.text() | st.text("aB1 .,\n\r。😀\u0301"), st.integers(1, 120), st.sampled_from(["en", "th", "sw"]))
def test_splitting_loses_only_white_space(segment, repeat_count, language):
    text = segment * repeat_count
    sentences = [text[start:end] for start, end in split_sentences(text, language)]
    assert "".join("".join(sentences).split()) == "".join(text.split())
    assert all(0 < len(sentence) <= MAX_SENTENCE_LENGTH for sentence in sentences)


ERROR_PAGE = "replaced by an error page"
THAI_NAME = "สะพานข้ามแม่น้ำแห่งแรกของประเทศไทยในกรุงเทพมหานคร"
BRIDGE = "The bridge was built in 1890 at a cost of a billion dollars."


@pytest.mark.parametrize(
    ("translation", "fault"),
    [
        (None, "cut off"),
        ("Die", "cut off"),
        (" . . . . . ", "empty"),
        ("Die Brücke wurde und wurde und wurde und wurde und gebaut", "looping"),
        (" ".join(map(str, range(120))), "overlong"),
        (f"{BRIDGE} ", "identical to its input"),
        ("Le pont a été construit en 1890 pour un milliard de dollars.", "in the wrong language"),
        ("Too Many Requests", ERROR_PAGE),
        ("<html><body>Wartungsarbeiten</body></html>", ERROR_PAGE),
        ('{"error": "kein Zugriff erlaubt"}', ERROR_PAGE),
        ("Die Brücke wurde 1890 für eine Milliarde Dollar gebaut.", None),
    ],
)
def test_faults_are_detected(translation, fault):
    assert detect_fault(BRIDGE, translation, "en", "de") == fault


def test_unchanged_question_and_unknown_target_language():
    assert detect_fault("When did it open?", "When did it open?", "en", "de") == "identical to its input"
    assert detect_fault(BRIDGE, BRIDGE, "en", "wo") == "identical to its input"


@pytest.mark.parametrize(
    ("sentence", "translation", "fault"),
    [
        ("Die Brücke ist sehr alt.", "Error 500 (Server Error).", ERROR_PAGE),
        ("Die Brücke ist sehr alt.", "503 Service Unavailable", ERROR_PAGE),
        ("Fehler 500 ist ein Serverfehler.", "Error 500 is a server error.", None),
        ("Bitte versuchen Sie es später erneut.", "Please try again later.", None),
        (f"Sie heißt {THAI_NAME}.", f"It is called {THAI_NAME}.", None),
        ("Er sang la la la la la la la.", "He sang la la la la la la la.", None),
    ],
)
def test_only_what_the_source_lacks_is_a_fault(sentence, translation, fault):
    assert detect_fault(sentence, translation, "de", "en") == fault


@pytest.mark.parametrize(
    ("sentence", "source", "target"),
    [
        ("The Lord of the Rings: The Return of the King", "en", "de"),
        ("Royal Society for the Prevention of Cruelty to Animals", "en", "ru"),
        ("Homo sapiens neanderthalensis", "en", "de"),
        ("Smith et al., 1999, pp. 10-12.", "en", "de"),
        ("Hotel California?", "en", "de"),
        ("Le pont a été construit en 1890 pour un milliard de dollars.", "en", "de"),
        ("Jembatan itu dibuka pada tahun 1931.", "id", "ms"),
        ("他在一九三一年去了北京。", "zh", "zh-Hant"),
    ],
)
def test_names_quotations_and_related_languages_may_stay_the_same(sentence, source, target):
    assert detect_fault(sentence, sentence, source, target) is None


@pytest.mark.parametrize("language", ["zh", "ar", "hi", "de"])
def test_professional_translations_pass(real_data, language):
    english, other = (read_corpus(f"{code}={real_data}/xquad/xquad.{code}.json") for code in ("en", language))
    pairs = [(a.question, b.question) for a, b in zip(english.examples, other.examples, strict=True)]
    faults = [detect_fault(a, b, "en", language) or detect_fault(b, a, language, "en") for a, b in pairs]
    assert sum(map(bool, faults)) <= 2


@pytest.mark.parametrize(
    ("language", "code"),
    [("zh", "zh-CN"), ("zh-Hant", "zh-TW"), ("he", "iw"), ("sw", "swh_Latn"), ("gsw", None), ("te", None)],
)
def test_language_matches_a_systems_code(language, code):
    assert (
        match_language_code(language, ["de", "en", "zh-TW", "zh-CN", "iw", "swh_Latn", "translate"]) == code
    )


@pytest.mark.parametrize(
    ("language", "code"),
    [("ko", "kor_Hang"), ("ps", "pbt_Arab"), ("qu", "quy_Latn"), ("ff", "fuv_Latn"), ("ar", "arb_Arab")],
)
def test_nllb_code_is_found(language, code):
    assert require_language_code(language, NLLB_CODES, "NLLB") == code


def test_every_nllb_language_is_found_without_its_script():
    for code in NLLB_CODES:
        language = normalize_language_code(code[:3])
        assert normalize_language_code(require_language_code(language, NLLB_CODES, "NLLB")[:3]) == language


@pytest.mark.parametrize(
    ("language", "message"),
    [("ms", "Choose another"), ("zh-Hant", "Choose another"), ("tmh", "taq_Latn, taq_Tfng")],
)
def test_other_language_script_or_ambiguous_variant_is_rejected(language, message):
    with pytest.raises(UserError, match=message):
        require_language_code(language, ["id", "zh", "taq_Latn", "taq_Tfng"], "a model")
