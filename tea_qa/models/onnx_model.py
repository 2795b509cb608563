"""Load and run an ONNX export. This imports neither torch nor Transformers, unless it converts a model."""

import json
import logging
import os
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import psutil
from filelock import FileLock
from tokenizers import Tokenizer

from tea_qa.errors import UserError, escape_control_characters, require_extra
from tea_qa.models.files import (
    CONFIG_FILE,
    ONNX_FILE,
    digest_model,
    report_load_errors,
    write_model_directory,
)
from tea_qa.storage import get_cache_directory
from tea_qa.windows import Window

# Part of a cached conversion's name. Increase it with any change to what onnx_export.py writes.
CONVERSION_VERSION = 1
# With this many windows for each core, a thread for each window beats all threads on one window at a time.
MIN_WINDOWS_PER_CORE = 4

# ONNX Runtime sends usage data to Microsoft, unless this is set when it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


class OnnxModel:
    """Runs each window alone: nothing is padded, and its int8 logits do not depend on the other windows."""

    device = "cpu"

    def __init__(self, directory: Path) -> None:
        self.path = directory / ONNX_FILE
        self.config = SimpleNamespace(**json.loads((directory / CONFIG_FILE).read_bytes()))
        self.thread_count = get_thread_count()
        self.get_session = cache(partial(create_session, self.path))
        self.get_session(self.thread_count)

    def compute_logits(self, windows: Sequence[Window]) -> np.ndarray:
        """(2, tokens) logits of the concatenated windows."""
        if self.thread_count == 1 or len(windows) < MIN_WINDOWS_PER_CORE * self.thread_count:
            return np.hstack([_run_window(self.get_session(self.thread_count), window) for window in windows])
        with ThreadPoolExecutor(self.thread_count) as pool:
            return np.hstack(list(pool.map(partial(_run_window, self.get_session(1)), windows)))


def _run_window(session: Any, window: Window) -> np.ndarray:
    input_ids = window.input_ids[None].astype(np.int64)
    inputs = {"input_ids": input_ids, "attention_mask": np.ones_like(input_ids)}
    if window.token_type_ids is not None:
        inputs["token_type_ids"] = window.token_type_ids[None].astype(np.int64)
    return np.concatenate(session.run(None, inputs))


def create_session(path: Path, thread_count: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    # The fused kernel is not vectorised, and takes six times as long as an addition and a LayerNorm.
    return onnxruntime.InferenceSession(
        path, options, providers=["CPUExecutionProvider"], disabled_optimizers=["SkipLayerNormFusion"]
    )


def get_thread_count() -> int:
    """OMP_NUM_THREADS, which torch also obeys, or else the number of usable cores."""
    requested = os.environ.get("OMP_NUM_THREADS", "")
    return (int(requested) if requested.isdecimal() else 0) or count_usable_cores()


def count_usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(psutil.cpu_count(logical=False) or 1, allowed or 1)


def is_onnx_export(name: str | Path) -> bool:
    """Another tool's export has no such key, and its directory may hold a usable checkpoint too."""
    config_path = Path(name, CONFIG_FILE)
    return config_path.is_file() and b'"onnx_precision"' in config_path.read_bytes()


def load_onnx_model(name: str | Path, device: Any, precision: str | None) -> tuple[OnnxModel, Any]:
    """An export, or else the checkpoint converted to int8, with the tokenizer that `Windower` needs."""
    if device is not None and str(device) != "cpu":
        raise UserError(f"int8 and ONNX models run on the CPU, got device {str(device)!r}")
    with require_extra("onnx"):
        import_module("onnxruntime")
    directory = Path(name) if is_onnx_export(name) else _convert_to_int8(name)
    with report_load_errors(directory):
        try:
            model = OnnxModel(directory)
            backend = Tokenizer.from_file(str(directory / "tokenizer.json"))
        except Exception as error:  # Both libraries raise direct subclasses of Exception.
            raise OSError(f"{error}. Delete the directory, and convert the model again.") from error
    if precision not in (None, model.config.onnx_precision):
        raise UserError(
            f"{name} was exported in {model.config.onnx_precision}, got precision {precision}. "
            "Omit the precision, or load the model that it was exported from."
        )
    return model, SimpleNamespace(backend_tokenizer=backend, **model.config.tokenizer)


def _convert_to_int8(name: str | Path) -> Path:
    directory = get_cache_directory() / "int8" / f"{digest_model(name)}-v{CONVERSION_VERSION}"
    if not is_onnx_export(directory):
        notice = f"Converting {name} to int8. Later commands reuse {directory}."
        logging.getLogger(__name__).warning(escape_control_characters(notice))
        from tea_qa.models.onnx_export import write_onnx_model

        with FileLock(f"{directory}.lock"):
            if not is_onnx_export(directory):
                shutil.rmtree(directory, ignore_errors=True)  # A killed conversion's files.
                with write_model_directory(directory) as temporary_directory:
                    write_onnx_model(name, "int8", temporary_directory)
    return directory
