"""The fast path against a plain, padded rendering of the paper's loss."""

from types import SimpleNamespace

import pytest
import tiny
import torch
from torch.nn.functional import cosine_similarity, cross_entropy
from training.faults import assert_same_weights, read_updates, run_in_children

from tea_qa.models.loading import load_config, load_model, load_tokenizer
from tea_qa.training.arguments import TEATrainingArguments
from tea_qa.training.method import MethodArguments
from tea_qa.training.methods import TEA
from tea_qa.training.trainer import TEATrainer
from tea_qa.windows import Windower

# Adam turns the rounding noise in a zero gradient, such as a key bias's, into a full step.
LARGE_EPSILON_FLAGS = ["--adam_epsilon", "1e-3"]


def create_model(checkpoint):
    torch.manual_seed(0)
    return load_model(checkpoint, load_config(checkpoint, projection="otp"), for_training=True)


def create_trainer(checkpoint, directory, method=None, **arguments):
    tokenizer = load_tokenizer(checkpoint)
    originals = tiny.create_examples("en", 5)
    pairs = {(pair.language, pair.id): pair for pair in tiny.create_pairs(originals)}
    examples = originals + tiny.create_examples("ru", 3, is_original=False)
    windows = tiny.create_training_set(
        examples, Windower(tokenizer, load_config(checkpoint, 48)), pairs, doc_stride=8
    )
    arguments = {"mixed_precision": "no", "max_steps": 1, "warmup_steps": 0, "logging_steps": 1} | arguments
    args = TEATrainingArguments(
        output_dir=str(directory),
        global_batch_size=len(windows),
        use_cpu=True,
        save_strategy="no",
        **arguments,
    )
    method, data = TEA(method or MethodArguments()), SimpleNamespace(validation=[])
    return TEATrainer(create_model(checkpoint), args, method, tokenizer, windows, data)


def compute_cosine(x, y, originals, partners):
    return 1 - cosine_similarity(x, y, dim=0)


def compute_tripled_mse(x, y, originals, partners):
    return 3 * ((x - y) ** 2).mean()


def compute_contrastive(x, y, originals, partners):
    def compute_similarity(a, b):
        return torch.exp(cosine_similarity(a, b, dim=0) / 0.05)

    finds_partner = compute_similarity(x, y) / sum(compute_similarity(x, other) for other in partners)
    finds_original = compute_similarity(x, y) / sum(compute_similarity(other, y) for other in originals)
    return -(finds_partner.log() + finds_original.log()) / 2


def compute_reference_terms(
    model, windows, distance=compute_cosine, pool=lambda h: h.mean(0), transform_partner=lambda h: h
):
    def f_mp(item):
        ids = item.window.input_ids.tolist()
        padded = torch.tensor([ids + [1] * (48 - len(ids))])
        return model.roberta(padded, attention_mask=padded != 1).last_hidden_state[:, : len(ids)]

    terms, xs, ys = dict.fromkeys(["original", "translated"], 0), [], []
    for item in windows:
        is_original = item.example.is_original
        hidden = (model.otp(f_mp(item)) if is_original else f_mp(item))[0]
        loss = cross_entropy(model.qa_outputs(hidden).T, torch.tensor(item.label))
        terms["original" if is_original else "translated"] += loss
        if item.partner:
            xs.append(pool(hidden))
            ys.append(pool(transform_partner(f_mp(item.partner)[0])))
    terms["mapping"] = sum(distance(x, y, xs, ys) for x, y in zip(xs, ys, strict=True))
    return {name: term / len(windows) for name, term in terms.items()}


@pytest.mark.parametrize(
    ("flags", "reference_options"),
    [
        ({}, {}),
        ({"map_detach": True}, {"transform_partner": torch.detach}),
        ({"map_pooling": "cls"}, {"pool": lambda hidden: hidden[0]}),
        ({"map_loss": "mse", "map_weight": 3}, {"distance": compute_tripled_mse}),
        ({"map_loss": "contrastive"}, {"distance": compute_contrastive}),
        (
            {"map_loss": "contrastive", "map_detach": True},
            {"distance": compute_contrastive, "transform_partner": torch.detach},
        ),
    ],
)
@pytest.mark.parametrize("steps", [1, 3])
def test_loss_and_gradients_are_the_plain_ones(
    no_dropout_checkpoint, tmp_path, flags, reference_options, steps
):
    method = MethodArguments(**flags)
    trainer = create_trainer(no_dropout_checkpoint, tmp_path, method, gradient_accumulation_steps=steps)
    update, _ = trainer.get_batch_samples(iter(trainer.get_train_dataloader()), steps, None)
    loss = sum(trainer.training_step(trainer.model, inputs) for inputs in update)

    model = create_model(no_dropout_checkpoint)
    terms = compute_reference_terms(model, trainer.train_dataset.all_windows, **reference_options)
    expected = sum(terms.values())
    expected.backward()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(
        {name: parameter.grad for name, parameter in trainer.model.named_parameters()},
        {name: parameter.grad for name, parameter in model.named_parameters()},
    )


