"""Write a model that needs no code of tea-qa, with its tokenizer, window settings and calibration.

tea-qa export --model runs/tea-seed42 --format transformers --output_dir models/stock
tea-qa export --model runs/tea-seed42 --format onnx --precision int8 --output_dir models/int8
"""

import argparse
from pathlib import Path

from tea_qa.errors import UserError, escape_control_characters
from tea_qa.models.files import write_model_directory


def main(argv: list[str]) -> None:
    args = _create_parser().parse_args(argv)
    if args.precision == "int8" and args.format != "onnx":
        raise UserError("--precision int8 needs --format onnx")
    if args.output_dir.exists() and (not args.output_dir.is_dir() or any(args.output_dir.iterdir())):
        raise UserError(f"--output_dir {args.output_dir} exists. Name a new or an empty directory.")
    # Imported late, so that --help and a mistyped flag do not wait for torch.
    from tea_qa.models.inference import load_trained_model
    from tea_qa.models.loading import convert_to_stock_model, save_model
    from tea_qa.models.onnx_export import write_onnx_model

    with write_model_directory(args.output_dir) as directory:
        if args.format == "onnx":
            write_onnx_model(args.model, args.precision, directory)
        else:
            model, tokenizer = load_trained_model(args.model)
            save_model(convert_to_stock_model(model), tokenizer, directory)
    print(f"Wrote {escape_control_characters(args.output_dir)}")


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tea-qa export", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", required=True, metavar="DIR", help="a trained model's directory, or its name on the Hub")
    add("--format", choices=("transformers", "onnx"), default="transformers", help="default: transformers")
    add("--precision", choices=("fp32", "int8"), default="fp32", help="int8 is for ONNX (default: fp32)")
    add("--output_dir", type=Path, required=True, metavar="DIR", help="a new or an empty directory")
    return parser
