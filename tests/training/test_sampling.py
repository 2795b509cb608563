from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from training.faults import read_updates

from modeling_tea import XLMRobertaTEAConfig
from tea_qa.corpus.example import Example, Span
from tea_qa.corpus.writing import write_corpus
from tea_qa.errors import UserError
from tea_qa.training import sampling
from tea_qa.training.sampling import CROP_TOKENS, SamplingArguments
from tea_qa.windows import NO_ANSWER, Windower

SAMPLED = "--all_windows false"


def create_example(context, answer, question="Which colour?", example_id="1"):
    answers = (Span(answer, context.index(answer)),) if answer else ()
    return Example(example_id, "en", question, context, answers)


@pytest.fixture(scope="module")
def create_training_set(xlmr_tokenizer):
    def create(examples, pairs=None, max_seq_length=384, **arguments):
        windower = Windower(xlmr_tokenizer, XLMRobertaTEAConfig(max_seq_length=max_seq_length))
        return sampling.create_training_set(examples, windower, SamplingArguments(**arguments), pairs)

    return create


@pytest.fixture(scope="module")
def draw_texts(xlmr_tokenizer):
    """For each window of some epochs: its question's id, its passage and its label, as text."""

    def draw(training_set, epoch_count=20):
        return [
            (
                item.example.id,
                xlmr_tokenizer.decode(item.window.input_ids[item.window.passage_slice]),
                xlmr_tokenizer.decode(item.window.input_ids[item.label[0] : item.label[1] + 1]),
            )
            for epoch in range(epoch_count)
            for item in training_set.draw_windows(np.random.default_rng(epoch))
        ]

    return draw


@given(
    before=st.integers(0, 300),
    after=st.integers(0, 300),
    answer_length=st.integers(1, 110),
    crop_fraction=st.sampled_from([0, 0.5, 1]),
    seed=st.integers(0, 99),
)
def test_a_window_holds_its_whole_answer_or_none_of_it(
    create_training_set, xlmr_tokenizer, before, after, answer_length, crop_fraction, seed
):
    answer = ("red " * answer_length).strip()
    example = create_example(f"{'one ' * before}{answer}{' two' * after}", answer)
    training_set = create_training_set([example], None, 128, crop_fraction=crop_fraction, negative_fraction=1)
    windows = training_set.draw_windows(np.random.default_rng(seed))
    assert len(windows) == len(training_set) == 2 and windows[0].label[0] != NO_ANSWER
    for item in windows:
        ids, (first, last) = item.window.input_ids, item.label
        assert len(ids) <= 128 and set(ids) <= set(training_set.collect_token_ids())
        if first == NO_ANSWER:
            assert "red" not in xlmr_tokenizer.decode(ids)
        else:
            assert xlmr_tokenizer.decode(ids[first : last + 1]) == answer


def test_a_cropped_answer_moves_and_keeps_text_on_both_sides(create_training_set, draw_texts):
    example = create_example("one " * 500 + "red" + " two" * 500, "red")
    rows = draw_texts(create_training_set([example], crop_fraction=1, negative_fraction=0))
    counts = [Counter(text.split()) for _, text, _ in rows]
    assert {count["one"] + count["two"] for count in counts} == {CROP_TOKENS}
    assert min(min(count["one"], count["two"]) for count in counts) >= sampling.MARGIN * CROP_TOKENS
    assert len({count["one"] for count in counts}) > 10


def test_a_long_document_is_stored_once_and_gives_its_own_negatives(
    create_training_set, draw_texts, monkeypatch
):
    monkeypatch.setattr(sampling, "CHUNK_CHARACTERS", 1000)
    documents = {filler: f"{filler} " * 3000 + "red " + f"{filler} " * 3000 for filler in ("one", "two")}
    examples = [
        create_example(document, "red", f"Is {number} one or two?", f"{filler} {number}")
        for number in range(20)
        for filler, document in documents.items()
    ]
    training_set = create_training_set(examples, negative_fraction=0.25)
    assert len({id(item.passage_ids) for item in training_set.items}) == 2
    rows = draw_texts(training_set, epoch_count=1)
    assert Counter(label for _, _, label in rows) == {"red": 40, "<s>": 10}
    assert all(example_id.split()[0] in text for example_id, text, _ in rows)


