"""Run a method's stages in turn. Each has its own optimiser, schedule and checkpoints."""

import copy
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from math import ceil
from pathlib import Path

import torch
from transformers import PreTrainedTokenizerFast, set_seed

from modeling_tea import TEAModel, XLMRobertaTEAConfig
from tea_qa.errors import UserError
from tea_qa.models.hardware import run_on_main_process
from tea_qa.models.loading import convert_to_stock_model, load_config, load_model
from tea_qa.storage import write_json
from tea_qa.training.arguments import TEATrainingArguments
from tea_qa.training.method import BaseMethod, Corpora, Stage
from tea_qa.training.sampling import TrainingSet
from tea_qa.training.trainer import TEATrainer, find_resume_checkpoint

# Written after a stage's model, so it marks the stage as trained.
STAGE_LOG = "stage-log.json"
PRETRAINING = Stage(epochs=1)


def train_in_stages(
    method: BaseMethod,
    model_name: str,
    config: XLMRobertaTEAConfig,
    tokenizer: PreTrainedTokenizerFast,
    training_set: TrainingSet,
    pretraining_set: TrainingSet | None,
    data: Corpora,
    args: TEATrainingArguments,
) -> TEATrainer:
    """The last stage saves into the run directory. Its Trainer is returned, with the log of all stages."""
    run_directory, log = Path(str(args.output_dir)), []
    pretrained: Path | None = None
    previous: Path | None = None
    stages = [
        (s, training_set.select_originals() if s.originals_only else training_set) for s in method.stages
    ]
    if pretraining_set:
        stages.insert(0, (PRETRAINING, pretraining_set))
    for number, (stage, stage_set) in enumerate(stages, 1):
        directory = run_directory if number == len(stages) else run_directory / f"stage-{number}"
        stage_args = _get_stage_arguments(args, stage, directory, len(stage_set))
        is_trained = run_on_main_process((directory / STAGE_LOG).exists)
        set_seed(args.seed)  # For the new layers.
        if is_trained:
            model = load_model(directory, load_config(directory))
        else:
            source = previous if stage.continues and previous else pretrained
            model = load_model(
                source or model_name, load_config(source) if source else config, for_training=True
            )
        trainer = TEATrainer(model, stage_args, method, tokenizer, stage_set, data)
        if not is_trained:
            if args.should_save and len(stages) > 1:
                print(f"stage {number} of {len(stages)}: {len(stage_set):,} windows", flush=True)
            _train_stage(trainer, previous)
        entries = run_on_main_process((directory / STAGE_LOG).read_bytes)
        log += [entry | {"stage": number} if len(stages) > 1 else entry for entry in json.loads(entries)]
        if stage is PRETRAINING:
            pretrained = directory  # To the method, it is the encoder and not one of its own stages.
        else:
            previous = directory
    trainer.state.log_history, trainer.state.global_step = log, log[-1]["step"]
    return trainer


def _train_stage(trainer: TEATrainer, previous_stage: Path | None) -> None:
    directory, model = Path(str(trainer.args.output_dir)), trainer.model
    checkpoint = run_on_main_process(lambda: find_resume_checkpoint(directory))
    if trainer.args.should_save:
        for line in [f"resuming from {Path(checkpoint).name}"] if checkpoint else model.weight_changes:
            print(line, flush=True)
    trainer.method.begin_stage(model, previous_stage)
    trainer.train(checkpoint)
    trainer.method.end_stage(model)
    trainer.save_model(model=model if _needs_tea_class(model) else convert_to_stock_model(model))
    # The optimiser's state and the gradients would stay on the device through the test or the next stage.
    trainer.optimizer = trainer.lr_scheduler = None
    trainer.accelerator.free_memory()
    if trainer.args.should_save:
        write_json(directory / STAGE_LOG, trainer.state.log_history)
        trainer.checkpoints.prune_checkpoints(trainer.args, trainer.state)


def _needs_tea_class(model: TEAModel) -> bool:
    config = model.config
    return model.otp is not None or config.translation_tag_id is not None or hasattr(config, "fusion_layers")


def _get_stage_arguments(
    args: TEATrainingArguments, stage: Stage, directory: Path, window_count: int
) -> TEATrainingArguments:
    args = copy.copy(args)
    args.output_dir = str(directory)
    if stage.epochs:
        args.num_train_epochs = stage.epochs
        # --max_steps shortens such a stage, but does not extend it.
        args.max_steps = min(args.max_steps, stage.epochs * ceil(window_count / args.global_batch_size))
    return args


def remove_intermediate_files(args: TEATrainingArguments) -> None:
    """For a finished run. --save_total_limit keeps the checkpoints and the earlier stages."""
    run_directory = Path(str(args.output_dir))
    (run_directory / STAGE_LOG).unlink()
    if not args.save_total_limit:
        for path in [*run_directory.glob("checkpoint-[0-9]*"), *run_directory.glob("stage-[0-9]")]:
            shutil.rmtree(path)


@contextmanager
def explain_resource_errors(args: TEATrainingArguments) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError, OSError) as error:
        # On a CPU, and for a failed write, torch raises a plain RuntimeError.
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error):
            raise UserError(
                f"out of memory. Run again with --global_batch_size {args.global_batch_size} and either "
                "a lower --per_device_train_batch_size (without --gradient_accumulation_steps) or "
                "--activation_checkpointing true: it resumes, and its updates hold the same rows"
            ) from error
        if isinstance(error, OSError) or "inline_container" in str(error):
            raise UserError(
                f"a file operation failed in {args.output_dir} ({error}). If the disk is full, free some "
                "space and run the same command again: it resumes from the last complete checkpoint"
            ) from error
        raise
