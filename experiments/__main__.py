"""Reproduce a table or figure of the paper. Flags that are not listed here go to every run.

python -m experiments table1 --base cpu_study --seeds 1 2 3
python -m experiments baselines --base demo --method my_module:MyMethod     adds a row
accelerate launch --multi_gpu -m experiments ablations --base paper --learning_rate 3e-5
"""

import argparse
import re
import shlex
import sys
from dataclasses import replace

from data_prep.plan import DataArguments, DataPlan
from experiments.figures import make_figure1, make_figure2
from experiments.study import Study, Variant, print_once
from run_tea_qa import read_arguments
from tea_qa.corpus.languages import normalize_language_code
from tea_qa.errors import UserError, exit_on_user_error
from tea_qa.training.command_line import build_dataclass

STT, FILTER, TAG, TST, GRL, TEA = (
    Variant(name, f"methods/{name}") for name in ("stt", "filter", "tag", "tst", "grl", "tea")
)
ABLATIONS = ("stt_backtranslations", "stt_parameters", "top", "mlp", "mse")
PAPER_PIVOTS = ("de", "gd", "ko", "zh")


def get_pivot_variants(study: Study, options: argparse.Namespace) -> list[Variant]:
    """Table 3, and Appendix D on the first pivot if the user names a second translator."""
    pivots = list(dict.fromkeys(map(normalize_language_code, options.pivots or PAPER_PIVOTS)))
    data = build_dataclass(DataArguments, study.values)
    # With ready pairs, the base config's TEA run is none of these rows.
    plan = DataPlan(
        replace(data, backtranslation_file=None), translations=True, pairs=not data.backtranslation_file
    )
    variants = [
        TEA if pivot == plan.pivot else Variant(f"tea-via-{pivot}", "analysis/pivot", {"pivot": pivot})
        for pivot in pivots
    ]
    if not options.second_translator:
        print_once("For Appendix D, name a second translator, as in SECOND_TRANSLATOR=google.")
        return variants
    if plan.languages_to_translate:
        raise UserError(
            "a second translator must change the back-translations alone, but it would also make the "
            f"{', '.join(plan.languages_to_translate)} training data. Make that once with "
            "`tea-qa translate`, and give it as --translated_files"
        )
    if options.second_translator == study.values.translator:
        raise UserError(f"SECOND_TRANSLATOR must differ from the first, which is {options.second_translator}")
    # The translator's name may be followed by its flags.
    second, defaults = (
        vars(read_arguments(argv)) for argv in (["--translator", *shlex.split(options.second_translator)], [])
    )
    settings = {
        name: value for name, value in second.items() if name == "translator" or value != defaults[name]
    }
    name = f"tea-via-{pivots[0]}-{_to_directory_name(options.second_translator)}"
    return [*variants, Variant(name, "analysis/second_translator", settings | {"pivot": pivots[0]})]


def get_encoder_variants(study: Study, options: argparse.Namespace) -> list[Variant]:
    """Table 4: STT on the base config's encoder, and on each of the others."""
    own = study.values.model_name_or_path
    others = [name for name in dict.fromkeys(options.encoders) if name != own]
    if not others:
        raise UserError(f'name the checkpoints to compare with {own}, as in ENCODERS="NAME DIRECTORY"')
    return [
        STT,
        *(Variant(f"stt-{_to_directory_name(n)}", STT.config, {"model_name_or_path": n}) for n in others),
    ]


def _to_directory_name(text: str) -> str:
    """A path is cut to its last two parts, which is the length of a Hub name."""
    words = ("-".join(word.rstrip("/").split("/")[-2:]) for word in text.split())
    return re.sub(r"\W+", "-", " ".join(words)).strip("-")


TABLES = {
    "baselines": lambda *_: [STT, TAG, TST, GRL],
    "table1": lambda *_: [STT, FILTER, TAG, TST, GRL, TEA],
    "ablations": lambda *_: [STT, *(Variant(name, f"ablations/{name}") for name in ABLATIONS), TEA],
    "pivots": get_pivot_variants,
    "table4": get_encoder_variants,
}
FIGURES = {"figure1": make_figure1, "figure2": make_figure2}


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m experiments",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("target", choices=[*TABLES, *FIGURES])
    parser.add_argument("--base", nargs="*", default=[], help="paper, cpu_study, demo or YAML files")
    parser.add_argument("--seeds", nargs="*", default=[], type=int, help="by default the base's one seed")
    parser.add_argument("--pivots", nargs="*", default=[], help="for pivots; by default de gd ko zh")
    parser.add_argument("--second_translator", default="", help="for pivots: adds the run of Appendix D")
    parser.add_argument("--encoders", nargs="*", default=[], help="for table4: Hub names or directories")
    parser.add_argument("--langs", nargs="*", default=[], help="for the figures: their languages")
    options, flags = parser.parse_known_args(argv)
    study = Study([*(f"--config={base}" for base in options.base), *flags], options.seeds)
    if options.target in FIGURES:
        return FIGURES[options.target](study, options.langs)

    variants = TABLES[options.target](study, options)
    method = study.values.method
    # A method that no row has, such as the user's own, gets a row.
    if "method" in study.typed_flags and method not in (variant.name for variant in variants):
        variants.append(Variant(_to_directory_name(method), STT.config, {"method": method}))
    study.validate_flags([variant.get_overrides().keys() - {"method"} for variant in variants])
    study.write_report(options.target, study.run(variants))


if __name__ == "__main__":
    with exit_on_user_error():
        main(sys.argv[1:])