def test_a_negative_shares_a_word_with_the_question_and_lacks_its_answer(create_training_set, draw_texts):
    examples = [
        create_example("The tower is red.", "red", "Which colour has the tower?", "asked"),
        create_example("The tower was built in May.", "May", "When?", "similar"),
        create_example("The tower, so red, fell in June.", "June", "Which month?", "has the answer"),
        create_example("Fish swim in water.", "water", "Where?", "unrelated"),
    ]
    rows = draw_texts(create_training_set(examples, negative_fraction=1))
    assert {text for name, text, label in rows if (name, label) == ("asked", "<s>")} == {examples[1].context}


def test_a_question_that_is_asked_of_each_passage_has_no_negative_in_the_others(
    create_training_set, draw_texts
):
    examples = [create_example(f"The colour is {name}.", name, example_id=name) for name in ("red", "blue")]
    rows = draw_texts(create_training_set(examples, negative_fraction=1))
    assert {(example_id, label) for example_id, _, label in rows} == {("red", "red"), ("blue", "blue")}


def test_an_unanswerable_question_is_labelled_so(create_training_set, draw_texts):
    rows = draw_texts(create_training_set([create_example("one " * 900, None)], negative_fraction=1))
    assert {label for _, _, label in rows} == {"<s>"}


@pytest.mark.parametrize("is_labelled", [False, True])
def test_a_partner_covers_the_same_part_of_its_passage(create_training_set, xlmr_tokenizer, is_labelled):
    original = create_example("one " * 600 + "red" + " two" * 200, "red")
    # Twice as long. The labelled one has its answer elsewhere, as after a reordering.
    partner = create_example("one " * (100 if is_labelled else 1200) + "blue" + " two" * 400, "blue")
    pairs = {("en", "1"): partner if is_labelled else replace(partner, answers=None)}
    training_set = create_training_set([original], pairs, crop_fraction=1, negative_fraction=1)
    for seed in range(10):
        positive, negative = training_set.draw_windows(np.random.default_rng(seed))
        assert "blue" in xlmr_tokenizer.decode(positive.partner.window.input_ids)
        assert (positive.partner.label[0] != NO_ANSWER) == is_labelled and negative.partner is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"crop_fraction": 1.5}, "--crop_fraction must be from 0 to 1, got 1.5"),
        ({"negative_fraction": float("nan")}, "--negative_fraction must be from 0 to 1"),
        ({"all_windows": True, "crop_fraction": 0.1}, "--crop_fraction needs --all_windows false"),
    ],
)
def test_bad_sampling_flags_are_named(arguments, message):
    with pytest.raises(UserError, match=message):
        SamplingArguments(**arguments)


@pytest.mark.parametrize("method", ["tea", "tag", "tst", "grl", "filter"])
def test_every_method_trains_on_sampled_windows_after_pretraining(get_finished_run, method):
    run = get_finished_run(f"{SAMPLED} --method {method} --pretrain_files ru=validation.json --max_steps 2")
    stages = Counter(entry["stage"] for entry in read_updates(run))
    # The five questions and their one negative are a single update.
    assert list(stages.values()) == [1, 2, *([2] if method in ("tst", "filter") else [])]
    assert tiny.read_json(run / "run.json")["examples"]["pretraining"]


def test_the_method_starts_from_the_pretrained_weights(get_flags, tmp_path):
    flags = [*SAMPLED.split(), "--method", "stt", "--max_steps", 2, "--warmup_steps", 0]
    whole, continued = tmp_path / "whole", tmp_path / "continued"
    pretraining = ["--pretrain_files", "ru=validation.json", "--save_total_limit", 1]
    tiny.run_training(*get_flags(whole), *flags, *pretraining)
    tiny.run_training(*get_flags(continued), *flags, "--model_name_or_path", whole / "stage-1")
    losses = [[entry["loss"] for entry in read_updates(run)] for run in (whole, continued)]
    assert losses[0][1:] == losses[1]


def test_unanswerable_pretraining_questions_do_not_make_the_model_abstain(flags, run_directory, tmp_path):
    rows = tiny.create_examples("en", 16, seed=9)
    write_corpus(tmp_path / "general.json", rows[:4] + [replace(row, answers=()) for row in rows[4:]])
    tiny.run_training(
        *flags, *SAMPLED.split(), "--pretrain_files", tmp_path / "general.json", "--max_steps", 3
    )
    assert [entry["stage"] for entry in read_updates(run_directory)] == [1, 2, 2, 2]
    assert not tiny.read_json(run_directory / "config.json")["allows_no_answer"]
