import threading
from importlib import import_module

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import httpx
from sharing.loopback_hub import TOKEN, LoopbackHub


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A Hub on this machine, with the real client logged in to it and unable to reach any other."""
    server = LoopbackHub()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    # The client reads its environment on import: the variables are for child processes.
    environment = {"HF_ENDPOINT": server.url, "HF_TOKEN": TOKEN, "HF_HOME": tmp_path / "hf"}
    for name, value in (environment | {"HF_HUB_DISABLE_XET": 1, "HF_HUB_OFFLINE": 0}).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    for name, value in {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hf" / "hub"),
        "HF_TOKEN_PATH": str(tmp_path / "hf" / "token"),
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_OFFLINE": False,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(import_module("huggingface_hub.hf_api").api, "endpoint", server.url)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None)

    send = httpx.HTTPTransport.handle_request

    def send_to_loopback_only(transport, request):
        if request.url.host != "127.0.0.1":
            pytest.fail(f"a request was about to leave this machine: {request.url}")
        return send(transport, request)

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", send_to_loopback_only)
    yield server
    server.shutdown()
    server.server_close()
