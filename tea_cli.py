"""The `tea-qa` command. It only dispatches, and imports a command's module once it is chosen."""

import argparse
import sys
from importlib.metadata import version
from pkgutil import resolve_name

from tea_qa.errors import exit_on_user_error

# Each function takes the command's arguments as a list of strings.
COMMANDS = {
    "train": ("run_tea_qa:main", "train a model and score it"),
    "predict": ("tea_qa.predict:main", "answer a question, or a file of them"),
    "evaluate": ("tea_qa.evaluate:main", "score a model or a predictions file"),
    "check": ("tea_qa.corpus.validation:run_check", "show what is read from a file, repaired and left out"),
    "download": ("data_prep.datasets:run_download", "get TyDiQA, its translations and XQuAD"),
    "translate": ("data_prep.commands:run_translate", "turn labelled data into data for other languages"),
    "backtranslate": ("data_prep.commands:run_backtranslate", "translate data to a pivot language and back"),
    "project": ("data_prep.commands:run_project", "find the answers in a ready translation"),
    "report": ("tea_qa.report.command:main", "make the paper's tables and plots from run directories"),
    "export": ("tea_qa.export:main", "write a stock Transformers or ONNX model"),
    "serve": ("tea_qa.serve:main", "answer questions on a web page and at a JSON endpoint"),
    "push": ("tea_qa.hub:main", "upload a trained model to the Hugging Face Hub"),
}


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="tea-qa",
        description="Extractive question answering for languages without labelled data.",
        epilog="`tea-qa COMMAND --help` shows a command's flags.",
    )
    parser.add_argument("--version", action="version", version=f"tea-qa {version('tea-qa')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    function, _ = COMMANDS[parser.parse_args(argv[:1]).command]
    with exit_on_user_error():
        resolve_name(function)(argv[1:])


if __name__ == "__main__":
    main()
