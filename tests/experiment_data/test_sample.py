import json

import pytest
import regex
from experiment_data.loading import (
    count_by_language,
    get_ids,
    get_passages,
    load_data,
)

from data_prep.datasets import SAMPLE_DIRECTORY

SCRIPTS = {"en": r"\p{Latin}", "ru": r"\p{Cyrillic}", "zh": r"\p{Han}"}


@pytest.mark.parametrize("path", sorted(SAMPLE_DIRECTORY.glob("*.json")), ids=lambda path: path.name)
def test_every_stored_offset_points_at_its_answer(path):
    for paragraph in json.loads(path.read_bytes())["data"][0]["paragraphs"]:
        for question in paragraph["qas"]:
            (answer,) = question["answers"]
            assert answer["text"].strip() == answer["text"] != ""
            assert paragraph["context"].startswith(answer["text"], answer["answer_start"])


def test_the_sample_is_complete_and_needs_no_download_or_translator(mirror):
    data = load_data(dataset="sample")
    assert count_by_language(data.originals + data.translations) == {"en": 276, "ru": 276, "zh": 276}
    assert count_by_language(data.test) == {"en": 60, "ru": 60, "zh": 60}
    assert get_ids(data.translations, "ru") == get_ids(data.translations, "zh") == get_ids(data.originals)
    assert not mirror.requests and not mirror.data_dir.exists() and not data.notes
    for example in data.originals + data.translations + data.test:
        assert regex.search(SCRIPTS[example.language], example.question)


def test_every_original_has_a_reworded_pair():
    data = load_data(dataset="sample")
    for original in data.originals:
        pair = data.backtranslations["en", original.id]
        assert pair.question != original.question and pair.context != original.context
        assert not pair.is_original


def test_test_passages_are_not_trained_on():
    data = load_data(dataset="sample")
    assert get_passages(data.test).isdisjoint(get_passages(data.originals + data.translations))
    assert data.get_test_properties() == {"test_is_translated": False}
