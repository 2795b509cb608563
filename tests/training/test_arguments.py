import pytest
import tiny
import torch
import yaml

from run_tea_qa import Experiment, read_arguments
from tea_qa.errors import UserError

CONFIG_DIRECTORY = tiny.ROOT / "configs"
RECIPE_NAMES = sorted(
    str(path.relative_to(CONFIG_DIRECTORY).with_suffix(""))
    for path in CONFIG_DIRECTORY.rglob("*.yaml")
    if path.parent.name != "accelerate"
)


@pytest.fixture
def create_experiment(tiny_checkpoint):
    common_flags = ["--use_cpu", "--model_name_or_path", str(tiny_checkpoint)]
    return lambda flags="": Experiment(read_arguments([*common_flags, *flags.split()]))


def test_defaults_are_the_papers(create_experiment):
    experiment = create_experiment()
    expected = {
        "method": "tea",
        "projection": "otp",
        "map_loss": "cosine",
        "learning_rate": 2e-5,
        "global_batch_size": 32,
        "max_seq_length": 384,
        "num_train_epochs": 3,
        "warmup_steps": 0.1,
    }
    assert {name: experiment.record["settings"][name] for name in expected} == expected
    assert experiment.config.doc_stride == 128
    assert experiment.training.output_dir == "runs/tea-seed42"
    assert experiment.training.report_to == []
    assert read_arguments([]).model_name_or_path == "FacebookAI/xlm-roberta-large"


