import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import yaml

from experiments.__main__ import main
from tea_qa.corpus.example import Example, Span
from tea_qa.corpus.writing import write_corpus
from tea_qa.training.trainer import TEATrainer


@pytest.fixture
def root(tmp_path):
    return tmp_path / "runs"


@pytest.fixture
def base(tiny_checkpoint, tiny_data, tmp_path, root):
    """A user's base configuration. Its Russian rows share their ids with the English ones."""
    settings = {
        "model_name_or_path": str(tiny_checkpoint),
        "data_dir": str(tiny_data),
        "output_dir": str(root),
        "train_file": "en.json",
        "translated_files": ["ru=ru.json"],
        "backtranslation_file": "pairs.jsonl",
        "eval_files": ["en=test.en.json", "ru=test.ru.json"],
        "translator": "apertium",
        "alignment_model": str(tiny_checkpoint),
        "min_answer_confidence": 0,
        "max_seq_length": 48,
        "doc_stride": 8,
        "global_batch_size": 8,
        "max_steps": 2,
        "learning_rate": 1e-3,
        "logging_steps": 1,
        "save_steps": 1,
        "use_cpu": True,
        "mixed_precision": "no",
        "disable_tqdm": True,
    }
    path = tmp_path / "tiny.yaml"
    path.write_text(yaml.safe_dump(settings))
    return path


@pytest.fixture
def run_make(base):
    """Returns Make's output. With no INSTALLED to depend on, Make leaves the environment as it is."""

    def run(*arguments, **variables):
        variables |= {"INSTALLED": "", "BIN": Path(sys.executable).parent, "BASE": base}
        # An outer `make test FLAGS=...` would pass its variables down.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")}
        process = subprocess.run(
            ["make", *arguments, *(f"{name}={value}" for name, value in variables.items())],
            cwd=tiny.ROOT,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=300,
        )
        assert process.returncode == 0, process.stdout
        return process.stdout

    return run


@pytest.fixture
def run_target(run_make):
    """Runs the Makefile's command for a target in this process, which saves the imports of a new one."""

    def run(target, *flags, **variables):
        words = shlex.split(run_make("--dry-run", target, FLAGS=shlex.join(map(str, flags)), **variables))
        main(words[words.index("experiments") + 1 :])

    return run


@pytest.fixture
def interrupt_training(monkeypatch):
    """Interrupts once, at the given step. The returned list collects each step's (method, global_step)."""

    def install(step_number):
        training_step, steps = TEATrainer.training_step, []

        def run_step(trainer, *args, **kwargs):
            steps.append((trainer.method.arguments.method, trainer.state.global_step))
            if len(steps) == step_number:
                raise KeyboardInterrupt
            return training_step(trainer, *args, **kwargs)

        monkeypatch.setattr(TEATrainer, "training_step", run_step)
        return steps

    return install


@pytest.fixture
def spanish(tmp_path):
    """Model-written: `es.json` to train on, and other questions in `test.es.json`."""
    for name, subject, cities in [
        ("es.json", "hermano", ["Madrid", "Sevilla", "Bilbao"]),
        ("test.es.json", "abuelo", ["Granada", "Toledo", "Murcia"]),
    ]:
        examples = []
        for city in cities:
            context = f"Mi {subject} se fue a vivir a {city} hace dos años. Allí trabaja en una librería."
            answers = (Span(city, context.index(city)),)
            examples.append(Example(city, "es", f"¿Dónde vive mi {subject}?", context, answers))
        write_corpus(tmp_path / name, examples)
    return tmp_path / "es.json", tmp_path / "test.es.json"
