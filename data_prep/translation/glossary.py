"""Terms that a translation must keep, or render in a fixed way."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

import regex

from data_prep.tables import Table, normalize_column_name, read_table
from data_prep.translation.sentences import collapse_white_space
from tea_qa.corpus.languages import UNSPACED_CHARACTER, normalize_language_code
from tea_qa.errors import UserError

TERM, TRANSLATION, NOTE = "term", "translation", "note"
COLUMN_ALIASES = {
    TERM: ("term", "terms", "source", "source_term"),
    TRANSLATION: ("translation", "translations", "target", "target_term"),
    NOTE: ("note", "notes", "comment", "comments", "description", "definition"),
}
# Translators copy what looks like a product code.
PLACEHOLDER = "ZQX{}"
_PLACEHOLDER = regex.compile(PLACEHOLDER.format(r"(\d+)"), regex.IGNORECASE)
# A change between a script with case and one without also ends a word, as before a Korean particle.
_TOKEN = regex.compile(rf"[\p{{LC}}\p{{N}}\p{{M}}]+|{UNSPACED_CHARACTER.pattern}|[\p{{Lo}}\p{{M}}]+|\S")

# A row of the file: its non-blank cells, by language code, TERM or TRANSLATION.
Entry = dict[str, str]


class TermMatch(NamedTuple):
    start: int
    end: int
    term: str
    translation: str


class Glossary:
    """The terms of one direction. A term in lower case matches any case; any other only its own."""

    def __init__(self, translations: Mapping[str, str]) -> None:
        self.translations = translations
        self._terms_by_first_token = defaultdict(list)
        for term in sorted(translations, key=len, reverse=True):
            tokens = [_normalize_text(token[0]) for token in _TOKEN.finditer(term)]
            self._terms_by_first_token[tokens[0].lower()].append((term, tokens))

    def find(self, text: str) -> Iterator[TermMatch]:
        """The longest terms that occur as whole words, in order and without overlap."""
        tokens = list(_TOKEN.finditer(text)) if self.translations else []
        words, end = [_normalize_text(token[0]) for token in tokens], 0
        for index, token in enumerate(tokens):
            for term, term_words in self._terms_by_first_token.get(words[index].lower(), ()):
                candidate = words[index : index + len(term_words)]
                if token.start() >= end and term_words in (candidate, [word.lower() for word in candidate]):
                    end = tokens[index + len(term_words) - 1].end()
                    yield TermMatch(token.start(), end, term, self.translations[term])

    def find_missing(self, text: str, translation: str) -> list[str]:
        """Each occurrence of a term in `text` that `translation` lacks. It may add an inflection's suffix."""
        missing, remainder = [], _normalize_text(translation)
        for match in sorted(self.find(text), key=lambda match: -len(match.translation)):
            expected = regex.escape(_normalize_text(match.translation))
            flags = regex.IGNORECASE if match.translation.islower() else 0
            remainder, count = regex.subn(rf"(?<!\p{{LC}}){expected}", " ", remainder, count=1, flags=flags)
            if not count:
                missing.append(match.term)
        return missing

    def mask_terms(self, sentence: str) -> str:
        for number, match in reversed(list(enumerate(self.find(sentence), 1))):
            sentence = sentence[: match.start] + PLACEHOLDER.format(number) + sentence[match.end :]
        return sentence

    def unmask_terms(self, sentence: str, masked_translation: str) -> str | None:
        """The translation of `mask_terms(sentence)` with its terms, or None if a placeholder was lost."""
        replacements = {}
        for number, match in enumerate(self.find(sentence), 1):
            starts_sentence = masked_translation.upper().startswith(PLACEHOLDER.format(number))
            is_capitalized = starts_sentence and match.translation.islower() and sentence[0].isupper()
            replacements[number] = match.translation.capitalize() if is_capitalized else match.translation
        if sorted(map(int, _PLACEHOLDER.findall(masked_translation))) != list(replacements):
            return None
        return _PLACEHOLDER.sub(lambda placeholder: replacements[int(placeholder[1])], masked_translation)


def _normalize_text(text: str) -> str:
    """Spreadsheets replace a typed apostrophe with a typographic one."""
    return " ".join(normalize("NFC", text).replace("’", "'").split())


def is_kept(entry: Entry) -> bool:
    """Whether the term stays the same in every language."""
    return len(set(entry.values())) == 1


def select_glossary(
    entries: Sequence[Entry], source: str, target: str, columns: Mapping[str, str]
) -> Glossary:
    """The terms from `source` to `target`. `columns` gives the languages of TERM and TRANSLATION."""
    translations: dict[str, str] = {}
    for entry in entries:
        by_language = {columns.get(column, column): text for column, text in entry.items()}
        if is_kept(entry):
            by_language = dict.fromkeys((source, target), next(iter(entry.values())))
        if source in by_language and target in by_language:
            translations.setdefault(by_language[source], by_language[target])
    return Glossary(translations)


def read_glossary(path: Path) -> list[Entry]:
    table = read_table(path, _is_header, default_header=(TERM, TRANSLATION))
    columns = _parse_columns(table, path)
    entries: dict[str, Entry] = {}
    for number, cells in table.rows:
        entry = {
            column: text
            for column, cell in zip(columns, cells, strict=True)
            if column and column != NOTE and (text := collapse_white_space(cell))
        }
        if list(entry) == [TRANSLATION]:
            raise UserError(f"{path}, row {number}: the term is blank, but it has a translation.")
        term = entry.get(TERM) or next(iter(entry.values()), None)
        if term and entries.setdefault(term, entry) != entry:
            raise UserError(
                f"{path}, row {number}: an earlier row translates {term!r} differently. Keep one."
            )
    if not entries:
        raise UserError(f"{path} contains no terms.")
    return list(entries.values())


def _parse_columns(table: Table, path: Path) -> list[str | None]:
    """For each column its language, TERM, TRANSLATION or NOTE, or None where it is ignored."""
    columns = list(map(_parse_column_name, table.header))
    for index, column in enumerate(columns):
        # `id` and `pos` are also language codes.
        is_numbering = not any(regex.search(r"\p{L}", cells[index]) for _, cells in table.rows)
        if column not in COLUMN_ALIASES and (is_numbering or {TERM, TRANSLATION} <= set(columns)):
            columns[index] = NOTE
    text_columns = [column for column in columns if column not in (None, NOTE)]
    if repeated := [column for column in text_columns if text_columns.count(column) > 1]:
        raise UserError(f"{path}: the header has more than one column for {repeated[0]!r}. Keep one.")
    unknown = [name for name, column in zip(table.header, columns, strict=True) if name and column is None]
    if unknown and len(text_columns) < 2:
        raise UserError(
            f"{path}: the column {unknown[0]!r} may hold translations or notes. In the header, name it "
            f"{TRANSLATION}, {NOTE} or a language's code."
        )
    return columns


def _is_header(cells: Sequence[str]) -> bool:
    """Strict, because the header is optional, and many words are also a language's name or code."""
    names = [name for name in map(normalize_column_name, cells) if name]
    columns = list(map(_parse_column_name, names))
    if len(names) < 2:
        return names in (["term"], ["terms"])
    starts_with_language = len(columns[0] or "") == 2 and len(names[0]) != 3
    return columns[0] == TERM or ((columns[0] in COLUMN_ALIASES or starts_with_language) and any(columns[1:]))


def _parse_column_name(cell: str) -> str | None:
    name = normalize_column_name(cell)
    with suppress(UserError):
        aliased = (column for column, aliases in COLUMN_ALIASES.items() if name in aliases)
        return next(aliased, None) or normalize_language_code(name)
    return None
