"""The sentences here are model-written."""

import pytest
import tiny

from tea_qa.corpus.languages import detect_other_language
from tea_qa.corpus.reading import read_corpus

ENGLISH = "The bridge was opened after four years of work, and it is still used every day."
GERMAN = "Die Brücke wurde nach vier Jahren eröffnet und wird noch immer jeden Tag benutzt."
INDONESIAN = "Jembatan itu dibuka setelah empat tahun pembangunan dan masih digunakan setiap hari."
DANISH = "Broen blev åbnet efter fire års arbejde, og den bliver stadig brugt hver dag."
CHINESE = "這座橋經過四年的施工之後終於開通，直到今天每天仍然有很多人使用它。"


@pytest.mark.parametrize(
    ("texts", "expected", "detected"),
    [
        ([ENGLISH], "de", "en"),
        ([ENGLISH], "nb", "en"),
        ([ENGLISH], "zh-Hant", "en"),
        ([GERMAN, "Why?", "1931"], "en", "de"),
        ([GERMAN], "de", None),
        ([CHINESE], "zh-Hant", None),
        pytest.param([INDONESIAN], "ms", None, id="related"),
        pytest.param([DANISH], "nb", None, id="related"),
        pytest.param([GERMAN], "gsw", None, id="unknown"),
        pytest.param([ENGLISH], "hi-Latn", None, id="unknown-script"),
        pytest.param(["Royal Society for the Prevention of Cruelty to Animals"], "de", None, id="name"),
        pytest.param(["https://example.org/the-bridge-was-opened-after-four-years"], "de", None, id="url"),
        pytest.param(["it is old", "who was there?"] * 50, "de", None, id="short"),
        pytest.param([GERMAN, GERMAN + " Sie ist alt.", ENGLISH], "de", None, id="minority"),
        ([], "de", None),
    ],
)
def test_detect_other_language(texts, expected, detected):
    assert detect_other_language(texts, expected) == detected


@pytest.mark.parametrize("language", ["en", "ru"])
def test_templated_text_passes(language):
    contexts = [example.context for example in tiny.create_examples(language, 14)]
    assert detect_other_language(contexts, language) is None


@pytest.mark.parametrize("language", ["bn", "id", "ko", "sw"])
def test_real_corpus_is_detected_only_under_a_wrong_language(real_data, language):
    examples = read_corpus(f"{real_data}/tydiqa/dev/tydiqa.goldp.{language}.dev.json").examples
    texts = [text for example in examples for text in (example.question, example.context)]
    assert detect_other_language(texts, language) is None
    assert detect_other_language(texts, "en") == language
