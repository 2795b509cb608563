"""Train an extractive question answering model with TEA, and score it in each language.

  accelerate launch run_tea_qa.py --config paper --pivot de    the paper's run
  python run_tea_qa.py --config demo --seed 1                  flags win over the file
  tea-qa train --config high_accuracy --train_file mine.json --target_langs sw te

To resume a run that was stopped, give the same command again.
"""

import argparse
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from data_prep.experiment_data import ExperimentData, load_experiment_data
from data_prep.plan import DataArguments, validate_data_arguments
from data_prep.translation.corpora import TranslatorArguments
from tea_qa.errors import UserError, escape_control_characters, exit_on_user_error
from tea_qa.hub import push_run, validate_hub_access
from tea_qa.models.hardware import describe_unusable_gpu, run_on_main_process
from tea_qa.models.loading import load_config, load_tokenizer
from tea_qa.runs import RunDirectory, create_record
from tea_qa.training.arguments import HYPERPARAMETER_NAMES, ModelArguments, TEATrainingArguments
from tea_qa.training.command_line import build_dataclass, parse_arguments
from tea_qa.training.method import digest_method_code, load_method_class
from tea_qa.training.sampling import SamplingArguments, TrainingSet, create_training_set, tokenize_examples
from tea_qa.training.stages import explain_resource_errors, remove_intermediate_files, train_in_stages
from tea_qa.training.testing import score_and_calibrate
from tea_qa.training.tracking import track_run, validate_tracking
from tea_qa.windows import Windower

ARGUMENT_GROUPS = (
    DataArguments,
    TranslatorArguments,
    ModelArguments,
    SamplingArguments,
    TEATrainingArguments,
)


def main(argv: list[str]) -> None:
    run_experiment(Experiment(read_arguments(argv)))


def run_experiment(experiment: "Experiment") -> None:
    method, args, directory = experiment.method, experiment.training, experiment.directory
    model_name = experiment.model.model_name_or_path
    with ExitStack() as cleanup, explain_resource_errors(args):
        # Reject all that can be rejected before any download or translation.
        experiment.print_once(describe_unusable_gpu())
        run_on_main_process(experiment.validate)
        run_on_main_process(directory.acquire_lock)
        cleanup.callback(directory.release_lock)

        # Data: read, download, translate and back-translate.
        data = run_on_main_process(
            lambda: load_experiment_data(experiment.data, experiment.translator, **experiment.data_needs)
        )
        record = run_on_main_process(lambda: experiment.record) | data.create_record()
        run_on_main_process(lambda: directory.validate_resume_state(record))

        if run_on_main_process(directory.is_finished):
            experiment.print_once(f"{directory.path} holds this run, finished.")
        else:
            # Windows: their sizes are fitted to the data, and stored in the model's config.
            config, tokenizer = experiment.config, experiment.tokenizer
            training_sets = experiment.create_training_sets(data)
            record["features"] = {
                "windows": sum(len(each) for each in training_sets if each),
                "sha256": " ".join(each.compute_digest() for each in training_sets if each),
            }
            run_on_main_process(lambda: directory.validate_resume_state(record))
            run_on_main_process(lambda: directory.write_record(record, args.to_dict()))
            experiment.print_once(data.format_summary(), experiment.format_summary(training_sets[0]))

            # Train, save and test.
            with track_run(args, record["settings"], directory.path):
                trainer = train_in_stages(method, model_name, config, tokenizer, *training_sets, data, args)
                predictions, results = score_and_calibrate(trainer)
            if args.should_save:
                results |= data.get_test_properties()
                directory.write_results(data.test, predictions, results, trainer.state.log_history)
                remove_intermediate_files(args)

        if args.should_save:
            print(directory.format_summary())
            if args.push_to_hub:
                url = push_run(directory.path, str(args.hub_model_id), args.hub_token, args.pushes_privately)
                print(f"Pushed to {url}")


def read_arguments(argv: Sequence[str], overrides: Mapping[str, Any] | None = None) -> argparse.Namespace:
    values = parse_arguments(argv, ARGUMENT_GROUPS, __doc__, overrides)
    recipe, method = "-".join(path.stem for path in values.config), re.sub(r"\W+", "-", values.method)
    values.output_dir = values.output_dir or str(Path("runs", recipe, f"{method}-seed{values.seed}"))
    selects_best = values.load_best_model_at_end or values.save_strategy == "best"
    if values.validation_files and values.eval_strategy == "no":
        values.eval_strategy = "epoch" if values.save_strategy == "epoch" else "steps"
    elif not values.validation_files and (
        values.eval_strategy != "no" or values.eval_on_start or selects_best
    ):
        raise UserError("evaluation during training needs --validation_files: it never sees the test files")
    return values


