"""A real OpenAI-compatible server, with a model so small that its replies test the checks."""

import json
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

from data_prep.translation import llm, retries
from data_prep.translation.corpora import TranslatorArguments, translate_to_pairs
from tea_qa.corpus.example import Example
from tea_qa.errors import UserError

pytestmark = pytest.mark.skipif(not shutil.which("llama-server"), reason="install llama.cpp")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEY = "made-up-key-123"


def convert_to_gguf(directory, path):
    """llama.cpp's packages lack its conversion script."""
    import gguf

    config = json.loads((directory / "config.json").read_text())
    vocabulary = json.loads((directory / "tokenizer.json").read_text(encoding="utf-8"))
    special_ids = {token["id"] for token in vocabulary["added_tokens"]}
    tokens = sorted(vocabulary["model"]["vocab"], key=vocabulary["model"]["vocab"].get)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    types = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
    writer.add_token_types([types[index in special_ids] for index in range(len(tokens))])
    gguf.SpecialVocab(directory, load_merges=True).add_to_gguf(writer, quiet=True)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for name, tensor in load_file(directory / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates adjacent dimensions.
            tensor = tensor.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)
        converted = tensor.half() if tensor.ndim == 2 else tensor.float()
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), converted.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture
def base_url(tmp_path, monkeypatch):
    """The server is still loading its model, which the translator's retries wait for."""
    model_path = tmp_path / "model.gguf"
    patterns = ["config.json", "tokenizer*.json", "model.safetensors"]
    convert_to_gguf(Path(snapshot_download(MODEL, allow_patterns=patterns)), model_path)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(retries, "INITIAL_BACKOFF_SECONDS", 0.5)
    flags = f"--port {port} --api-key {KEY} --threads 1 --parallel 1 --ctx-size 256 --no-warmup --log-disable"
    with subprocess.Popen(["llama-server", "--model", model_path, *flags.split()]) as process:
        yield f"http://127.0.0.1:{port}/v1"
        process.terminate()
    model_path.unlink()


def test_real_errors_and_bad_replies_are_recognized(base_url, monkeypatch):
    arguments = TranslatorArguments(
        translator="openai", translation_base_url=base_url, translation_model=["smol"]
    )
    examples = [
        Example("short", "en", "When did the bridge open?", "The bridge opened in 1931."),
        Example("long", "en", "?", "Gate " + " ".join(map(str, range(1000, 1090)))),
    ]
    monkeypatch.setenv("OPENAI_API_KEY", "another-key")
    with pytest.raises(UserError, match="rejected the API key"):
        translate_to_pairs(examples, "fr", arguments)

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setattr(llm, "EXTRA_REPLY_TOKENS", 0)  # Each token takes a tenth of a second.
    short, long = translate_to_pairs(examples, "fr", arguments)
    assert short.drop_reason in ("translation not numbered like its input", "translation cut off")
    assert "rejected by the server as too long" in long.drop_reason
