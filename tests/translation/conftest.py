import pytest
from translation.custom_translators import PhraseBook


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TEA_QA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(PhraseBook, "received", [])


@pytest.fixture
def read_log(tmp_path, monkeypatch):
    """Returns the sentences that `Uppercase` has received, in any process."""
    monkeypatch.setenv("TRANSLATOR_LOG", str(tmp_path / "log"))
    return lambda: (tmp_path / "log").read_text().splitlines()
