"""Read the training flags from YAML files and the command line. Later values win."""

import argparse
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import fields, make_dataclass
from difflib import get_close_matches
from itertools import chain
from pathlib import Path
from typing import Any, NoReturn

import yaml
from transformers import HfArgumentParser
from transformers.hf_argparser import string_to_bool

from tea_qa.errors import UserError
from tea_qa.training.arguments import SUPPORTED_FLAGS, TEATrainingArguments
from tea_qa.training.method import MethodArguments, load_method_class

CONFIG_DIRECTORY = Path(__file__).parents[1] / "configs"
NULLS = ("~", "null")
HELP_CONFIG = "YAML files of flags, or the names of recipes in the package, such as demo"


def resolve_config_path(name: str) -> Path:
    """A file, else a recipe in the package: `demo`, `ablations/top` or `configs/demo.yaml`."""
    recipe = CONFIG_DIRECTORY / f"{name.removeprefix('configs/').removesuffix('.yaml')}.yaml"
    if Path(name).exists() and not Path(name).is_dir():
        return Path(name)
    if recipe.is_file():
        return recipe
    recipes = ", ".join(sorted(path.stem for path in CONFIG_DIRECTORY.glob("*.yaml")))
    raise UserError(f"--config {name} is neither a file nor one of the recipes {recipes}")


class _ConfigLoader(yaml.BaseLoader):
    """Values stay text, because YAML's own types would read `no`, which is also Norwegian, as false."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        for key, count in Counter(str(key.value).replace("-", "_") for key, _ in node.value).items():
            if count > 1:
                raise yaml.YAMLError(f"the key {key!r} occurs {count} times. Keep one.")
        return super().construct_mapping(node, deep)


def read_config_file(path: Path) -> dict[str, Any]:
    try:
        settings = yaml.load(path.read_bytes(), _ConfigLoader) or {}
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(settings, dict):
        raise UserError(f"{path} must hold lines of the form `flag: value`")
    return {key.replace("-", "_"): value for key, value in settings.items()}


def parse_arguments(
    argv: Sequence[str],
    groups: Sequence[Any],
    description: str | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> argparse.Namespace:
    """The method's flags and those of the dataclasses in `groups`. `config` holds the files' paths.

    `overrides` are like a file's settings, but win over `argv`. A table's row sets what it varies with them.
    """
    # The method is read first, as it brings its own flags.
    first_parser = _Parser([], None, add_help=False)
    first_parser.add_argument("--method")
    first_values, _ = first_parser.parse_known_args(argv)
    files = {path: read_config_file(path) for path in first_values.config}
    overrides = overrides or {}
    names = [settings.get("method") for settings in (overrides, vars(first_values), *files.values())]
    classes = {load_method_class(str(name)).arguments_class for name in names if name and name not in NULLS}
    # A subclass must precede its base.
    bases = tuple(sorted(classes | {MethodArguments}, key=lambda cls: -len(cls.__mro__)))
    parser = _Parser([make_dataclass("Arguments", [], bases=bases), *groups], description)

    # A file becomes flags, so that its values are converted and validated just as typed ones are.
    file_flags: dict[str, list[str]] = {}
    for path, settings in files.items():
        file_flags |= parser.convert_to_flags(path, settings)
    values, unknown = parser.parse_known_args([*chain(*file_flags.values()), *argv])
    if unknown:
        raise UserError(f"unknown flag {unknown[0]}{parser.suggest_flag(unknown[0])}")
    overridden = parser.parse_args([*chain(*parser.convert_to_flags("overrides", overrides).values())])
    vars(values).update({name: getattr(overridden, name) for name in overrides})
    return values


def build_dataclass(group: Any, values: argparse.Namespace) -> Any:
    names = {field.name for field in fields(group)}
    try:
        return group(**{name: value for name, value in vars(values).items() if name in names})
    except ValueError as error:  # From Transformers' own validation.
        raise UserError(str(error)) from error


class _Parser(HfArgumentParser):
    def __init__(self, groups: Sequence[Any], description: str | None, **options: Any) -> None:
        super().__init__(
            groups, description=description, formatter_class=_HelpFormatter, allow_abbrev=False, **options
        )
        self.prog, self.usage = "tea-qa train", "%(prog)s [--config FILE ...] [FLAGS]"
        self.add_argument(
            "--config", nargs="+", action="extend", type=resolve_config_path, default=[], help=HELP_CONFIG
        )
        unsupported = {field.name for field in fields(TEATrainingArguments)} - SUPPORTED_FLAGS
        for action in self._actions:
            if action.dest in unsupported:
                action.help = action.default = argparse.SUPPRESS
            if action.type is string_to_bool:  # HfArgumentParser requires a value where the default is None.
                action.nargs, action.const = "?", True

    def error(self, message: str) -> NoReturn:
        raise UserError(message)

    def convert_to_flags(self, path: Path | str, settings: Mapping[str, Any]) -> dict[str, list[str]]:
        """The command-line words for each key. `null` has none, which undoes an earlier file's value."""
        words = {}
        for key, value in settings.items():
            if f"--{key}" not in self._option_string_actions or key == "config":
                raise UserError(f"{path}: unknown key {key!r}{self.suggest_flag(key)}")
            if isinstance(value, list):
                words[key] = [f"--{key}", *map(str, value)]
            elif value in NULLS:
                words[key] = []
            elif value:
                words[key] = [f"--{key}={json.dumps(value) if isinstance(value, dict) else value}"]
        try:
            _, extra = self.parse_known_args(list(chain(*words.values())))
        except UserError as error:
            raise UserError(f"{path}: {error}") from error
        if extra:
            raise UserError(f"{path}: {extra[0]!r} is in a list for a flag that takes one value")
        return words

    def suggest_flag(self, typed: str) -> str:
        known = {action.dest for action in self._actions if action.help != argparse.SUPPRESS}
        matches = get_close_matches(typed.lstrip("-").partition("=")[0], known, n=1)
        return f"; did you mean {matches[0]}?" if matches else "; --help lists the flags"


class _HelpFormatter(argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        has_default = action.default not in (None, False, [], argparse.SUPPRESS)
        return f"{action.help} (default: %(default)s)" if has_default else action.help or ""

    def _format_action_invocation(self, action: argparse.Action) -> str:
        # Without each flag's hyphenated alias.
        name = next(option for option in action.option_strings if option.startswith("--"))
        return f"{name} {self._format_args(action, 'VALUE')}".strip()