@pytest.mark.parametrize("weight_decay", [0.0, 0.5])
def test_updates_and_logged_terms_are_those_of_a_plain_loop(no_dropout_checkpoint, tmp_path, weight_decay):
    settings = {"learning_rate": 1e-2, "adam_epsilon": 1e-3, "lr_scheduler_type": "constant"}
    trainer = create_trainer(
        no_dropout_checkpoint,
        tmp_path,
        max_steps=3,
        gradient_accumulation_steps=2,
        weight_decay=weight_decay,
        **settings,
    )
    trainer.train()
    trainer.save_model()

    model = create_model(no_dropout_checkpoint)
    matrices, vectors = ([p for p in model.parameters() if p.ndim == ndim] for ndim in (2, 1))
    groups = [{"params": matrices, "weight_decay": weight_decay}, {"params": vectors, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, lr=1e-2, eps=1e-3)
    for logged in trainer.state.log_history[:3]:
        terms = compute_reference_terms(model, trainer.train_dataset.all_windows)
        sum(terms.values()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        assert min(terms.values()) > 0
        for name, term in terms.items():
            assert logged[f"loss_{name}"] == pytest.approx(term.item(), rel=1e-3)
    torch.testing.assert_close(tiny.load_weights(tmp_path), model.state_dict())


@pytest.mark.parametrize("map_loss", ["cosine", "contrastive"])
def test_bf16_stays_near_fp32(no_dropout_checkpoint, tmp_path, map_loss):
    arguments = {"max_steps": 3, "gradient_accumulation_steps": 2, "learning_rate": 1e-3}
    method = MethodArguments(map_loss=map_loss)
    losses = [
        create_trainer(no_dropout_checkpoint, tmp_path, method, mixed_precision=precision, **arguments)
        .train()
        .training_loss
        for precision in ("no", "bf16")
    ]
    assert losses[0] != losses[1]
    assert losses[0] == pytest.approx(losses[1], rel=0.01)


def test_activation_checkpointing_replays_the_same_dropout(tiny_checkpoint, tmp_path):
    trained = []
    for checkpointing in (False, True):
        trainer = create_trainer(
            tiny_checkpoint, tmp_path, activation_checkpointing=checkpointing, max_steps=2
        )
        trainer.train()
        assert trainer.model.is_activation_checkpointing == checkpointing
        trained.append(trainer.model.state_dict())
    torch.testing.assert_close(*trained, rtol=0, atol=0)


@pytest.fixture(scope="module", params=[[], tiny.IDENTITY_CONTRASTIVE_FLAGS], ids=["cosine", "contrastive"])
def extra_flags(request, no_dropout_checkpoint):
    model_flags = ["--model_name_or_path", str(no_dropout_checkpoint), *request.param]
    return [*model_flags, *LARGE_EPSILON_FLAGS, "--max_train_samples", "12", "--save_strategy", "no"]


@pytest.fixture(scope="module")
def single_step_run(get_finished_run, extra_flags):
    directory = get_finished_run(" ".join(extra_flags))
    # The last update of an epoch has fewer windows than the finer splits have steps.
    assert tiny.read_json(directory / "run.json")["features"]["windows"] % 8 in (1, 2)
    return directory


def assert_same_run(directory, expected_directory):
    assert_same_weights(directory, expected_directory, tolerance=2e-6)
    for name in ("predictions/en.json", "predictions/ru.json", "results.json"):
        assert tiny.read_json(directory / name) == tiny.read_json(expected_directory / name)
    for term in ("loss", "loss_original", "loss_translated", "loss_mapping"):
        actual, expected = ([e[term] for e in read_updates(path)] for path in (directory, expected_directory))
        assert actual and actual == pytest.approx(expected, rel=1e-3, abs=1e-6)


@pytest.mark.parametrize(("size", "steps"), [(4, 2), (2, 4), (1, 8)])
def test_accumulation_gives_the_same_run(single_step_run, flags, extra_flags, run_directory, size, steps):
    sizes = ["--per_device_train_batch_size", size, "--gradient_accumulation_steps", steps]
    tiny.run_training(*flags, *extra_flags, *sizes)
    assert_same_run(run_directory, single_step_run)


def test_two_processes_give_the_same_run(single_step_run, flags, extra_flags, run_directory):
    """With one window to a step, many steps have no original or no pair."""
    flags += [*extra_flags, "--per_device_train_batch_size", 1, "--activation_checkpointing", "true"]
    output = run_in_children(flags, process_count=2).stdout
    assert "processes: 2" in output
    assert output.count("all-in-one and avg") == 1
    assert_same_run(run_directory, single_step_run)


@pytest.mark.parametrize("extra_flags", [tiny.IDENTITY_CONTRASTIVE_FLAGS], ids=["contrastive"], indirect=True)
def test_two_torchrun_nodes_give_the_same_run(single_step_run, flags, extra_flags, run_directory):
    launcher = ["-m", "torch.distributed.run", "--nnodes", 2, "--nproc_per_node", 1]
    launcher += ["--master_addr", "127.0.0.1", "--master_port", tiny.find_free_port()]
    command = ["run_tea_qa.py", *flags, *extra_flags]
    nodes = [tiny.start_python(*launcher, "--node_rank", rank, *command) for rank in (0, 1)]
    outputs = [tiny.wait_for_process(node) for node in nodes]
    assert "processes: 2" in outputs[0]
    assert_same_run(run_directory, single_step_run)
