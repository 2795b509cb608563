import pytest
from experiment_data.loading import load_data
from experiment_data.mirror import mirror  # noqa: F401


@pytest.fixture(autouse=True)
def use_mirror(mirror, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def sample():
    return load_data(dataset="sample")
