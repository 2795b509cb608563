"""Device, precision, threads and processes."""

import ctypes
import os
import platform
import shutil
import subprocess
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch
from torch import distributed

from tea_qa.errors import UserError
from tea_qa.models.onnx_model import count_usable_cores

DTYPES = {"no": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# oneDNN keeps a compiled kernel and its buffers for each matrix shape: at its default of 1,024, gigabytes.
# It reads these variables at the first product.
os.environ.setdefault("LRU_CACHE_CAPACITY", "256")
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "256")

Result = TypeVar("Result")


def get_default_device() -> torch.device:
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if device.type == "cuda" and torch.version.cuda:
        # torch calls a GPU available even if it has no kernels for it, as CUDA 13 has none for a V100.
        oldest = min(int("".join(filter(str.isdigit, name))) for name in torch.cuda.get_arch_list())
        if torch.cuda.get_device_capability() < divmod(oldest, 10):
            return torch.device("cpu")
    return device


def describe_unusable_gpu() -> str | None:
    """The cause and the cure, if the machine has an NVIDIA GPU that torch cannot use."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if is_hidden or get_default_device().type != "cpu" or not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    gpu = subprocess.run(query, capture_output=True, text=True).stdout.partition("\n")[0]
    return (
        f"torch {torch.__version__} cannot use this machine's GPU ({gpu}), so this runs on the CPU, which is "
        "far slower. Install a CUDA build of torch that supports the GPU and its driver: CUDA 13 needs "
        "driver 580 and does not support a V100 or older. For those, and for older drivers: "
        "pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/cu126"
    )


def get_default_precision(device: torch.device) -> str:
    """The 16-bit format that the device computes natively, by accelerate's name for it, or "no"."""
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return "bf16" if major >= 8 else "fp16" if major == 7 else "no"
    features = torch.cpu.get_capabilities()
    # Emulated bf16 is slower than fp32.
    is_native = device.type == "cpu" and (features.get("avx512_bf16") or features.get("amx_bf16"))
    return "bf16" if is_native else "no"


def copy_to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy without making the host wait for a GPU."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def restore_thread_count() -> None:
    """torchrun and `accelerate launch` set OMP_NUM_THREADS=1, the latter even for one process on a CPU."""
    has_launcher = "ACCELERATE_DYNAMO_BACKEND" in os.environ or "LOCAL_WORLD_SIZE" in os.environ
    if has_launcher and os.environ.get("OMP_NUM_THREADS") == "1":
        torch.set_num_threads(count_usable_cores())


def retain_freed_memory() -> None:
    """Stop glibc from returning memory after each step, which costs page faults in the next."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)


@cache
def _get_long_timeout_group() -> Any:
    # Translating a corpus takes longer than the timeout that guards training steps.
    return distributed.new_group(backend="gloo", timeout=timedelta(days=30))


def run_on_main_process(function: Callable[[], Result]) -> Result:
    """Every process gets the main process's result, or its error."""
    if not distributed.is_initialized():
        return function()
    group = _get_long_timeout_group()
    outcome: list[Any] = [None]
    if distributed.get_rank() == 0:
        try:
            outcome[0] = function()
        except (UserError, OSError) as error:
            outcome[0] = error
    distributed.broadcast_object_list(outcome, src=0, group=group)
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]
