"""A model's files, without importing torch or Transformers."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from tempfile import TemporaryDirectory

from safetensors import SafetensorError
from xxhash import xxh3_128

from tea_qa.corpus.formats import HUB_NAME
from tea_qa.errors import UserError

CONFIG_FILE = "config.json"
ONNX_FILE = "model.onnx"
# The files that determine the answers. A run directory also holds results, and perhaps the user's files.
MODEL_FILE_PATTERNS = (
    *(CONFIG_FILE, "*.safetensors*", "pytorch_model*", f"{ONNX_FILE}*"),
    *("*token*.json", "*.model", "vocab.*", "merges.txt"),
)


def digest_model(name: str | Path) -> str:
    """Changes with the weights, the settings or the tokenizer. For a model on the Hub, it is the commit."""
    with report_load_errors(name):
        if not Path(name).is_dir():
            from huggingface_hub import hf_hub_download

            return Path(hf_hub_download(str(name), CONFIG_FILE)).parent.name
        digest = xxh3_128()
        for path in sorted(path for pattern in MODEL_FILE_PATTERNS for path in Path(name).glob(pattern)):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, xxh3_128).digest())
        return digest.hexdigest()


@contextmanager
def write_model_directory(directory: Path) -> Iterator[Path]:
    """Yield a temporary directory, whose files move to `directory` only if the block raises no exception."""
    directory.mkdir(parents=True, exist_ok=True)
    # Inside it, because `directory` may be a mount point or the working directory.
    with TemporaryDirectory(prefix=".partial-", dir=directory) as temporary_directory:
        yield Path(temporary_directory)
        # The config comes last, so that its presence marks a complete model.
        for path in sorted(Path(temporary_directory).iterdir(), key=lambda path: path.name == CONFIG_FILE):
            path.rename(directory / path.name)


@contextmanager
def report_load_errors(name: str | Path) -> Iterator[None]:
    is_directory = Path(name).is_dir()
    if not is_directory and not HUB_NAME.fullmatch(str(name)):
        raise UserError(f"there is no model directory {name}")
    try:
        yield
    except (OSError, ValueError, SafetensorError, UnpicklingError) as error:
        source = "" if is_directory else ", which is not a local directory, from the Hub"
        raise UserError(f"cannot load the model {name}{source}: {error}") from error
