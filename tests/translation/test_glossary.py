from pathlib import Path

import openpyxl
import pytest
from translation.custom_translators import PhraseBook, select_translator, translate_contexts

from data_prep.translation.corpora import TranslatorArguments, translate_to_pairs, validate_language_pairs
from data_prep.translation.glossary import Glossary
from tea_qa.corpus.example import Example
from tea_qa.errors import UserError

EXPECTED_TERMS = {"Bright Fox, Ltd.": "Bright Fox, Ltd.", "drive": "unidad de música"}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_arguments(content, name="terms.csv", translator="apertium"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return TranslatorArguments(translator=translator, glossary_file=name)


def test_terms_survive_apertium(capsys):
    contexts = ["Bright Fox sells a drive. The fox is red.", "Drive prices fell at Go! Mobile."]
    assert (
        "Bright Fox" not in translate_contexts(contexts, TranslatorArguments(translator="apertium"), "es")[0]
    )
    arguments = create_arguments("Bright Fox\nGo! Mobile\ndrive,unidad\nunused\n")
    first, second = translate_contexts(contexts, arguments, "es")
    assert first.startswith("Bright Fox") and "unidad" in first and "zorro" in first
    assert "unidad" in second.lower() and "Go! Mobile" in second
    assert "3 of 4 terms occur, 4 times; 0 occurrences did not survive" in capsys.readouterr().err


def test_round_trip_keeps_names_and_ignores_translations_for_another_language():
    example = Example("1", "en", "Who owns Bright Fox?", "Bright Fox has a dog.")
    (pair,) = translate_to_pairs([example], "es", create_arguments("Bright Fox\ndog,mbwa\n"), and_back=True)
    assert (
        "Bright Fox" in pair.translated.question
        and pair.translated.context.lower() == example.context.lower()
    )


def test_placeholder_is_the_second_attempt_and_a_lost_one_is_counted(monkeypatch, capsys):
    phrases = {
        "Fox is old.": "Fox ist alt.",
        "Fox is new.": "Fuchs ist neu.",
        "ZQX1 is new.": "Zqx1 ist neu.",
        "Fox is big.": "Fuchs ist groß.",
        "ZQX1 is big.": "Es ist groß.",
    }
    monkeypatch.setattr(PhraseBook, "look_up", staticmethod(phrases.get))
    arguments = create_arguments("Fox", translator=select_translator("PhraseBook").translator)
    contexts = [sentence for sentence in phrases if "Fox" in sentence]
    assert translate_contexts(contexts, arguments) == ["Fox ist alt.", "Fox ist neu.", "Fuchs ist groß."]
    assert sorted(PhraseBook.received) == sorted(phrases)
    assert "3 times; 1 occurrences did not survive\n  missing 1: Fox" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("An apple from Apple, not Apples.", ["Apple"]),
        ("Apple\nPay and Apple's DRIVE", ["Apple\nPay", "Apple", "DRIVE"]),
        ("C++ but not C+", ["C++"]),
        ("Joe’s Cafe\u0301", ["Joe’s Cafe\u0301"]),
        ("他用Apple在北京大学。Apple은", ["Apple", "北京", "Apple"]),
    ],
)
def test_terms_match_as_longest_whole_words(text, expected):
    glossary = Glossary({term: term for term in ("Apple", "Apple Pay", "drive", "C++", "Joe's Café", "北京")})
    assert [text[match.start : match.end] for match in glossary.find(text)] == expected


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("terms.csv", '"Bright Fox, Ltd."\ndrive,unidad de música'),
        (
            "terms.csv",
            '\ufeffTerm, Translation, Notes\r\n"Bright Fox, Ltd.",,name\r\n\r\ndrive, unidad de música,',
        ),
        (
            "terms.csv",
            "Our terms;;\nEnglish;de;es-MX\nBright Fox, Ltd.;;\ndrive;;unidad de música\nfan;Lüfter;",
        ),
        ("terms.csv", 'es,en\n,"Bright Fox, Ltd."\nunidad de música,drive'),
        ("terms.csv", 'id,en,es\n1,"Bright Fox, Ltd.",\n2.0,drive,unidad de música'),
        ("terms.csv", 'term,translation,POS\n"Bright Fox, Ltd.",,name\ndrive,unidad de música,noun'),
        ("terms.txt", "Bright Fox, Ltd.\ndrive\tunidad de música\n".encode("utf-16")),
    ],
)
def test_glossary_layouts(name, content):
    assert create_arguments(content, name).create_glossary("en", "es").translations == EXPECTED_TERMS


def test_workbook_glossary_works_in_both_directions():
    workbook = openpyxl.Workbook()
    for row in [("en", "es"), *EXPECTED_TERMS.items(), (747,)]:
        workbook.active.append(row)
    workbook.save("terms.xlsx")
    glossary = TranslatorArguments(glossary_file="terms.xlsx").create_glossary("es", "en")
    assert glossary.translations == {"747": "747"} | {value: key for key, value in EXPECTED_TERMS.items()}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n", "contains no terms"),
        ("drive,unidad\ndrive,disco", "row 2: an earlier row translates 'drive' differently"),
        (",unidad", "row 1: the term is blank"),
        ("drive,unidad,Laufwerk", "row 1: has more cells"),
        ('fan\n"drive,unidad', "row 2: a quotation mark"),
        ("term,es,Spanish\ndrive,unidad,disco", "more than one column for 'es'"),
        ("term,category\nBright Fox,company", "the column 'category' may hold translations or notes"),
        ("term,our word,notes\ndrive,unidad,", "the column 'our word' may hold translations or notes"),
        ("drive,unidad", "which language its translations are in.*term,ca,es"),
    ],
)
def test_ambiguous_glossary_is_rejected_before_translating(content, message):
    arguments = create_arguments(content, translator=select_translator("PhraseBook").translator)
    with pytest.raises(UserError, match=message):
        validate_language_pairs(arguments, [("en", "es"), ("en", "ca"), ("en", "de"), ("de", "en")])