class Experiment:
    """One run's arguments, with the config and tokenizer as its method has set them up."""

    def __init__(self, values: argparse.Namespace) -> None:
        method_class = load_method_class(values.method)
        self.method = method_class(build_dataclass(method_class.arguments_class, values))
        self.data: DataArguments = build_dataclass(DataArguments, values)
        self.translator: TranslatorArguments = build_dataclass(TranslatorArguments, values)
        self.model: ModelArguments = build_dataclass(ModelArguments, values)
        self.sampling: SamplingArguments = build_dataclass(SamplingArguments, values)
        self.training: TEATrainingArguments = build_dataclass(TEATrainingArguments, values)
        self.directory = RunDirectory(values.output_dir)
        self.data_needs = {
            "translations": self.method.uses_translations,
            "pairs": self.method.uses_pairs,
            "sources": self.method.uses_source_sides,
        }
        self.config = load_config(self.model.model_name_or_path, self.model.max_seq_length)
        self.config.calibration = None  # A checkpoint's was fitted to its own weights.
        self.model.apply_dropout(self.config)
        self.tokenizer = load_tokenizer(self.model.model_name_or_path)
        self.method.configure(self.config, self.tokenizer)
        if (self.model.doc_stride or 0) >= self.config.max_seq_length:
            raise UserError(
                f"--doc_stride is the overlap of windows, and must be < {self.config.max_seq_length}"
            )

    @cached_property
    def record(self) -> dict[str, Any]:
        """The settings that determine the model. Only a command with the same ones resumes a run."""
        method, training = self.method, self.training.to_dict()
        settings = asdict(method.arguments) | asdict(self.data) | asdict(self.translator) | asdict(self.model)
        settings |= asdict(self.sampling) | {name: training[name] for name in sorted(HYPERPARAMETER_NAMES)}
        for name in ("projection", "projection_layer", "projection_init", "max_seq_length"):
            settings[name] = getattr(self.config, name)
        del settings["data_dir"]
        if len(self.data.train_file or ()) == 1:  # As in stored records.
            settings["train_file"] = settings["train_file"][0]
        settings |= {"map_loss": method.map_loss, "method_code": digest_method_code(method)}
        return create_record(settings, (method.arguments_class, *ARGUMENT_GROUPS))

    def validate(self) -> None:
        args = self.training
        validate_tracking(args.report_to)
        validate_data_arguments(self.data, self.translator, **self.data_needs)
        self.directory.validate_resume_state(self.record)
        if args.push_to_hub and self.method.uses_source_sides:
            raise UserError(
                "this method's model cannot answer a question alone, so it is not pushed to the Hub"
            )
        if args.push_to_hub:
            validate_hub_access(args.hub_model_id, args.hub_token, args.pushes_privately)

    def create_training_sets(self, data: ExperimentData) -> tuple[TrainingSet, TrainingSet | None]:
        """The method's rows, and those to pretrain on. Only the first decide the window settings."""
        windower = Windower(self.tokenizer, self.config)
        examples, pairs = self.method.rows(data)
        fixed_settings = self.model.get_fixed_window_settings()
        training_set = create_training_set(examples, windower, self.sampling, pairs, **fixed_settings)
        pretraining = [row for row in data.pretraining if row.answers or self.config.allows_no_answer]
        items = tokenize_examples(pretraining, windower)
        return training_set, TrainingSet(items, windower, self.sampling) if items else None

    def format_summary(self, training_set: TrainingSet) -> str:
        args, config = self.training, self.config
        precision = "fp32" if args.mixed_precision == "no" else args.mixed_precision
        device = f"cpu (threads: {torch.get_num_threads()})" if args.use_cpu else args.device.type
        lines = [
            f"method: {self.method.arguments.method} on {self.model.model_name_or_path}, seed {args.seed}",
            f"windows: {len(training_set):,} of up to {config.max_seq_length} tokens, overlapping by "
            f"{config.doc_stride}; answers of up to {config.max_answer_length} tokens",
            f"device: {device} in {precision}; processes: {args.world_size}; "
            f"windows per update: {args.global_batch_size}; its steps: {args.gradient_accumulation_steps}",
        ]
        if count := training_set.excluded_count:
            lines.append(f"{count:,} questions are excluded: no window holds their whole answer")
        return "\n".join(lines)

    def print_once(self, *texts: str | None) -> None:
        if self.training.should_save:
            for text in filter(None, texts):
                print(escape_control_characters(text), flush=True)


if __name__ == "__main__":
    with exit_on_user_error():
        main(sys.argv[1:])
