"""`--method MODULE:CLASS`, and what a user's loss can rely on."""

import json
import re
import sys

import pytest
import tiny
from training.faults import read_updates

import tea_cli
from run_tea_qa import Experiment, read_arguments, run_experiment
from tea_qa.errors import UserError
from tea_qa.training import methods
from tea_qa.training.method import MethodArguments, digest_method_code, load_method_class

MODULE = "training.custom_methods"
METHOD_SOURCE = """
from tea_qa.training.method import BaseMethod
from {package}.constants import WEIGHT

class Method(BaseMethod):
    def loss_terms(self, step):
        return {{name: WEIGHT * term for name, term in super().loss_terms(step).items()}}
"""


@pytest.fixture
def write_method(tmp_path, monkeypatch):
    """Writes a package, and forgets its earlier import as a new process would."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write_package(package, weight=1, source=METHOD_SOURCE):
        (tmp_path / package).mkdir(exist_ok=True)
        (tmp_path / package / "method.py").write_text(source.format(package=package))
        (tmp_path / package / "constants.py").write_text(f"WEIGHT = {weight}")
        for name in (package, f"{package}.method", f"{package}.constants"):
            sys.modules.pop(name, None)
        return f"{package}.method:Method"

    return write_package


def test_method_gets_its_flags_hooks_and_window_metadata(flags, run_directory):
    flags += ["--method", f"{MODULE}:Scaled", "--translated_weight", 0.5, "--max_steps", 2]
    experiment = Experiment(read_arguments([*map(str, flags), "--gradient_accumulation_steps", "2"]))
    run_experiment(experiment)
    assert experiment.method.events == ["begin 2", "loss", "loss", "end"] * 2
    assert tiny.read_json(run_directory / "run.json")["settings"]["translated_weight"] == 0.5

    examples = {
        (e.language, e.id): e for e in tiny.create_examples("en", 14) + tiny.create_examples("ru", 12)
    }
    batches = experiment.method.batches
    assert {language for batch in batches for language in batch.languages} == {"en", "ru"}
    for batch in batches:
        input_ids = batch.model_inputs["input_ids"][0].split(batch.lengths)
        for index, key in enumerate(zip(batch.languages, batch.example_ids, strict=True)):
            is_passage = batch.passage_mask[index, batch.token_mask[index]]
            passage, remainder = (input_ids[index][mask] for mask in (is_passage, ~is_passage))
            assert experiment.tokenizer.decode(passage) in examples[key].context
            assert experiment.tokenizer.decode(remainder, skip_special_tokens=True) == examples[key].question


def test_methods_flags_are_valid_in_a_config_and_only_for_that_method(tmp_path):
    (tmp_path / "scaled.yaml").write_text(f"method: {MODULE}:Scaled\ntranslated_weight: 0.25")
    assert read_arguments(["--config", f"{tmp_path}/scaled.yaml"]).translated_weight == 0.25
    with pytest.raises(UserError, match="unknown flag --translated_weight"):
        read_arguments(["--translated_weight", "0.25"])


def test_documented_method_halves_the_translated_term(
    flags, run_directory, tmp_path, monkeypatch, get_finished_run
):
    page = (tiny.ROOT / "docs/extending.md").read_text()
    (tmp_path / "weighted.py").write_text(re.search(r"```python\n(.*?)```", page, re.S)[1])
    # As if the file were in the package.
    monkeypatch.setattr(methods, "__path__", [*methods.__path__, str(tmp_path)])
    tiny.run_training(*flags, "--method", "weighted", "--max_steps", 1)
    weighted, plain = read_updates(run_directory)[0], read_updates(get_finished_run("--method stt"))[0]
    assert weighted["loss_translated"] == pytest.approx(plain["loss_translated"] / 2)
    assert weighted["loss_original"] == pytest.approx(plain["loss_original"])


@pytest.mark.parametrize("package", ["my_losses", "tea_qa_extras"])
def test_code_digest_covers_imported_modules_but_no_comments(write_method, package):
    def compute_digest(**options):
        return digest_method_code(load_method_class(write_method(package, **options))(MethodArguments()))

    original = compute_digest()
    assert compute_digest(source=METHOD_SOURCE + "# A comment.") == original
    assert compute_digest(source=METHOD_SOURCE.replace("* term", "+ term")) != original
    assert compute_digest(weight=2) != original


def test_code_digest_omits_a_library_installed_outside_site_packages(write_method, tmp_path, monkeypatch):
    target = tmp_path / "target"
    (target / "relocated-1.0.dist-info").mkdir(parents=True)
    (target / "relocated-1.0.dist-info/RECORD").write_text("relocated.py,,")
    monkeypatch.syspath_prepend(target)
    digests = set()
    for version in (1, 2):
        (target / "relocated.py").write_text(f"VERSION = {version}")
        name = write_method("importer", source=f"import relocated\n{METHOD_SOURCE}")
        digests.add(digest_method_code(load_method_class(name)(MethodArguments())))
    assert len(digests) == 1


def test_run_of_an_edited_loss_is_neither_shown_nor_pooled(flags, write_method, tmp_path, capsys):
    flags += ["--method", write_method("edited"), "--max_steps", 1]
    for seed in (1, 2):
        tiny.run_training(*flags, "--seed", seed, "--output_dir", tmp_path / f"runs/{seed}")
    write_method("edited", source=METHOD_SOURCE.replace("* term", "* term / 2"))
    capsys.readouterr()
    with pytest.raises(UserError, match="source code of --method edited.method:Method has changed"):
        tiny.run_training(*flags, "--seed", 1, "--output_dir", tmp_path / "runs/1")
    assert "all-in-one" not in capsys.readouterr().out

    tiny.run_training(*flags, "--seed", 3, "--output_dir", tmp_path / "runs/3")
    capsys.readouterr()
    tea_cli.main(["report", str(tmp_path / "runs")])
    seed_counts = dict(re.findall(r"Method, code (\w+)\s+(\d)\s", capsys.readouterr().out))
    assert sorted(seed_counts.values()) == ["1", "2"]


@pytest.mark.parametrize("logging_steps", [1, 5])
def test_non_finite_term_is_named(flags, logging_steps):
    with pytest.raises(UserError, match="the loss term 'ratio' was not finite") as raised:
        tiny.run_training(*flags, "--method", f"{MODULE}:InfiniteTerm", "--logging_steps", logging_steps)
    assert "learning_rate" not in str(raised.value)


def test_log_holds_null_for_an_infinite_gradient_norm(flags, run_directory):
    tiny.run_training(*flags, "--method", f"{MODULE}:OverflowingGradientNorm", "--max_steps", 1)
    log = json.loads((run_directory / "log.json").read_text(), parse_constant=pytest.fail)
    assert log[0]["grad_norm"] is None
