"""Interrupt or kill a run, and run it in child processes."""

import gc
import multiprocessing
import os
import pkgutil
import signal
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch

from tea_qa.training.trainer import TEATrainer

# Children are forked from a server that has done the imports, which take longer than a tiny run.
FORK_SERVER = multiprocessing.get_context("forkserver")
FORK_SERVER.set_forkserver_preload(["run_tea_qa", "training.faults"])
TIMEOUT_SECONDS = 300


def run_in_children(flags, process_count=1, kill_after=None, **environment):
    """Return the output of all ranks. `kill_after` is (class, method name, call count)."""
    if process_count > 1:
        environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": tiny.find_free_port()}
        environment |= {"WORLD_SIZE": process_count, "LOCAL_WORLD_SIZE": process_count}
    with tempfile.TemporaryDirectory() as directory:
        children = []
        for rank in range(process_count):
            ranks = {"RANK": rank, "LOCAL_RANK": rank} if process_count > 1 else {}
            arguments = (flags, kill_after, {**os.environ, **environment, **ranks}, Path(directory))
            children.append(FORK_SERVER.Process(target=_run_child, args=arguments))
            children[-1].start()
        for child in children:
            child.join(TIMEOUT_SECONDS)
            child.kill()
        output = SimpleNamespace(**{path.name: path.read_text() for path in Path(directory).iterdir()})
    assert {child.exitcode for child in children} == {-signal.SIGKILL if kill_after else 0}, output
    return output


def _run_child(flags, kill_after, environment, output_directory):
    gc.freeze()
    os.environ.clear()
    os.environ.update({name: str(value) for name, value in environment.items()})
    for name in ("stdout", "stderr"):
        with (output_directory / name).open("a") as file:
            os.dup2(file.fileno(), getattr(sys, name).fileno())
    if kill_after:
        _kill_after_call(*kill_after)
    tiny.run_training(*flags)


def _kill_after_call(owner_name, method_name, call_count):
    owner, calls = pkgutil.resolve_name(owner_name), []
    method = getattr(owner, method_name)

    def call_and_kill(*args, **kwargs):
        result = method(*args, **kwargs)
        calls.append(None)
        if len(calls) == call_count:
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    setattr(owner, method_name, call_and_kill)


def inject_fault(monkeypatch, step_number, raise_fault):
    training_step, calls = TEATrainer.training_step, []

    def run_step(*args):
        calls.append(None)
        return raise_fault() if len(calls) == step_number else training_step(*args)

    monkeypatch.setattr(TEATrainer, "training_step", run_step)


def run_until_interrupt(flags, step_number):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        inject_fault(patch, step_number, lambda: signal.default_int_handler(signal.SIGINT, None))
        tiny.run_training(*flags)


def assert_same_weights(directory, expected_directory, tolerance=0):
    actual, expected = tiny.load_weights(directory), tiny.load_weights(expected_directory)
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def read_updates(directory):
    return [entry for entry in tiny.read_json(directory / "log.json") if "loss" in entry]
