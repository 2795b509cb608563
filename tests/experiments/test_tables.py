"""The tables' targets, through Make."""

import csv
import shutil
from argparse import Namespace
from dataclasses import replace

import pytest
import tiny

from experiments import __main__ as targets
from experiments.study import Study
from run_tea_qa import Experiment, read_arguments
from tea_qa.corpus.writing import write_corpus
from tea_qa.errors import UserError


def get_finished_runs(root):
    return {path.parent.name: path.stat().st_mtime_ns for path in root.glob("*/results.json")}


def read_settings(root, name):
    return tiny.read_json(root / name / "run.json")["settings"]


def read_reported_methods(root, target):
    with open(root / "reports" / target / "scores.csv", encoding="utf-8-sig") as file:
        return list(dict.fromkeys(row["method"] for row in csv.DictReader(file)))


def test_table1_and_the_ablations_share_their_runs(run_target, root, tmp_path):
    write_corpus(tmp_path / "sides.json", tiny.create_examples("en", 7, seed=2))
    flags = ["--eval_source_files", tmp_path / "sides.json", "--learning_rate", "2e-3"]
    run_target("table1", *flags, SEEDS=1)
    first = get_finished_runs(root)
    assert read_reported_methods(root, "table1") == ["STT", "FILTER", "TAG", "TST", "GRL", "TEA"]
    assert {read_settings(root, name)["learning_rate"] for name in first} == {2e-3}

    run_target("ablations", *flags, SEEDS=1)
    assert get_finished_runs(root).items() > first.items()
    assert sorted(name[:3] for name in read_reported_methods(root, "ablations")) == [
        *("(1)", "(2)", "(3)", "(4)", "(5)", "STT", "TEA")
    ]


def test_baselines_on_two_processes(run_make, root):
    launcher = f"torchrun --nproc_per_node 2 --master_addr 127.0.0.1 --master_port {tiny.find_free_port()}"
    output = run_make("baselines", LAUNCHER=launcher)
    assert output.count("processes: 2") == 4
    assert output.count("=== grl") == 1
    assert read_reported_methods(root, "baselines") == ["STT", "TAG", "TST", "GRL"]


def test_table4_takes_another_encoder_at_each_seed(run_target, root, no_dropout_checkpoint, tmp_path):
    other = shutil.copytree(no_dropout_checkpoint, tmp_path / "models/other")
    run_target("table4", ENCODERS=other, SEEDS="1 2")
    assert set(get_finished_runs(root)) == {
        f"{n}-seed{s}" for n in ("stt", "stt-models-other") for s in (1, 2)
    }
    assert read_settings(root, "stt-models-other-seed2")["model_name_or_path"] == "other"
    assert len(read_reported_methods(root, "table4")) == 2


