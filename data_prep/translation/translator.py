"""The interface to a translation system, and the checks and the cache around it."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict

import langcodes
from langcodes.data_dicts import MACROLANGUAGES

from data_prep.cache import ResultCache
from data_prep.translation.glossary import Glossary
from data_prep.translation.sentences import count_prose_words, detect_fault
from tea_qa.corpus.languages import normalize_language_code
from tea_qa.errors import UserError

# On CLDR's scale this admits other names of a language (no, nb) but not its neighbours (de, gsw).
MAX_LANGUAGE_DISTANCE = 3


class Passage(NamedTuple):
    """The sentences of a context, in order, and those of all its questions."""

    context: list[str]
    questions: list[str]


class Translation(TypedDict, total=False):
    """A cached result: `text` or `fault`. A `text` that lacks `checked` is checked when it is read."""

    text: str
    fault: str
    checked: bool


class Translator(ABC):
    """Translates in one direction. A subclass implements `translate`.

    The constructor raises UserError for an unsupported language pair. It should be fast, since it
    also runs when everything is cached.
    """

    #: Sentences per call of `translate`. Each call's result is saved before the next.
    batch_size = 64
    #: Who receives the text, if it leaves the machine.
    online_service: str | None = None
    #: Whether a sentence that failed would fail again, which is untrue of a system that can have an outage.
    is_deterministic = False
    #: The user's terms, for a system that takes them as hints. They are enforced afterwards for any system.
    glossary = Glossary({})

    def __init__(self, source: str, target: str) -> None:
        self.source = source
        self.target = target

    @property
    def name(self) -> str:
        """Names the cache, so it must change whenever the translations would."""
        return f"{type(self).__module__}.{type(self).__qualname__}"

    @abstractmethod
    def translate(self, sentences: Sequence[str]) -> Sequence[str | None]:
        """One translation per sentence, in order; None for one that could not be finished."""

    def retry(self, sentences: Sequence[str]) -> Sequence[str | None]:
        """The second and last attempt, for sentences whose first translation failed the checks."""
        return self.translate(sentences)

    def release(self) -> None:  # noqa: B027
        """Free the memory that translating took, before the next model loads."""

    def translate_passages(self, passages: Sequence[Passage]) -> Sequence[Mapping[str, Translation]]:
        """For each passage, the translation of each of its sentences.

        By default each distinct sentence is translated once, without context. A translator that needs
        the whole passage overrides this, and can build on `check_translations` and `open_cache`.
        """
        sentences = (sentence for passage in passages for sentence in passage.context + passage.questions)
        translations = self.open_cache().get_or_compute(
            filter(needs_translation, sentences),
            self._translate_with_retry,
            batch_size=self.batch_size,
            description=f"Translating sentences {self.source} → {self.target}",
            notice=f", which will be sent to {self.online_service}" if self.online_service else "",
            is_reusable=self._is_reusable,
        )
        return [translations] * len(passages)

    def open_cache(self) -> ResultCache:
        return ResultCache("translations", f"{self.source} {self.target} {self.name}")

    def check_translations(
        self, sentences: Sequence[str], outputs: Sequence[str | None]
    ) -> dict[str, Translation]:
        if len(outputs) != len(sentences):
            raise UserError(
                f"{self.name} returned {len(outputs)} translations of {len(sentences)} sentences."
            )
        counts = Counter(outputs)
        translations: dict[str, Translation] = {}
        for sentence, output in zip(sentences, outputs, strict=True):
            fault = detect_fault(sentence, output, self.source, self.target)
            # One response to most of a batch is an error message, whatever its wording.
            if counts[output] > max(3, len(outputs) / 2):
                fault = fault or "replaced by an error page"
            translations[sentence] = (
                {"fault": fault} if fault else {"text": str(output).strip(), "checked": True}
            )
        return translations

    def _translate_with_retry(self, sentences: Sequence[str]) -> list[Translation]:
        translations = self.check_translations(sentences, self.translate(sentences))
        if failed := [sentence for sentence in sentences if "fault" in translations[sentence]]:
            translations |= self.check_translations(failed, self.retry(failed))
        return list(translations.values())

    def _is_reusable(self, sentence: str, cached: Translation) -> bool:
        """An outage can look like any fault but looping, or like a short sentence that stays the same."""
        if "fault" in cached:
            return self.is_deterministic or cached["fault"] == "looping"
        if not self.is_deterministic and cached["text"] == sentence and count_prose_words(sentence):
            return False
        return "checked" in cached or not detect_fault(sentence, cached["text"], self.source, self.target)


def needs_translation(sentence: str) -> bool:
    """Bare numbers and punctuation need no translation, and make models invent one."""
    return any(map(str.isalpha, sentence))


def find_model_choice(choices: Sequence[str], source: str, target: str) -> str | None:
    """Each choice is `en-de=NAME` for one direction, or NAME for all that have no choice of their own."""
    models: dict[tuple[str, ...], str] = {}
    pair: tuple[str, ...]
    for choice in choices:
        direction, has_direction, name = choice.partition("=")
        if not has_direction or Path(choice).is_dir():
            pair, name = (), choice
        elif direction.count("-") == 1 and name:
            pair = tuple(map(normalize_language_code, direction.split("-")))
        else:
            raise UserError(f"--translation_model takes NAME or en-de=NAME, not '{choice}'.")
        if models.setdefault(pair, name) != name:
            raise UserError(
                f"--translation_model names two models for one direction: {models[pair]}, {name}."
            )
    return models.get((source, target)) or models.get(())


def match_language_code(language: str, codes: Iterable[str]) -> str | None:
    """The one among a system's own `codes` (`iw`, `zh-CN`, `swh_Latn`) that means `language`."""
    valid_codes = sorted(filter(langcodes.tag_is_valid, codes), key=lambda code: (len(code), code))
    return langcodes.closest_supported_match(language, valid_codes, MAX_LANGUAGE_DISTANCE)


def require_language_code(language: str, codes: Iterable[str], system: str) -> str:
    """Also accepts the system's only script (`kor_Hang` for ko) or variety (`pbt_Arab` for ps) of it."""
    codes = list(filter(langcodes.tag_is_valid, codes))
    if code := match_language_code(language, codes):
        return code
    subtags = {code: str(langcodes.get(code).language) for code in codes}
    # A variety with a two-letter code of its own is another language: `id` does not stand for `ms`.
    variants = [
        code
        for code, subtag in subtags.items()
        if subtag == language or (len(subtag) == 3 and MACROLANGUAGES.get(subtag) == language)
    ]
    if len(variants) != 1:
        advice = (
            f"Name one of {', '.join(variants)}"
            if variants
            else "Choose another --translator or --translation_model"
        )
        raise UserError(f"{system} does not translate the language '{language}'. {advice}.")
    return variants[0]
