from functools import cache

import pytest
import tiny

from tea_qa.corpus.writing import write_corpus


@pytest.fixture(scope="session")
def get_flags(tiny_checkpoint, tiny_data, tmp_path_factory):
    """Flags that every method can run with: FILTER needs the test questions' source sides."""
    source_sides = tmp_path_factory.mktemp("sides") / "sides.json"
    write_corpus(source_sides, tiny.create_examples("en", 7, seed=2))
    return lambda directory: [
        *tiny.get_run_flags(tiny_checkpoint, tiny_data, directory),
        *("--eval_source_files", source_sides),
    ]


@pytest.fixture
def run_directory(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def flags(get_flags, run_directory):
    return get_flags(run_directory)


@pytest.fixture(scope="session")
def get_finished_run(get_flags, tmp_path_factory):
    """From a string of further flags to a run directory. Tests share it, so they must not change it."""

    @cache
    def run_once(extra_flags):
        directory = tmp_path_factory.mktemp("finished")
        tiny.run_training(*get_flags(directory), *extra_flags.split())
        return directory

    return run_once
