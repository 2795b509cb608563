"""A set of runs: the base configs, then the user's flags, then the settings that each run varies."""

import gc
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from accelerate import PartialState

from run_tea_qa import Experiment, read_arguments, run_experiment
from tea_qa.errors import NotApplicable, UserError
from tea_qa.models.hardware import run_on_main_process
from tea_qa.report import command as report
from tea_qa.training.command_line import read_config_file, resolve_config_path


@dataclass(frozen=True)
class Variant:
    """One row of a table. Targets that give a variant the same name share its runs."""

    name: str
    # A recipe in configs/, and settings that only the target knows.
    config: str
    settings: dict[str, Any] = field(default_factory=dict)

    def get_overrides(self) -> dict[str, Any]:
        return read_config_file(resolve_config_path(self.config)) | self.settings


class Study:
    """`argv` is the part of `run_tea_qa.py`'s command line that all runs share."""

    def __init__(self, argv: Sequence[str], seeds: Sequence[int]) -> None:
        self.argv = argv
        self.typed_flags = {word[2:].partition("=")[0].replace("-", "_") for word in argv if word[:2] == "--"}
        self.values = read_arguments(argv, {"output_dir": "null"})
        if self.values.push_to_hub:
            raise UserError("a target makes several models: upload one of them with `tea-qa push`")
        if seeds and "seed" in self.typed_flags:
            raise UserError("give SEEDS or --seed, not both")
        self.seeds = list(dict.fromkeys(seeds)) or [self.values.seed]
        # --output_dir names the directory that holds all runs. By default, the one that holds a single run.
        default, given = Path(self.values.output_dir), Path(read_arguments(argv).output_dir)
        self.root = default.parent if given == default else given

    def get_directory(self, variant: Variant, seed: int) -> Path:
        return self.root / f"{variant.name}-seed{seed}"

    def create_experiment(self, variant: Variant, seed: int) -> Experiment:
        own = {"seed": str(seed), "output_dir": str(self.get_directory(variant, seed))}
        values = read_arguments(self.argv, variant.get_overrides() | own)
        values.run_name = values.run_name or f"{variant.name}-seed{seed}"
        return Experiment(values)

    def validate_flags(self, varied_names: Sequence[Iterable[str]]) -> None:
        if overridden := self.typed_flags.intersection(*varied_names):
            raise UserError(
                f"this target sets --{min(overridden)} for each of its runs: remove it from FLAGS"
            )

    def run(self, variants: Sequence[Variant]) -> list[Path]:
        """The directories of the finished runs. Each seed is completed before the next begins."""
        # So that an error in the last run does not appear only after hours of the others.
        skipped = {}
        for variant in variants:
            try:
                for seed in self.seeds:
                    run_on_main_process(self.create_experiment(variant, seed).validate)
            except NotApplicable as error:
                skipped[variant.name] = error
        runs, directories = [(variant, seed) for seed in self.seeds for variant in variants], []
        for number, (variant, seed) in enumerate(runs, 1):
            if variant.name in skipped:
                continue
            print_once(f"\n=== {variant.name}, seed {seed} (run {number} of {len(runs)})")
            try:
                run_experiment(self.create_experiment(variant, seed))
                directories.append(self.get_directory(variant, seed))
            except NotApplicable as error:
                skipped[variant.name] = error
            # A Trainer has reference cycles, so its model would stay on the device through the next run.
            gc.collect()
        for name, reason in skipped.items():
            print_once(f"\nSkipped {name}: {reason}")
        return directories

    def write_report(self, target: str, directories: Sequence[Path], *flags: str) -> None:
        print_once("")
        argv = [*map(str, directories), "--output_dir", str(self.root / "reports" / target), *flags]
        run_on_main_process(lambda: report.main(argv))


def print_once(text: str) -> None:
    if PartialState().is_main_process:
        print(text, flush=True)