@pytest.mark.parametrize("name", RECIPE_NAMES)
def test_recipe_is_found_by_name_and_sets_each_of_its_values(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    actual, defaults = vars(read_arguments(["--config", name])), vars(read_arguments([]))
    settings = yaml.safe_load((CONFIG_DIRECTORY / f"{name}.yaml").read_text())
    assert settings
    for key, value in settings.items():
        expected = defaults[key] if value is None else value
        # PyYAML reads 5e-5 as a string.
        assert actual[key] == (float(expected) if isinstance(actual[key], float) else expected), key


def test_file_wins_over_a_recipe_of_its_name_and_an_unknown_name_lists_the_recipes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert read_arguments(["--config", "configs/demo.yaml"]).dataset == "sample"
    (tmp_path / "demo").write_text("dataset: mine")
    assert read_arguments(["--config", "demo"]).dataset == "mine"
    with pytest.raises(UserError, match="dmeo is neither a file nor one of the recipes .*demo.*paper"):
        read_arguments(["--config", "dmeo"])


def test_flags_win_over_later_files_which_win_over_earlier_ones(create_experiment, tmp_path):
    (tmp_path / "a.yaml").write_text(
        "\ufefflearning_rate: 3e-5\r\nseed: 1\r\ntarget_langs: [no, sv]\r\nmax_steps: 5"
    )
    (tmp_path / "b.yaml").write_text("seed: 2\nmax_steps: 6\nmap_detach: true\nmixed_precision: no\npivot:")
    experiment = create_experiment(f"--max_steps 7 --config {tmp_path}/a.yaml {tmp_path}/b.yaml")
    training = experiment.training
    assert (training.learning_rate, training.seed, training.max_steps) == (3e-5, 2, 7)
    assert (experiment.data.target_langs, training.mixed_precision) == (["no", "sv"], "no")
    assert experiment.method.arguments.map_detach
    assert training.output_dir == "runs/a-b/tea-seed2"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("learning_rat: 1", "unknown key 'learning_rat'; did you mean learning_rate"),
        ("seed: many", "bad.yaml: argument --seed: invalid int"),
        ("seed: [1, 2]", "takes one value"),
        ("method: teas", "cannot load --method teas"),
        ("seed: 1\nseed: 2", "the key 'seed' occurs 2 times"),
        ("max_steps: 1\nmax-steps: 2", "the key 'max_steps' occurs 2 times"),
        ("lr_scheduler_kwargs: {power: 1, power: 2}", "the key 'power' occurs 2 times"),
        ("- seed", "must hold lines"),
        ("seed: [", "not valid YAML"),
    ],
)
def test_invalid_config_is_rejected(create_experiment, tmp_path, content, message):
    (tmp_path / "bad.yaml").write_text(content)
    with pytest.raises(UserError, match=message):
        create_experiment(f"--config {tmp_path}/bad.yaml")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--pivto de", "did you mean pivot"),
        ("--label_smoothing_factor 0.1", "does not support --label_smoothing_factor"),
        ("--resume_from_checkpoint x", "same command again"),
        ("--hub_strategy checkpoint", "does not support"),
        ("--method stt --map_detach", "needs a mapping loss"),
        ("--method stt --projection_layer mlp", "needs a projection layer"),
        ("--method stt --projection_init identity", "needs a projection layer"),
        ("--projection top --map_detach", "disconnect the layer"),
        ("--doc_stride 384", "overlap"),
        ("--fp16", "needs a GPU"),
        ("--bf16 --mixed_precision no", "one precision"),
        ("--global_batch_size 0", "must be > 0"),
        ("--global_batch_size 8 --per_device_train_batch_size 16", "make a batch of 16"),
        ("--eval_strategy epoch", "needs --validation_files"),
        ("--load_best_model_at_end", "needs --validation_files"),
        (
            "--validation_files v --load_best_model_at_end --eval_steps 1 --save_steps 5",
            "leave out --save_steps",
        ),
        ("--validation_files v --lr_scheduler_type reduce_lr_on_plateau", "needs a validation loss"),
        ("--lr_scheduler_type cosine_with_min_lr", "min_lr"),
        ("--optim lion_8bit", "bitsandbytes"),
        ("--method json:JSONDecoder", "must be a subclass"),
        ("--method missing:Method", "PYTHONPATH"),
        ("--do_train false", "always trains"),
        ("--report_to wnadb", "wnadb"),
    ],
)
def test_invalid_flags_are_rejected(create_experiment, flags, message):
    with pytest.raises(UserError, match=message):
        create_experiment(flags)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", (32, 16, 2)),
        ("--per_device_train_batch_size 4", (32, 4, 8)),
        ("--per_device_train_batch_size 64", (64, 64, 1)),
        ("--gradient_accumulation_steps 4", (32, 8, 4)),
        ("--per_device_train_batch_size 3 --gradient_accumulation_steps 2", (6, 3, 2)),
    ],
)
def test_global_batch_is_split(create_experiment, flags, expected):
    args = create_experiment(flags).training
    assert (
        args.global_batch_size,
        args.per_device_train_batch_size,
        args.gradient_accumulation_steps,
    ) == expected


@pytest.mark.parametrize(
    ("has_native_bf16", "launcher_value", "expected"),
    [(True, "no", "bf16"), (False, "no", "no"), (False, "bf16", "bf16")],
)
def test_launcher_can_enable_mixed_precision_but_its_default_does_not_disable_it(
    create_experiment, monkeypatch, has_native_bf16, launcher_value, expected
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_native_bf16})
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", launcher_value)
    assert create_experiment().training.mixed_precision == expected
    assert create_experiment("--bf16 false").training.mixed_precision == "no"


def test_help_opens_with_examples_and_our_own_flags(capsys):
    with pytest.raises(SystemExit):
        read_arguments(["--help"])
    text = capsys.readouterr().out
    assert text.index("accelerate launch") < text.index("--method") < text.index("--adam_beta1")
    assert "--deepspeed" not in text


@pytest.mark.parametrize("name", ["allow_training_data", "disable_tqdm"])
def test_boolean_flag_with_default_none_needs_no_value(name):
    assert getattr(read_arguments([f"--{name}", "--seed", "1"]), name) is True
    assert getattr(read_arguments([f"--{name}", "false"]), name) is False
