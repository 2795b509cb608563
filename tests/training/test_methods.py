"""What distinguishes each method."""

import pytest
import tiny
import torch
from torch.nn.functional import cross_entropy, kl_div
from training.faults import assert_same_weights, read_updates, run_in_children, run_until_interrupt

from modeling_tea import TEAOutput
from tea_qa import Reader
from tea_qa.corpus.example import Example
from tea_qa.corpus.writing import write_corpus
from tea_qa.errors import NotApplicable, UserError
from tea_qa.models.attention import use_packed_attention
from tea_qa.models.loading import load_config, load_model, load_tokenizer
from tea_qa.training.batches import Batch
from tea_qa.training.losses.span import window_logits
from tea_qa.training.method import MethodArguments, Step, load_method_class
from tea_qa.training.methods.filter import fuse_windows
from tea_qa.windows import Windower

CPU = torch.device("cpu")
BASELINES = ["tag", "tst", "grl", "filter"]


def create_batch(checkpoint, examples, partners):
    pairs = {(e.language, e.id): partner for e, partner in zip(examples, partners, strict=False)}
    config = load_config(checkpoint)
    windows = tiny.create_training_windows(examples, Windower(load_tokenizer(checkpoint), config), pairs)
    return Batch(windows, windows, config, CPU)


def create_method_and_model(name, checkpoint, **settings):
    method, config = load_method_class(name)(MethodArguments(name)), load_config(checkpoint, **settings)
    method.configure(config, load_tokenizer(checkpoint))
    torch.manual_seed(0)
    model = type(load_model(checkpoint, load_config(checkpoint), for_training=True))(config).eval()
    use_packed_attention(model)
    method.begin_stage(model, None)
    return method, model


def read_stage_updates(directory, stage):
    return [entry for entry in read_updates(directory) if entry["stage"] == stage]


def split_logits(batch, output):
    """One unpadded (2, tokens) tensor for each window."""
    return torch.cat([output.start_logits, output.end_logits]).split(batch.lengths, dim=1)


# Each takes (windows, tokens, 2) logits and (windows, 2) positions.
TEXTBOOK_LOSSES = {
    "label_smoothing": lambda x, y: cross_entropy(x, y, label_smoothing=0.1, reduction="sum"),
    "label_smoothing_module": lambda x, y: torch.nn.CrossEntropyLoss(reduction="sum", label_smoothing=0.1)(
        x[..., 0], y[:, 0]
    ),
    "kl": lambda x, _: kl_div(x[..., 0].log_softmax(1), x[..., 1].detach().softmax(1), reduction="sum"),
    "kl_formula": lambda x, _: (x.softmax(1) * (x.log_softmax(1) - x.flip(2).log_softmax(1))).sum(),
    "entropy": lambda x, _: -(x.softmax(1) * x.log_softmax(1)).sum(),
    "entropy_distribution": lambda x, _: torch.distributions.Categorical(logits=x[..., 0]).entropy().sum(),
}


@pytest.mark.parametrize("name", TEXTBOOK_LOSSES)
def test_textbook_loss_on_window_logits_ignores_the_padding(tiny_checkpoint, name):
    batch = create_batch(tiny_checkpoint, tiny.create_examples("en", 4), [])
    assert len(set(batch.lengths)) > 1
    logits = torch.randn(2, 1, sum(batch.lengths), requires_grad=True)
    output, compute_loss = TEAOutput(start_logits=logits[0], end_logits=logits[1]), TEXTBOOK_LOSSES[name]
    actual = compute_loss(window_logits(batch, output), batch.positions).as_subclass(torch.Tensor)
    windows = zip(split_logits(batch, output), batch.positions, strict=True)
    expected = sum(compute_loss(window.T[None], positions[None]) for window, positions in windows)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, logits), torch.autograd.grad(expected, logits))


def test_tag_marks_only_translated_rows_with_a_new_token(get_finished_run, tiny_checkpoint):
    reader = Reader.from_pretrained(get_finished_run("--method tag"))
    tag_id = len(load_tokenizer(tiny_checkpoint))
    assert reader.model.config.translation_tag_id == tag_id
    examples = [Example("1", "en", "Where?", "<translated> the fox", None, flag) for flag in (True, False)]
    original, translated = (
        reader.windower.cut(tokenized)[0].input_ids.tolist()
        for tokenized, _ in reader.windower.tokenize(examples)
    )
    assert tag_id not in original
    assert translated == [original[0], tag_id, *original[1:]]


