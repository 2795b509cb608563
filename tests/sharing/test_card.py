import subprocess

import pytest
import tiny
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import run_tea_qa
from tea_qa.hub import create_model_card
from tea_qa.models.loading import load_config

CONFIG = {"max_answer_length": 77, "projection": "otp", "auto_map": {}}
MARKDOWN = MarkdownIt().enable("table")


@pytest.fixture
def record(trained_run):
    return tiny.read_json(trained_run / "run.json")


@pytest.fixture
def results(trained_run):
    return tiny.read_json(trained_run / "results.json")


@pytest.fixture(autouse=True)
def use_tiny_config(monkeypatch, tiny_checkpoint):
    """These tests name base models that do not exist, or that would be downloaded."""
    monkeypatch.setattr(run_tea_qa, "load_config", lambda _, length: load_config(tiny_checkpoint, length))
    monkeypatch.setattr(run_tea_qa, "load_tokenizer", lambda _: None)


def create_record(*flags):
    return run_tea_qa.Experiment(run_tea_qa.read_arguments([str(flag) for flag in flags])).record


def create_card(record, results, *flags, config=CONFIG):
    record = record | create_record(*flags)
    return ModelCard(create_model_card("ada/reader", record, results, config, "mit"))


def extract_flags(card, directory):
    """What a real shell passes to the card's command."""
    [command] = [token.content for token in MARKDOWN.parse(card.text) if token.info == "sh"]
    script = 'tea-qa() { printf "%s\\0" "$@"; }\n' + command
    output = subprocess.run(["bash", "-c", script], cwd=directory, capture_output=True, check=True).stdout
    return output.decode().split("\0")[1:-1]


def test_metadata_holds_each_languages_scores(record, results):
    metadata = ModelCard(create_model_card("ada/reader", record, results, CONFIG, "mit")).data
    assert (metadata.language, metadata.license, metadata.base_model) == (["en", "ru"], "mit", None)
    assert {(r.dataset_name, r.metric_type): r.metric_value for r in metadata.eval_results} == {
        (f"test.{code}.json ({code})", measure): round(results["languages"][code][measure], 2)
        for code in ("en", "ru")
        for measure in ("exact_match", "f1")
    }


def test_papers_run_names_its_hub_model_and_data(record, results):
    card = create_card(record, results, "--pivot", "de")
    assert card.data.base_model == "FacebookAI/xlm-roberta-large"
    assert card.data.datasets == ["google-research-datasets/tydiqa"]
    assert {result.dataset_type for result in card.data.eval_results} == {"google-research-datasets/tydiqa"}
    assert "gender bias" in card.text and "Original text passes through an extra layer" in card.text


def test_baseline_claims_neither_the_layer_nor_the_mapping_loss(record, results):
    text = create_card(record, results, "--method", "stt", config={"max_answer_length": 77}).text
    assert "no extra layer" in text and "back-translation" not in text
    assert "trust_remote_code" not in text and "modeling_tea" not in text and "at most 77 tokens" in text


def test_each_language_has_its_own_test_set(record, results):
    flags = ["--train_file", "hf:org/qa:train", "--eval_files", "ru=xquad", "english=hf:org/test:v1:dev"]
    metadata = create_card(record, results, *flags).data
    assert metadata.datasets == ["org/qa"]
    types = {result.dataset_config: result.dataset_type for result in metadata.eval_results}
    assert types == {"en": "org/test", "ru": "google/xquad"}


def test_every_training_file_is_named(record, results):
    flags = ["--train_file", "hf:org/qa:train", "sw=native.csv", "--pretrain_files", "squad", "xquad"]
    card = create_card(record, results, *flags)
    assert card.data.datasets == ["google/xquad", "org/qa", "rajpurkar/squad"]
    assert "originals are `hf:org/qa:train`, `sw=native.csv`," in card.text


