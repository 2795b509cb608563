"""The paper's Figures 1 and 2. Each writes its corpora, trains on them, and plots the runs' scores."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from data_prep.experiment_data import ExperimentData, load_experiment_data
from data_prep.plan import DataArguments, DataPlan
from data_prep.translation.corpora import TranslatorArguments, backtranslate_examples, validate_language_pairs
from experiments.classifier import CLASS_NAMES
from experiments.study import Study, Variant, print_once
from tea_qa.corpus.example import Example, Span
from tea_qa.corpus.languages import get_default_pivot, normalize_language_code
from tea_qa.corpus.writing import write_corpus
from tea_qa.errors import UserError
from tea_qa.models.hardware import run_on_main_process
from tea_qa.report.plots import save_plot
from tea_qa.runs import RunDirectory
from tea_qa.training.command_line import build_dataclass

FIGURE1_LANGUAGES = ("en", "ar", "fi")
ARMS = ("originals", "back-translations")
CLASSIFIER_TEST_FRACTION = 0.2
COLOURS = ("#0072b2", "#e69f00")

Pair = tuple[Example, Example]


def make_figure1(study: Study, languages: Sequence[str]) -> None:
    """Within one language, train on originals or on their back-translations, and test on originals."""
    study.validate_flags([Variant("", "analysis/figure1").get_overrides()])
    # Only TyDiQA has originals to train on in several languages.
    is_multilingual = study.values.dataset == "tydiqa" and not study.values.train_file
    languages = languages or (FIGURE1_LANGUAGES if is_multilingual else ())
    variants = {}
    for language, pivot in run_on_main_process(lambda: choose_pivots(study, languages)).items():
        name = f"figure1/{language}-via-{pivot}"
        print_once(run_on_main_process(partial(write_arms, study, language, pivot, study.root / name)))
        settings = {
            "data_dir": study.root / name,
            "source_lang": language,
            "eval_files": ["figure1.test.json"],
        }
        for arm in ARMS:
            train_file = {"train_file": f"figure1.{arm}.json"}
            variants[language, arm] = Variant(f"{name}/{arm}", "analysis/figure1", settings | train_file)
    directories = study.run(list(variants.values()))
    baselines = [study.get_directory(v, study.seeds[0]) for (_, arm), v in variants.items() if arm == ARMS[0]]
    study.write_report("figure1", directories, *(f"--baseline={path}" for path in baselines))
    rows = [
        {
            "language": language,
            "trained on": arm,
            "seed": seed,
            "Exact match": scores["exact_match"],
            "F1": scores["f1"],
        }
        for (language, arm), variant in variants.items()
        for seed, _, scores in _read_scores(study, variant)
    ]
    stem = study.root / "reports" / "figure1" / "figure1"
    run_on_main_process(lambda: save_bar_chart(rows, "trained on", ["Exact match", "F1"], stem))


def write_arms(study: Study, language: str, pivot: str, directory: Path) -> str:
    """A question whose answer is lost in the round trip is excluded from both arms."""
    data, translator = _load_data(study, pairs=False, source_lang=language)
    originals, test = ([e for e in rows if e.language == language] for rows in (data.originals, data.test))
    if not originals or not test:
        raise UserError(
            f"Figure 1 needs originals in {language} to train and to test on. Name them with --train_file "
            "and --eval_files, or remove the language from LANGS"
        )
    pairs = _join_pairs(originals, backtranslate_examples(originals, pivot, translator, labelled=True))
    for arm, examples in zip(ARMS, zip(*pairs, strict=True), strict=True):
        write_corpus(directory / f"figure1.{arm}.json", examples)
    write_corpus(directory / "figure1.test.json", test)
    return f"{language}: both arms train on the same {len(pairs):,} of {len(originals):,} questions"


def make_figure2(study: Study, languages: Sequence[str]) -> None:
    """Train a classifier of translationese in the source language, and test it in the others."""
    study.validate_flags([Variant("", "analysis/figure2").get_overrides()])
    directory = study.root / "figure2"
    settings = run_on_main_process(lambda: write_classifier_corpora(study, languages, directory))
    variants = {
        "trained": Variant("figure2/trained", "analysis/figure2", settings),
        "untrained": Variant(
            "figure2/untrained", "analysis/figure2", settings | {"learning_rate": "0", "max_steps": "1"}
        ),
    }
    study.run(list(variants.values()))
    rows = [
        {
            "language": language,
            "classifier": state,
            "pairs": scores["questions"] // 2,
            "accuracy": scores["exact_match"],
            "seed": seed,
        }
        for state, variant in variants.items()
        for seed, language, scores in _read_scores(study, variant)
    ]
    stem = study.root / "reports" / "figure2" / "figure2"
    run_on_main_process(lambda: save_bar_chart(rows, "classifier", ["accuracy"], stem, chance=50))


def write_classifier_corpora(study: Study, languages: Sequence[str], directory: Path) -> dict[str, Any]:
    """Returns the settings that name them. Only whole pairs are kept, so the classes are equal in size."""
    plan = DataPlan(_get_data_arguments(study), translations=False, pairs=True)
    source = plan.source_language
    # Without test files, the held-out rows in other languages are translations, and not originals.
    available = [language for file in plan.test_files for language in file.languages]
    others = [
        code for code in dict.fromkeys(map(normalize_language_code, languages or available)) if code != source
    ]
    if missing := [language for language in others if language not in available]:
        raise UserError(
            f"there are no originals in {missing[0]}: name some as --eval_files {missing[0]}=FILE"
        )
    pivots = choose_pivots(study, others) if others else {}

    data, translator = _load_data(study, pairs=True)
    training, test = split_by_passage(_join_pairs(data.originals, list(data.backtranslations.values())))
    for language, pivot in pivots.items():
        originals = [example for example in data.test if example.language == language]
        test += _join_pairs(originals, backtranslate_examples(originals, pivot, translator))
    test_rows = [
        replace(example, id=f"{example.id}-{name}", answers=(Span(name, None),))
        for pair in test
        for example, name in zip(pair, reversed(CLASS_NAMES), strict=True)
    ]
    write_corpus(directory / "figure2.train.json", [original for original, _ in training])
    write_corpus(directory / "figure2.pairs.jsonl", [translated for _, translated in training])
    write_corpus(directory / "figure2.test.json", test_rows)
    files = {
        "train_file": "figure2.train.json",
        "backtranslation_file": "figure2.pairs.jsonl",
        "eval_files": ["figure2.test.json"],
    }
    # The pivot and the limits have been applied to these files already.
    applied = dict.fromkeys(["pivot", "max_train_samples", "max_eval_samples"], "null")
    return {"data_dir": directory, "source_lang": source} | files | applied


def split_by_passage(pairs: Sequence[Pair]) -> tuple[list[Pair], list[Pair]]:
    """The same split for every seed. A passage on both sides could be classified from memory."""
    passages = sorted({original.context for original, _ in pairs})
    if len(passages) < 2:
        raise UserError("Figure 2 needs back-translations of at least two passages: to train and to test on")
    held_out = set(random.Random(0).sample(passages, max(1, round(CLASSIFIER_TEST_FRACTION * len(passages)))))
    return [p for p in pairs if p[0].context not in held_out], [p for p in pairs if p[0].context in held_out]


def choose_pivots(study: Study, languages: Sequence[str]) -> dict[str, str]:
    """The source language goes through --pivot, and every other one through the source language."""
    source = DataPlan(_get_data_arguments(study), translations=False, pairs=False).source_language
    source_pivot = study.values.pivot or get_default_pivot(source)
    codes = map(normalize_language_code, languages or [source])
    pivots = {code: normalize_language_code(source_pivot) if code == source else source for code in codes}
    directions = [direction for pair in pivots.items() for direction in (pair, pair[::-1])]
    validate_language_pairs(build_dataclass(TranslatorArguments, study.values), directions)
    return pivots


def _get_data_arguments(study: Study, **changes: Any) -> DataArguments:
    unused = dict.fromkeys(["target_langs", "validation_files", "labelled_backtranslations"])
    return replace(build_dataclass(DataArguments, study.values), **unused, **changes)


def _load_data(study: Study, pairs: bool, **changes: Any) -> tuple[ExperimentData, TranslatorArguments]:
    arguments, translator = (
        _get_data_arguments(study, **changes),
        build_dataclass(TranslatorArguments, study.values),
    )
    return load_experiment_data(arguments, translator, translations=False, pairs=pairs), translator


def _join_pairs(originals: Sequence[Example], round_trips: Sequence[Example]) -> list[Pair]:
    by_key = {(example.language, example.id): example for example in round_trips}
    return [(e, by_key[e.language, e.id]) for e in originals if (e.language, e.id) in by_key]


def _read_scores(study: Study, variant: Variant) -> list[tuple[int, str, dict[str, Any]]]:
    """(seed, language, scores)"""
    directories = {seed: RunDirectory(study.get_directory(variant, seed)) for seed in study.seeds}
    results = run_on_main_process(lambda: {seed: each.read_results() for seed, each in directories.items()})
    return [
        (seed, language, scores)
        for seed in results
        for language, scores in results[seed]["languages"].items()
    ]


def save_bar_chart(
    rows: Sequence[Mapping[str, Any]],
    arm: str,
    measures: Sequence[str],
    stem: Path,
    chance: float | None = None,
) -> None:
    """A panel for each measure, and a bar for each language and value of `arm`: the mean over seeds."""
    table = pd.DataFrame(rows)
    for column in ("language", arm):  # Keeps their order.
        table[column] = pd.Categorical(table[column], table[column].unique())
    groups = table.groupby(["language", arm], observed=True)[list(measures)]
    means, deviations, seed_count = groups.mean(), groups.std(), table["seed"].nunique()

    def draw() -> Figure:
        width = (1.3 + 0.9 * table["language"].nunique()) * len(measures)
        figure = Figure((max(5, width), 3.6), layout="constrained")
        for axes, measure in zip(figure.subplots(1, len(measures), squeeze=False)[0], measures, strict=True):
            errors = deviations[measure].unstack() if seed_count > 1 else None
            means[measure].unstack().plot.bar(
                ax=axes, yerr=errors, capsize=3, color=COLOURS, rot=0, legend=False
            )
            for container in axes.containers:
                if hasattr(container, "patches"):
                    axes.bar_label(container, fmt="%.1f", fontsize=8, padding=2)
            if chance is not None:
                axes.axhline(chance, color="grey", linestyle="--", linewidth=1, label="chance", zorder=0)
            axes.set(xlabel="", ylabel=f"{measure} (%)", ylim=(0, 108))
        figure.legend(*axes.get_legend_handles_labels(), title=arm, loc="outside upper center", ncols=3)
        note = f"Mean and standard deviation over {seed_count} seeds" if seed_count > 1 else "One seed"
        figure.supxlabel(note, fontsize=8)
        return figure

    save_plot(Path(f"{stem}.png"), draw)
    table.to_csv(f"{stem}.csv", index=False)
    printed = means.join(deviations.add_suffix(" sd")) if seed_count > 1 else means
    print(
        f"\n{printed.round(1).to_string()}\nThe plot is {stem}.png, and each seed's scores are in {stem}.csv"
    )