def test_tst_continues_for_one_epoch_on_the_originals_with_a_new_schedule(get_finished_run):
    stt, tst = get_finished_run("--method stt"), get_finished_run("--method tst --save_total_limit 1")
    assert_same_weights(tst / "stage-1", stt)
    updates = read_stage_updates(tst, stage=2)
    assert all(entry["loss_translated"] == 0 for entry in updates)
    assert updates[-1]["epoch"] == 1
    assert [entry["learning_rate"] for entry in updates[:2]] == [0, 1e-3]
    change = tiny.load_weights(tst)["qa_outputs.weight"] - tiny.load_weights(stt)["qa_outputs.weight"]
    assert 0 < change.abs().max() < 2e-3


@pytest.mark.parametrize(("progress", "strength"), [(0, 0), (0.1, 0.4621), (1, 0.9999)])
def test_grl_trains_its_classifier_and_reverses_the_gradient_for_the_encoder(
    tiny_checkpoint, progress, strength
):
    method, _ = create_method_and_model("grl", tiny_checkpoint)
    assert not method.classifier.weight.any()
    method.classifier.reset_parameters()
    examples = tiny.create_examples("en", 2) + tiny.create_examples("ru", 1, is_original=False)
    batch = create_batch(tiny_checkpoint, examples, tiny.create_examples("en", 2, seed=5))
    hidden = torch.randn(1, sum(batch.lengths), 32, requires_grad=True)
    output = TEAOutput(start_logits=hidden[..., 0], end_logits=hidden[..., 1], last_hidden_state=hidden)
    term = method.loss_terms(Step(batch, output, progress))["origin"]

    vectors = torch.stack([window.mean(0) for window in hidden[0].split(batch.lengths)])
    targets = torch.tensor(batch.model_inputs["is_original"]).float()
    assert targets.tolist()[3:] == [0, 0]
    plain = torch.nn.BCEWithLogitsLoss(reduction="sum")(method.classifier(vectors)[:, 0], targets)
    actual, expected = (
        torch.autograd.grad(loss, [hidden, method.classifier.weight]) for loss in (term, plain)
    )
    torch.testing.assert_close(term, plain)
    torch.testing.assert_close(actual[0], -strength * expected[0], rtol=1e-3, atol=1e-9)
    torch.testing.assert_close(actual[1], expected[1])


@pytest.mark.parametrize(("layers", "fused_range"), [(12, [1, 11]), (24, [1, 21])])
def test_filter_fuses_the_languages_only_in_its_middle_layers(tiny_checkpoint, layers, fused_range):
    _, model = create_method_and_model("filter", tiny_checkpoint, num_hidden_layers=layers)
    batch = create_batch(
        tiny_checkpoint, tiny.create_examples("ru", 2), tiny.create_examples("en", 1, seed=5)
    )
    with fuse_windows(model, batch.lengths, [0]):
        actual = model(**batch.model_inputs).last_hidden_state

    windows = batch.model_inputs["input_ids"].split(batch.lengths, dim=1)
    target, unpaired, source = map(model.roberta.embeddings, windows)
    for index, layer in enumerate(model.roberta.encoder.layer):
        unpaired = layer(unpaired)
        if index in range(*fused_range):
            target, source = layer(torch.cat([target, source], dim=1)).split(batch.lengths[::2], dim=1)
        else:
            target, source = layer(target), layer(source)
    torch.testing.assert_close(actual, torch.cat([target, unpaired, source], dim=1), atol=1e-4, rtol=0)


def test_filters_loss_is_both_sides_cross_entropy_and_its_teaching_is_a_kl(tiny_checkpoint):
    method, model = create_method_and_model("filter", tiny_checkpoint)
    sources = tiny.create_examples("en", 2, seed=5)
    batch = create_batch(tiny_checkpoint, tiny.create_examples("ru", 2, is_original=False), sources)
    output = method.forward(model, batch)
    terms = method.loss_terms(Step(batch, output, 0))

    windows = split_logits(batch, output)
    positions = torch.tensor([window.label for window in batch.windows])
    losses = [cross_entropy(*each) for each in zip(windows, positions, strict=True)]
    actual = {name: term.as_subclass(torch.Tensor) for name, term in terms.items()}
    torch.testing.assert_close(actual, {"translated": sum(losses[:2]), "original": sum(losses[2:])})
    ids = batch.model_inputs["input_ids"][0].split(batch.lengths)
    labelled = {load_tokenizer(tiny_checkpoint).decode(ids[n][positions[n, 0]]) for n in (2, 3)}
    assert labelled == {source.answers[0].text for source in sources}

    _, method.teacher = create_method_and_model("filter", tiny_checkpoint, initializer_range=0.3)
    with fuse_windows(method.teacher, batch.lengths, batch.paired_indices):
        teacher_windows = split_logits(batch, method.teacher(**batch.model_inputs))
    kl = torch.nn.KLDivLoss(reduction="batchmean")
    expected = sum(kl(windows[n].log_softmax(1), teacher_windows[n].softmax(1)) for n in (0, 1))
    teaching = method.loss_terms(Step(batch, output, 0))["teaching"]
    assert teaching.item() == pytest.approx(expected.item(), rel=1e-4) and expected > 0.01