def test_pivots_replace_ready_pairs_and_a_second_translator_changes_only_them(
    run_target, root, tmp_path, monkeypatch
):
    (tmp_path / "terse.py").write_text(
        "from data_prep.translation.translator import Translator\n"
        "class Terse(Translator):\n"
        "    def translate(self, sentences):\n"
        "        return [s.replace('the ', 'el ').replace(' is ', ' es ') if self.target == 'es'\n"
        "                else s.replace('el ', 'a ').replace(' es ', ' was ') for s in sentences]\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    run_target("pivots", PIVOTS="es", SECOND_TRANSLATOR="terse:Terse")
    first, second = (
        tiny.read_json(root / f"{name}-seed42/run.json") for name in ("tea-via-es", "tea-via-es-terse-Terse")
    )
    assert (first["settings"]["translator"], second["settings"]["translator"]) == ("apertium", "terse:Terse")
    assert [kind for kind in first["examples"] if first["examples"][kind] != second["examples"][kind]] == [
        "pairs"
    ]
    assert len(read_reported_methods(root, "pivots")) == 2


def test_an_interrupted_target_resumes_and_filter_is_skipped_with_its_reason(
    run_target, root, tmp_path, monkeypatch, capsys, interrupt_training
):
    unrelated = [replace(example, id=f"other{example.id}") for example in tiny.create_examples("ru", 6)]
    write_corpus(tmp_path / "unrelated.json", unrelated)
    flags = ["--translated_files", f"ru={tmp_path}/unrelated.json"]
    monkeypatch.setitem(targets.TABLES, "table1", lambda *_: [targets.STT, targets.FILTER, targets.TEA])
    steps = interrupt_training(4)
    with pytest.raises(KeyboardInterrupt):
        run_target("table1", *flags)
    run_target("table1", *flags)
    assert steps == [("stt", 0), ("stt", 1), ("tea", 0), ("tea", 1), ("tea", 1)]
    assert "Skipped filter: FILTER reads each translation" in capsys.readouterr().out
    assert read_reported_methods(root, "table1") == ["STT", "TEA"]
    assert not (root / "filter-seed42").exists()

    with pytest.raises(UserError, match="learning_rate was"):
        run_target("table1", *flags, "--learning_rate", 1)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("baselines --method missing:Method", "cannot load --method"),
        ("figure1 --method tea", "sets --method"),
        ("baselines --seeds 1 --seed 2", "not both"),
        ("baselines --base papre", "papre is neither .*paper"),
        ("baselines --push_to_hub", "tea-qa push"),
        ("baselines --learning_rat 1", "did you mean learning_rate"),
        ("pivots --pivots es gd", "no pair for en to gd"),
        ("pivots --pivots es --backtranslation_file pairs.jsonl", "sets --backtranslation_file"),
        ("pivots --pivots es --second_translator apertium", "must differ"),
        ("pivots --second_translator local --target_langs es", "back-translations alone"),
        ("table4", "ENCODERS"),
        ("table4 --encoders ./missing", "no model directory"),
        ("figure1 --langs es --pivot es", "needs originals in es"),
        ("figure2 --langs es", "no originals in es"),
    ],
)
def test_an_invalid_command_is_rejected_before_any_run(run_target, root, command, cause):
    with pytest.raises(UserError, match=cause):
        run_target(*command.split())
    assert not list(root.rglob("run.json"))


def test_a_users_method_adds_a_row_and_its_flags_apply_to_it(run_target, root, tmp_path, monkeypatch):
    (tmp_path / "scaled_method.py").write_text(
        "from dataclasses import dataclass\n"
        "from tea_qa.training.method import BaseMethod, MethodArguments\n"
        "@dataclass\n"
        "class ScaledArguments(MethodArguments):\n"
        "    scale: float = 1.0\n"
        "class Scaled(BaseMethod):\n"
        "    arguments_class = ScaledArguments\n"
        "    def loss_terms(self, step):\n"
        "        return {k: self.arguments.scale * v for k, v in super().loss_terms(step).items()}\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(targets.TABLES, "baselines", lambda *_: [targets.STT])
    run_target("baselines")
    baseline = get_finished_runs(root)

    run_target("baselines", "--method", "scaled_method:Scaled", "--scale", 3)
    assert get_finished_runs(root).items() > baseline.items()
    assert read_reported_methods(root, "baselines") == ["STT", "scaled_method:Scaled"]
    stt_loss, scaled_loss = (
        tiny.read_json(root / f"{name}-seed42/log.json")[0]["loss"]
        for name in ("stt", "scaled_method-Scaled")
    )
    assert scaled_loss == pytest.approx(3 * stt_loss, rel=1e-3)


def test_only_a_named_translator_is_online_and_the_papers_pivot_is_table1s_run():
    def get_translators(*argv, second=""):
        variants = targets.get_pivot_variants(Study(argv, []), Namespace(pivots=[], second_translator=second))
        return {
            variant.name: read_arguments(argv, variant.get_overrides()).translator for variant in variants
        }

    names = ["tea", "tea-via-gd", "tea-via-ko", "tea-via-zh"]
    assert get_translators("--config=paper") == dict.fromkeys(names, "local")
    expected = dict.fromkeys(names, "google-cloud") | {"tea-via-de-google": "google"}
    assert get_translators("--translator=google-cloud", second="google") == expected


def test_a_run_has_the_directory_and_settings_of_the_training_command(tiny_checkpoint):
    argv = ["--config=cpu_study", "--model_name_or_path", str(tiny_checkpoint)]
    alone = Experiment(read_arguments([*argv, "--method", "stt", "--seed", "1"]))
    in_target = Study(argv, [1]).create_experiment(targets.STT, 1)
    assert in_target.directory.path == alone.directory.path
    assert in_target.record == alone.record