def test_unanswerable_questions_are_shown_apart(record, results):
    subset = {"avg": {"exact_match": 12.5, "f1": 12.5}}
    lines = create_card(record, results | {"unanswerable": subset}).text.splitlines()
    assert [line.count("12.5") for line in lines if "avg, " in line] == [2]


def test_scores_on_translations_say_so(record, results):
    card = create_card(record, results | {"test_is_translated": True}, "--train_file", "mine.json")
    names = {result.dataset_name for result in card.data.eval_results}
    assert names == {"held-out training passages (en)", "held-out training passages (ru, translated)"}
    assert "test questions are translations" in card.text


def test_language_codes_are_those_that_the_hub_takes(record, results):
    card = create_card(record | {"training_languages": ["no", "zh-Hant"]}, results)
    assert card.data.language == ["en", "no", "ru", "zh"]


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--method", "stt", "--target_langs", "sw", "te", "--seed", 1, "--learning_rate", 3e-5],
        ["--map_detach", "--map_loss", "mse", "--projection", "all", "--per_device_train_batch_size", 64],
        ["--lr_scheduler_type", "polynomial", "--lr_scheduler_kwargs", '{"power": 2}'],
        ["--translation_model", "en-de=org/forth", "de-en=org/back", "--model_name_or_path", "org/base"],
        ["--validation_files", "dev.json", "--load_best_model_at_end", "--greater_is_better", "false"],
    ],
)
def test_command_gives_the_same_settings_again(record, results, tmp_path, flags):
    card_flags = extract_flags(create_card(record, results, *flags), tmp_path)
    assert create_record(*card_flags)["settings"] == create_record(*flags)["settings"]


def test_no_directory_is_named_even_where_it_looks_like_a_hub_name(record, results, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("secret/base", "secret=1/dev.json"):
        (tmp_path / name).mkdir(parents=True)
    card = create_card(
        record,
        results,
        *("--model_name_or_path", "secret/base", "--alignment_model", "/secret/aligner/"),
        *("--translation_model", "en-de=secret/base", "--train_file", "en=~/secret/train.json"),
        *("--translated_files", "ru=secret/ru.json", r"de=C:\secret\de.json"),
        *("--validation_files", "secret=1/dev.json", "--data_dir", "secret", "--output_dir", "secret/run"),
    )
    assert "secret" not in str(card) and card.data.base_model is None
    assert {"base", "aligner", "en-de=base", "en=train.json", "de=de.json"} <= set(
        extract_flags(card, tmp_path)
    )


@pytest.mark.parametrize(
    "name",
    [
        "it's $(touch made) `touch made`; x.json",
        "<img src=x onerror=y> [link](x) **a** | b {repo_id}.json",
        "a\n```\n# Heading\n---\nlicense: x\n.json",
        "`a: #b",
    ],
)
def test_files_name_stays_text(record, results, tmp_path, name):
    def create_card_with(name):
        flags = ["--train_file", name, "--eval_files", name]
        return create_card(record | {"data": {name: "0" * 64}}, results, *flags)

    def get_structure(card):
        return [(t.type, [child.type for child in t.children or ()]) for t in MARKDOWN.parse(card.text)]

    card, plain = create_card_with(name), create_card_with("plain.json")
    assert get_structure(card) == get_structure(plain)
    assert card.data.to_dict().keys() == plain.data.to_dict().keys() and card.data.license == "mit"
    assert extract_flags(card, tmp_path).count(name) == 2
    assert not list(tmp_path.iterdir())


def test_leak_marks_are_in_the_text_and_the_metadata(record, results):
    card = create_card(record, results | {"test_is_training_data": True, "excluded_leaked": 1234})
    assert "training-set scores" in card.text and "1,234" in card.text
    assert all("training data" in result.dataset_name for result in card.data.eval_results)


def test_method_code_is_not_shown_as_a_flag(record, results):
    assert "method_code" not in str(create_card(record, results))
