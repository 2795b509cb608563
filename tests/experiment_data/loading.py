"""Helpers that load and inspect an experiment's data."""

from collections import Counter

from data_prep.experiment_data import load_experiment_data
from data_prep.plan import DataArguments, validate_data_arguments
from data_prep.translation.corpora import TranslatorArguments

TEA = {"translations": True, "pairs": True}
STT = {"translations": True, "pairs": False}
ZERO_SHOT = {"translations": False, "pairs": False}


def validate_flags(needs=TEA, **flags):
    validate_data_arguments(DataArguments(**flags), TranslatorArguments(translator="apertium"), **needs)


def load_data(needs=TEA, translator=None, **flags):
    translator = translator or TranslatorArguments(translator="apertium")
    return load_experiment_data(DataArguments(**flags), translator, **needs)


def count_by_language(examples):
    return dict(Counter(example.language for example in examples))


def get_ids(examples, language=None):
    return {example.id for example in examples if language in (None, example.language)}


def get_passages(examples):
    return {example.context for example in examples}
