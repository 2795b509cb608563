"""The metrics, which differ only in how they normalise an answer and split it into tokens."""

import re
import string
import unicodedata
from collections.abc import Callable

from tea_qa.corpus.languages import UNSPACED_CHARACTER, is_unspaced

# The languages with spaces in TyDiQA-GoldP, XQuAD and MLQA.
BENCHMARK_LANGUAGES = set("ar bn de el en es fi hi id ko ro ru sw te tr vi".split())
ASCII_PUNCTUATION = str.maketrans("", "", string.punctuation)
ARTICLES = {
    "en": re.compile(r"\b(?:a|an|the)\b"),
    "de": re.compile(r"\b(?:ein|eine|einem|einen|einer|eines|das|dem|den|der|des|die)\b"),
    "es": re.compile(r"\b(?:el|la|las|los|un|una|unas|unos)\b"),
    "vi": re.compile(r"\b(?:cái|chiếc|của|là|những)\b"),
    # Also in the middle of a word, as the official scorer has it.
    "ar": re.compile("ال"),
}
MLQA_CHINESE_CHARACTER = re.compile("([\u4e00-\u9fa5])")


def _tokenize_squad(answer: str, language: str) -> list[str]:
    """SQuAD 1.1 drops the English articles in every language, and TyDiQA-GoldP follows it."""
    return ARTICLES["en"].sub(" ", answer.translate(ASCII_PUNCTUATION)).split()


def _tokenize_mlqa(answer: str, language: str) -> list[str]:
    text = _remove_punctuation(answer)
    if language in ARTICLES:
        text = ARTICLES[language].sub(" ", text)
    if language == "zh":
        text = MLQA_CHINESE_CHARACTER.sub(r" \1 ", text)
    return text.split()


def _tokenize_words(answer: str, language: str) -> list[str]:
    """Unicode classes the Ethiopic word separator as punctuation, but removing it would join two words."""
    return _remove_punctuation(answer.replace("\N{ETHIOPIC WORDSPACE}", " ")).split()


def _tokenize_characters(answer: str, language: str) -> list[str]:
    """MLQA's treatment of Chinese, for every script without spaces: numbers and Latin words stay whole.

    In Korean every character is a token, digits included, as in KorQuAD's F1.
    """
    text = _remove_punctuation(answer)
    return (" ".join(text) if language == "ko" else UNSPACED_CHARACTER.sub(r" \1 ", text)).split()


METRICS: dict[str, Callable[[str, str], list[str]]] = {
    "squad": _tokenize_squad,
    "mlqa": _tokenize_mlqa,
    "words": _tokenize_words,
    "characters": _tokenize_characters,
}


def tokenize_answer(answer: str, language: str, metric: str) -> list[str]:
    """Canonically equivalent text gives equal words. NFC leaves most text as the official scorers see it."""
    return METRICS[metric](unicodedata.normalize("NFC", answer).lower(), language.partition("-")[0])


def get_default_metric(language: str) -> str:
    if language.partition("-")[0] == "zh":
        return "mlqa"
    if is_unspaced(language):
        return "characters"
    return "squad" if language in BENCHMARK_LANGUAGES else "words"


def _remove_punctuation(text: str) -> str:
    kept = (character for character in text if not unicodedata.category(character).startswith("P"))
    return "".join(kept).translate(ASCII_PUNCTUATION)
