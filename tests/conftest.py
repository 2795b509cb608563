import gc
import os
import shutil
from pathlib import Path

import pytest
import tiny
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Rounding depends on the number of threads, and tests compare this process's weights with its children's.
os.environ["OMP_NUM_THREADS"] = "1"

# Both libraries send usage data by default.
os.environ.update(ORT_DISABLE_TELEMETRY="1", HAYSTACK_TELEMETRY_ENABLED="False")

REAL_DATA = os.environ.get("TEA_QA_DATA")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Apertium is a system package. Without it, the tests that turn out to need it are skipped."""
    try:
        return (yield)
    except (Exception, SystemExit) as error:
        if not shutil.which("apertium") and "Apertium is not installed" in str(error):
            pytest.skip("install apertium and apertium-eng-spa")
        raise


@pytest.fixture(scope="session", autouse=True)
def private_directories(tmp_path_factory):
    """No test reads or fills the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TEA_QA_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("TEA_QA_DATA", raising=False)
        patch.delenv("COLUMNS", raising=False)  # pytest-xdist sets it, and tables wrap to it.
        yield


@pytest.fixture(scope="session", autouse=True)
def freeze_imported_objects():
    """Each run collects garbage twice. Scanning the libraries' objects would be 40% of a tiny run's time."""
    gc.freeze()


@pytest.fixture(scope="session")
def real_data():
    if not REAL_DATA:
        pytest.skip("set TEA_QA_DATA to a directory with the real data sets")
    return Path(REAL_DATA).resolve()


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    return tiny.write_checkpoint(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="session")
def no_dropout_checkpoint(tmp_path_factory):
    """Without dropout, so that two ways to compute an update can be compared."""
    return tiny.write_checkpoint(tmp_path_factory.mktemp("no_dropout"), dropout=0.0)


@pytest.fixture(scope="session")
def abstaining_checkpoint(tmp_path_factory):
    """A stock checkpoint whose logits peak at the first token, as SQuAD 2.0 teaches for "no answer"."""
    import torch
    from transformers import XLMRobertaForQuestionAnswering

    directory = tiny.write_checkpoint(tmp_path_factory.mktemp("abstaining"))
    model = XLMRobertaForQuestionAnswering.from_pretrained(directory)
    with torch.no_grad():
        model.roberta.embeddings.word_embeddings.weight[0, 0] = 100
        model.qa_outputs.weight.zero_()[:, 0] = 10
    model.save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def tiny_data(tmp_path_factory):
    return tiny.write_data(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def trained_run(tmp_path_factory, tiny_checkpoint, tiny_data):
    """A finished run's directory. Tests share it, so they leave it as it is."""
    directory = tmp_path_factory.mktemp("run")
    tiny.run_training(*tiny.get_run_flags(tiny_checkpoint, tiny_data, directory))
    return directory


@pytest.fixture(scope="session")
def xlmr_tokenizer():
    from tea_qa.models.loading import load_tokenizer

    return load_tokenizer("FacebookAI/xlm-roberta-base")
