import statistics

import pytest

from tea_qa.report.comparison import add_paper_rows

TYDIQA_SIZES = {"ar": 921, "bn": 113, "fi": 782, "id": 565, "ko": 276, "ru": 812, "sw": 499, "te": 669}


@pytest.fixture
def get_rows(compare_runs):
    def get():
        (comparison,) = compare_runs()
        return {row.name: row for row in comparison.rows}

    return get


def test_rows_have_the_papers_names_and_order(get_rows, write_run):
    write_run("tea", map_loss="mse")
    write_run("tea", projection_layer="mlp")
    write_run("tea", projection="top")
    write_run("stt", projection="all")
    write_run("stt", labelled_backtranslations="add")
    write_run("tea", projection="top", map_weight=3.0)
    for method in ("mine", "tea", "grl", "tst", "tag", "filter", "stt", "zero_shot"):
        write_run(method)
    assert list(get_rows()) == [
        *("Zero-shot", "STT", "FILTER", "TAG", "TST", "GRL", "TEA"),
        *("(1) STT + back-translations", "(2) STT + params", "(3) TOP", "(4) MLP in OTP", "(5) MSE loss"),
        *("TEA, map_weight=3.0, projection=top", "mine"),
    ]


def test_names_hold_only_the_settings_that_differ_and_had_an_effect(get_rows, write_run):
    shared = {"learning_rate": 1e-4, "model_name_or_path": "base"}
    write_run("stt", pivot="fi", **shared)
    write_run("stt", **shared | {"model_name_or_path": "veco"})
    write_run("filter", eval_source_files=["sw=english.json"], **shared)
    write_run("tea", **shared)
    write_run("tea", pivot="ko", **shared)
    write_run("tea", translator="google", **shared)
    assert list(get_rows()) == [
        *("STT", "STT, LM=veco", "FILTER"),
        *("TEA, pivot=de", "TEA, pivot=de, translator=google", "TEA, pivot=ko"),
    ]


def test_seeds_are_pooled_even_if_a_file_has_moved_or_a_flag_is_new(get_rows, write_run):
    write_run("stt", {"sw": "1000"}, seed=1, train_file="a.json")
    write_run("stt", {"sw": "1100"}, seed=2, train_file="elsewhere/b.json")
    write_run("stt", {"sw": "1110"}, seed=3, train_file="a.json", new_flag=None)
    (row,) = get_rows().values()
    estimate = row.estimates["avg"]["f1"]
    assert (row.name, estimate.mean, estimate.sd) == ("STT", 50, 25)


@pytest.mark.parametrize("kind", ["originals", "translations", "pairs", "source_sides"])
def test_runs_on_other_training_data_are_not_pooled(get_rows, write_run, kind):
    write_run("tea", seed=1, digests={kind: "aaaa"})
    write_run("tea", seed=2, digests={kind: "bbbb"})
    assert list(get_rows()) == [f"TEA, {kind} aaaa", f"TEA, {kind} bbbb"]


def test_runs_on_another_test_are_not_compared(compare_runs, write_run):
    write_run("stt")
    write_run("tea")
    write_run("tea", seed=1, question="Where else?")
    found = [
        [(row.name, len(row.runs), row.baseline and row.baseline.name) for row in c.rows]
        for c in compare_runs()
    ]
    assert found == [[("STT", 1, None), ("TEA", 1, "STT")], [("TEA", 1, None)]]


def test_each_row_is_compared_with_the_most_similar_stt(get_rows, write_run):
    for method in ("stt", "tea"):
        write_run(method)
        write_run(method, model_name_or_path="base")
    assert {name: row.baseline and row.baseline.name for name, row in get_rows().items()} == {
        "STT": None,
        "STT, LM=base": "STT",
        "TEA": "STT",
        "TEA, LM=base": "STT, LM=base",
    }


def test_quoted_rows_join_only_the_papers_test(compare_runs, write_run):
    write_run("stt")
    ours, quoted = add_paper_rows(compare_runs())
    assert [row.name for row in ours.rows] == ["STT"]
    assert all("quoted" in row.name and not row.runs for row in quoted.rows)

    write_run(
        "tea", {language: "1" * size for language, size in TYDIQA_SIZES.items()}, question="Where else?"
    )
    assert [len(c.rows) for c in add_paper_rows(compare_runs())] == [1 + len(quoted.rows), 1]


def test_quoted_cells_agree_with_the_quoted_averages():
    (quoted,) = add_paper_rows([])
    full_rows = [row for row in quoted.rows if "ar" in row.estimates]
    assert len(full_rows) == 9
    for row in full_rows:
        for measure, average in row.estimates["avg"].items():
            mean = statistics.fmean(row.estimates[language][measure].mean for language in TYDIQA_SIZES)
            assert mean == pytest.approx(average.mean, abs=0.1), row.name


def test_runs_of_different_method_code_are_not_pooled(get_rows, write_run):
    for seed, code in enumerate(["a" * 64, "a" * 64, "b" * 64]):
        write_run("my.module:Loss", seed=seed, method_code=code, smoothing=0.1)
    write_run("my.module:Loss", seed=3, smoothing=0.1)
    assert {name: len(row.runs) for name, row in get_rows().items()} == {
        "my.module:Loss, code aaaaaaaa": 2,
        "my.module:Loss, code bbbbbbbb": 1,
        "my.module:Loss, code unknown": 1,
    }


def test_unused_settings_do_not_separate_seeds(get_rows, write_run):
    write_run("stt", seed=1)
    write_run("stt", seed=2, translator="google", pivot="ko")
    assert {name: len(row.runs) for name, row in get_rows().items()} == {"STT": 2}


def test_local_base_model_is_identified_by_its_weights(get_rows, write_run, tmp_path):
    for seed, (name, weights) in enumerate({"a/model": "same", "b/copy": "same", "c/model": "other"}.items()):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "model.safetensors").write_text(weights)
        write_run("stt", seed=seed, model_name_or_path=str(tmp_path / name))
    assert sorted([run.seed for run in row.runs] for row in get_rows().values()) == [["0", "1"], ["2"]]


def test_training_set_scores_are_never_compared_with_ordinary_scores(compare_runs, write_run):
    write_run("stt")
    write_run("tea", marks={"test_is_training_data": True})
    ordinary, marked = compare_runs()
    assert "training-set scores" in marked.title and "training-set" not in ordinary.title
    assert [(row.name, row.baseline) for row in marked.rows] == [("TEA", None)]
