import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from experiment_data.loading import (
    STT,
    ZERO_SHOT,
    count_by_language,
    get_ids,
    load_data,
)
from experiment_data.mirror import TEST_QUESTIONS, TRAIN_QUESTIONS, TRANSLATED_QUESTIONS

from data_prep.datasets import TYDIQA_PATH, XQUAD_PATH, XTREME_PATH
from data_prep.plan import DataArguments, DataPlan

TARGETS = ["ar", "bn", "fi", "id", "ko", "ru", "sw", "te"]
TYDIQA = {TYDIQA_PATH.format("train"), TYDIQA_PATH.format("dev")}


def test_the_defaults_are_the_papers(mirror):
    data = load_data(pivot="es")
    assert count_by_language(data.originals) == {"en": TRAIN_QUESTIONS}
    assert count_by_language(data.translations) == dict.fromkeys(TARGETS, TRANSLATED_QUESTIONS)
    assert count_by_language(data.test) == dict.fromkeys([*TARGETS, "en"], TEST_QUESTIONS)
    assert set(data.backtranslations) == {("en", example.id) for example in data.originals}
    assert all(example.is_original for example in data.originals + data.test)
    assert not any(example.is_original for example in [*data.translations, *data.backtranslations.values()])
    assert not data.test_is_translated and not data.validation
    assert set(mirror.requests) == TYDIQA | set(map(XTREME_PATH.format, TARGETS))
    assert load_data(STT).translations == data.translations and set(mirror.requests.values()) == {1}


@pytest.mark.parametrize(
    ("flags", "language_pairs"),
    [
        ({}, [("en", "de"), ("de", "en")]),
        ({"dataset": "sample"}, []),
        ({"dataset": "sample", "pivot": "DEU"}, [("en", "de"), ("de", "en")]),
        ({"dataset": "sample", "target_langs": ["zh-CN", "es", "spa"]}, [("en", "es")]),
        (
            {"source_lang": "ar", "target_langs": ["sw"], "pivot": "en"},
            [("ar", "sw"), ("ar", "en"), ("en", "ar")],
        ),
    ],
)
def test_only_what_the_data_set_lacks_is_translated(flags, language_pairs):
    assert (
        DataPlan(DataArguments(**flags), translations=True, pairs=True).get_language_pairs() == language_pairs
    )


def test_xtremes_repeated_ids_are_merged_and_its_bad_rows_reported(mirror):
    data = load_data(STT, target_langs=["sw"])
    assert sorted(len(example.answers) for example in data.translations)[-2:] == [1, 2]
    for example in data.originals + data.translations + data.test:
        assert example.context.startswith(" ")
        assert all(example.context.startswith(span.text, span.start) for span in example.answers)
    assert "2 left out of training" in data.format_summary()
    published = mirror.files[XTREME_PATH.format("sw")]
    assert data.checksums["tydiqa.translate.train.en-sw.json"] == hashlib.sha256(published).hexdigest()
    assert set(mirror.requests) == TYDIQA | {XTREME_PATH.format("sw")}


def test_a_method_ignores_unused_flags(mirror):
    data = load_data(
        ZERO_SHOT, translated_files=["ar=absent.json"], backtranslation_file="absent", pivot="en"
    )
    assert not data.translations and not data.backtranslations
    assert set(mirror.requests) == TYDIQA


def test_source_lang_picks_that_languages_originals():
    data = load_data(ZERO_SHOT, source_lang="ARA")
    assert data.source_language == "ar" and count_by_language(data.originals) == {"ar": TRAIN_QUESTIONS}


def test_built_in_test_sets_are_named_in_place_of_a_file(mirror):
    data = load_data(
        ZERO_SHOT, dataset="sample", eval_files=["swa=tydiqa", "de=xquad"], validation_files=["sample"]
    )
    assert list(count_by_language(data.test)) == ["sw", "de"] and list(
        count_by_language(data.validation)
    ) == ["en", "ru", "zh"]
    assert set(mirror.requests) == {TYDIQA_PATH.format("dev"), XQUAD_PATH.format("de")}


def test_a_limit_is_per_language_and_keeps_pairs_whole():
    data = load_data(dataset="sample", max_train_samples=10, max_eval_samples=3)
    assert count_by_language(data.originals + data.translations) == {"en": 10, "ru": 10, "zh": 10}
    assert get_ids(data.translations) == get_ids(data.originals) == get_ids(data.backtranslations.values())
    assert count_by_language(data.test) == {"en": 3, "ru": 3, "zh": 3}
    assert get_ids(data.originals) < get_ids(load_data(dataset="sample", max_train_samples=11).originals)


def test_a_limit_comes_before_translating(capsys):
    data = load_data(dataset="sample", pivot="es", max_train_samples=3)
    assert "of 3 questions" in capsys.readouterr().err
    assert data.backtranslations != load_data(dataset="sample", max_train_samples=3).backtranslations


def test_every_process_gets_the_same_rows_and_loads_no_torch():
    script = (
        "import sys; from data_prep.experiment_data import *; "
        "from data_prep.translation.corpora import TranslatorArguments; "
        "flags = DataArguments(max_train_samples=5, max_eval_samples=2); "
        "print(ascii(load_experiment_data(flags, TranslatorArguments(), translations=True, pairs=False))); "
        "assert 'torch' not in sys.modules"
    )
    expected = ascii(load_data(STT, max_train_samples=5, max_eval_samples=2))
    environment = os.environ | {"PYTHONHASHSEED": "1"}  # This process has a random one.
    assert (
        subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == expected + "\n"
    )


def test_real_files_in_the_data_directory_are_used_without_download_or_write(real_data, mirror):
    before = {path: path.stat().st_mtime_ns for path in real_data.rglob("*")}
    data = load_data(
        data_dir=str(real_data),
        translated_files=["ar=xquad/xquad.ar.json", "ru=xquad/xquad.ru.json"],
        backtranslation_file="backtranslated/tydiqa.goldp.en.train.via-es.jsonl",
        validation_files=["tydiqa/train/tydiqa.goldp.ko.train.json"],
    )
    assert count_by_language(data.originals + data.translations) == {"en": 3696, "ar": 1190, "ru": 1190}
    assert (len(data.backtranslations), len(data.test)) == (3696, 5077)
    assert count_by_language(data.validation) == {
        "ko": 1623
    }  # Two questions of the Korean train set are in its dev set.
    study = json.loads((Path(__file__).parents[2] / "results/cpu_study/tea-seed1.sheet.json").read_bytes())
    assert data.create_record()["examples"] == study["run"]["examples"]
    assert not mirror.requests
    assert before == {path: path.stat().st_mtime_ns for path in real_data.rglob("*")}
