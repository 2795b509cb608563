import json

import pytest


@pytest.fixture
def save(tmp_path):
    """Write bytes, text or JSON to a file, and give its path as a corpus is named."""

    def save(name, content, encoding="utf-8"):
        if not isinstance(content, str | bytes):
            content = json.dumps(content)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
        return str(tmp_path / name)

    return save