def test_filter_teaches_in_its_second_stage_and_reader_rejects_its_checkpoint(flags, run_directory, capsys):
    tiny.run_training(*flags, "--method", "filter", "--max_steps", 2)
    assert "12 of 12 translations" in capsys.readouterr().out
    assert ["loss_teaching" in entry for entry in read_stage_updates(run_directory, stage=1)] == [False] * 2
    assert [entry["loss_teaching"] > 0 for entry in read_stage_updates(run_directory, stage=2)] == [True] * 2
    with pytest.raises(UserError, match="FILTER"):
        Reader.from_pretrained(run_directory)


def test_filters_answers_depend_on_the_source_side(tiny_checkpoint):
    method, model = create_method_and_model("filter", tiny_checkpoint)
    (example,) = tiny.create_examples("ru", 1)
    scores = {
        method.reader(model, load_tokenizer(tiny_checkpoint), sides).answer_chunk([example])[0][0].score
        for sides in [{}, *({example: side} for side in tiny.create_examples("en", 2))]
    }
    assert len(scores) == 3


def test_filter_says_why_it_cannot_use_unrelated_translations(flags, tmp_path):
    write_corpus(tmp_path / "other.json", tiny.create_examples("ru", 5, seed=8))
    with pytest.raises(NotApplicable, match="share no ids"):
        tiny.run_training(*flags, "--method", "filter", "--translated_files", f"ru={tmp_path}/other.json")


@pytest.mark.parametrize("method", ["tag", "tst", "grl"])
def test_reader_loads_the_checkpoint_and_gives_the_runs_answers(get_finished_run, method):
    directory = get_finished_run(f"--method {method}")
    assert not any("classifier" in name for name in tiny.load_weights(directory))
    assert not list(directory.glob("stage-*"))
    reader = Reader.from_pretrained(directory, dtype=torch.float32)
    answers = {e.id: reader.answer(e.question, e.context).text for e in tiny.create_examples("ru", 7, seed=2)}
    assert answers == tiny.read_json(directory / "predictions/ru.json")


@pytest.mark.parametrize("method", BASELINES)
def test_run_that_is_interrupted_in_each_stage_equals_an_uninterrupted_one(
    flags, run_directory, get_finished_run, method
):
    flags += ["--method", method]
    expected_run = get_finished_run(f"--method {method}")
    expected_losses = [entry["loss"] for entry in read_updates(expected_run)]
    # At the third update, and then at the last of all.
    for step_number in (3, len(expected_losses) - 2):
        run_until_interrupt(flags, step_number)
    tiny.run_training(*flags)
    assert_same_weights(run_directory, expected_run)
    assert [entry["loss"] for entry in read_updates(run_directory)] == pytest.approx(
        expected_losses, rel=1e-5
    )


@pytest.mark.parametrize("method", ["tst", "filter"])
def test_kill_between_the_stages_loses_nothing(flags, run_directory, get_finished_run, method):
    flags += ["--method", method]
    run_in_children(flags, kill_after=("tea_qa.training.method:BaseMethod", "end_stage", 1))
    tiny.run_training(*flags)
    assert_same_weights(run_directory, get_finished_run(f"--method {method}"))


@pytest.mark.parametrize("method", BASELINES)
def test_baseline_trains_the_same_on_two_processes(flags, no_dropout_checkpoint, tmp_path, method):
    flags += ["--model_name_or_path", no_dropout_checkpoint, "--adam_epsilon", 1e-3, "--save_strategy", "no"]
    flags += ["--method", method, "--num_train_epochs", 1]
    one, two = tmp_path / "one", tmp_path / "two"
    tiny.run_training(*flags, "--output_dir", one)
    assert "processes: 2" in run_in_children([*flags, "--output_dir", two], process_count=2).stdout
    assert_same_weights(two, one, tolerance=2e-6)
    assert tiny.read_json(two / "predictions/ru.json") == tiny.read_json(one / "predictions/ru.json")
