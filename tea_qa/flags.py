"""Command-line flags that several commands share."""

from argparse import ArgumentParser
from dataclasses import field
from pathlib import Path
from typing import Any

from tea_qa.storage import get_default_data_directory


def flag(default: Any, help: str, **options: Any) -> Any:
    return field(default=default, metadata={"help": help, **options})


def add_corpus_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--source_lang",
        default="en",
        metavar="LANG",
        help="the language of rows that name none, which averages leave out (default: en)",
    )
    parser.add_argument(
        "--data_dir",
        type=Path,
        default=get_default_data_directory(),
        metavar="DIR",
        help="where to look for a data file that is not in the working directory",
    )
