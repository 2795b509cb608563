"""Language codes, their scripts, and the detection of text that is not in its declared language."""

from collections import Counter
from collections.abc import Sequence
from functools import cache, lru_cache

import regex
from langcodes import Language, LanguageTagError
from langcodes.registry_parser import parse_registry
from py3langid.langid import MODEL_FILE, LanguageIdentifier

from tea_qa.errors import UserError

# TyDiQA spells its languages out, at the start of each id.
TYDIQA_LANGUAGES = {
    "arabic": "ar",
    "bengali": "bn",
    "english": "en",
    "finnish": "fi",
    "indonesian": "id",
    "japanese": "ja",
    "korean": "ko",
    "russian": "ru",
    "swahili": "sw",
    "telugu": "te",
    "thai": "th",
}
# The name, a signed 64-bit hash and a passage index. `korean-1950-3` is a user's own id.
TYDIQA_ID = regex.compile(r"([a-z]+)--?\d{10,19}-\d+")
UNSPACED_SCRIPTS = {"Hans", "Hant", "Hani", "Jpan", "Thai", "Laoo", "Khmr", "Mymr", "Tibt"}
# A letter with its marks, from a script that is written without spaces.
UNSPACED_CHARACTER = regex.compile(
    r"((?=\p{L})[\p{scx=Han}\p{scx=Hira}\p{scx=Kana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]\p{M}*)"
)

MIN_PROBABILITY = 0.9
MIN_LETTER_COUNT = 25
MAX_SAMPLE_SIZE = 200
MAX_TEXT_LENGTH = 500
NON_LINGUISTIC_LABEL = "zxx"
# The identifier, or a user, may take one language of a group for another.
RELATED_LANGUAGE_GROUPS = [
    set(group.split())
    for group in (
        "af fy nl, de lb, en pcm, da nb nn no sv, fo is, ga gd, an ca es ext gl oc pt, fr oc wa, gcf gcr ht, "
        "it lij vec, be ru uk, bg mk sr, bs hr sl sr, cs sk, ltg lv, el grc, hbo he, ar ary arz, fa uzs, "
        "ku sdh, az crh tk tr, ba crh kk ky tt, as bn, gom hi kok mr ne sa, ace id jv ms, bik fil, "
        "wuu yue zh zh-Hant, nso st, xh zu"
    ).split(",")
]
_CAPITALIZED_WORD_OR_URL = regex.compile(r"\p{Lu}[\p{Lu}\p{Ll}\p{M}]*|(?:https?://|www\.)[!-~]+")


@lru_cache(maxsize=1024)
def normalize_language_code(text: str) -> str:
    """`DE`, `deu`, `de-AT` and `German` give `de`. An unusual script is kept: `zh-TW` gives `zh-Hant`."""
    spelling = text.strip().lower()
    language = _parse_tag(spelling) or _parse_tag(_load_codes_by_name().get(spelling, ""))
    if language is None or language.language is None:
        raise UserError(f"{text!r} is not a language code. Use an ISO 639 code such as de, sw or zh-Hant.")
    # A region implies a script for Chinese only; elsewhere it would split one language in two.
    script = get_default_script(str(language)) if language.language == "zh" else language.script
    is_usual = script in (None, get_default_script(language.language))
    return language.language if is_usual else f"{language.language}-{script}"


def _parse_tag(tag: str) -> Language | None:
    try:
        language = Language.get(tag).prefer_macrolanguage()
    except LanguageTagError:
        return None
    return language if (language.language or "").isalpha() and language.is_valid() else None


@cache
def _load_codes_by_name() -> dict[str, str]:
    """The English names in IANA's registry. It is reversed so that two-letter codes take precedence."""
    return {
        regex.sub(r"^modern | \(.*", "", name.lower()): entry["Subtag"]
        for entry in reversed(list(parse_registry()))
        if entry.get("Type") == "language"
        for name in entry["Description"]
    }


def get_default_script(language: str) -> str | None:
    """The ISO 15924 script that a language is most likely written in."""
    return Language.get(language).maximize().script


def get_default_pivot(source_language: str) -> str:
    """The paper back-translates through German."""
    return "en" if source_language == "de" else "de"


def is_unspaced(language: str) -> bool:
    return get_default_script(language) in UNSPACED_SCRIPTS


def parse_tydiqa_language(example_id: str) -> str | None:
    """The language that an id such as `korean-3543942044825767374-0` names."""
    match = TYDIQA_ID.fullmatch(example_id)
    return TYDIQA_LANGUAGES.get(match[1]) if match else None


def detect_other_language(texts: Sequence[str], expected: str) -> str | None:
    """The language of most of the text in `texts`, if that is surely not `expected` or a close relative.

    Names and short texts are no evidence, and a language that the identifier lacks is never contradicted.
    """
    candidates = [text for text in dict.fromkeys(texts) if len(text) >= MIN_LETTER_COUNT]
    sample = [text[:MAX_TEXT_LENGTH] for text in candidates[:: len(candidates) // MAX_SAMPLE_SIZE + 1]]
    weights = {text: count for text in sample if (count := _count_prose_letters(text)) >= MIN_LETTER_COUNT}
    related = get_related_languages(normalize_language_code(expected))
    if not weights or related.isdisjoint(_load_language_codes().values()):
        return None
    votes: Counter[str] = Counter()
    for text, weight in weights.items():
        language = _identify_language(text)
        if language and language not in related:
            votes[language] += weight
    return max(votes, key=votes.__getitem__) if votes.total() > sum(weights.values()) / 2 else None


def _count_prose_letters(text: str) -> int:
    """The number of letters outside names, titles and URLs, which look the same in many languages."""
    return sum(map(str.isalpha, _CAPITALIZED_WORD_OR_URL.sub("", text)))


def _identify_language(text: str) -> str | None:
    """The most likely language, if it and its close relatives together reach MIN_PROBABILITY."""
    codes = _load_language_codes()
    ranking = [(codes[label], probability) for label, probability in _load_identifier().rank(text)]
    best = ranking[0][0]
    related = get_related_languages(best)
    total = sum(probability for language, probability in ranking if language in related)
    return best if total >= MIN_PROBABILITY and best != NON_LINGUISTIC_LABEL else None


def get_related_languages(language: str) -> set[str]:
    return {language}.union(*(group for group in RELATED_LANGUAGE_GROUPS if language in group))


@cache
def _load_identifier() -> LanguageIdentifier:
    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


@cache
def _load_language_codes() -> dict[str, str]:
    """Maps the identifier's labels (`tl`, `kik`) to the project's codes (`fil`, `ki`)."""
    return {label: normalize_language_code(label) for label in _load_identifier().labels}
