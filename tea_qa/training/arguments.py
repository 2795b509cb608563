"""The flags for the model and for optimisation. Their defaults are the paper's."""

import os
from argparse import SUPPRESS
from dataclasses import MISSING, dataclass, fields
from math import ceil
from typing import Any, Literal, cast

import torch
from transformers import PreTrainedConfig, Trainer, TrainingArguments, get_scheduler

from tea_qa.errors import UserError
from tea_qa.flags import flag
from tea_qa.models.attention import get_encoder_config
from tea_qa.models.hardware import get_default_device, get_default_precision, restore_thread_count

PAPER_BATCH_SIZE = 32
# The large model takes a step of this many windows in this much GPU memory. A larger batch is accumulated.
WINDOWS_PER_STEP = 16
BYTES_PER_STEP = 19 * 2**30

# Those of Transformers' flags that this Trainer supports. It rejects the others.
HYPERPARAMETER_NAMES = frozenset(
    """num_train_epochs max_steps learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_steps optim
    optim_args weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm seed data_seed
    load_best_model_at_end metric_for_best_model greater_is_better global_batch_size""".split()
)
EXECUTION_FLAG_NAMES = frozenset(
    """output_dir per_device_train_batch_size gradient_accumulation_steps mixed_precision bf16 fp16 tf32
    use_cpu full_determinism activation_checkpointing activation_checkpointing_kwargs
    gradient_checkpointing gradient_checkpointing_kwargs torch_empty_cache_steps logging_strategy
    logging_steps logging_first_step log_level log_level_replica disable_tqdm report_to run_name project
    eval_strategy eval_steps eval_delay eval_on_start save_strategy save_steps save_total_limit
    push_to_hub hub_token hub_private_repo hub_model_id ddp_bucket_cap_mb ddp_backend ddp_timeout
    do_train do_eval do_predict local_rank""".split()
)
SUPPORTED_FLAGS = HYPERPARAMETER_NAMES | EXECUTION_FLAG_NAMES
UNSUPPORTED_FLAG_ADVICE = {
    "resume_from_checkpoint": "run the same command again, and it resumes by itself",
    "per_device_eval_batch_size": "prediction fills its batches by tokens",
    "train_sampling_strategy": "batches have no padding, so there is nothing to gain from grouping",
    "auto_find_batch_size": "lower --per_device_train_batch_size, which leaves the update the same",
}


@dataclass
class ModelArguments:
    _argument_group_name = "model"

    model_name_or_path: str = flag(
        "FacebookAI/xlm-roberta-large", "an encoder, or a trained model to continue"
    )
    max_seq_length: int | None = flag(None, "tokens in a window; the checkpoint's value, else 384")
    doc_stride: int | None = flag(None, "tokens that consecutive windows share; by default from the data")
    max_answer_length: int | None = flag(
        None, "tokens in the longest predicted answer; by default from the data"
    )
    allow_no_answer: bool | None = flag(
        None, "let the model abstain; by default if the checkpoint or the data says so"
    )
    dropout: float | None = flag(None, "every dropout probability; the checkpoint's if not given")

    def __post_init__(self) -> None:
        if not 0 <= (self.dropout or 0) < 1:
            raise UserError(f"--dropout must be >= 0 and < 1, got {self.dropout}")
        for name, minimum in (("max_seq_length", 1), ("doc_stride", 0), ("max_answer_length", 1)):
            if (value := getattr(self, name)) is not None and value < minimum:
                raise UserError(f"--{name} must be >= {minimum}, got {value}")

    def apply_dropout(self, config: PreTrainedConfig) -> None:
        """Each family has its own names for its probabilities."""
        for part in (config, get_encoder_config(config)) if self.dropout is not None else ():
            names = [name for name, value in vars(part).items() if "dropout" in name and type(value) is float]
            part.update(dict.fromkeys(names, self.dropout))

    def get_fixed_window_settings(self) -> dict[str, Any]:
        """By their names in the model's config. None leaves a setting to the checkpoint and the data."""
        return {
            "doc_stride": self.doc_stride,
            "max_answer_length": self.max_answer_length,
            "allows_no_answer": self.allow_no_answer,
        }


@dataclass
class TEATrainingArguments(TrainingArguments):
    _argument_group_name = "training"

    output_dir: str | None = flag(None, "the run directory; runs/METHOD-seedSEED if not given")
    global_batch_size: int = flag(None, "labelled windows in an update, over all processes; 32 if not given")
    per_device_train_batch_size: int = flag(None, "windows in one step on one device, on average")
    gradient_accumulation_steps: int = flag(None, "steps in an update")
    mixed_precision: Literal["auto", "no", "bf16", "fp16"] = flag("auto", "auto takes what the device has")
    bf16: bool | None = flag(None, "the same as --mixed_precision bf16")  # type: ignore[assignment]
    fp16: bool | None = flag(None, "the same as --mixed_precision fp16")  # type: ignore[assignment]
    learning_rate: float = flag(2e-5, "the peak learning rate")
    warmup_steps: float = flag(0.1, "updates of warm-up; below 1, a fraction of all updates")
    logging_steps: float = flag(20, "updates between lines of the log; below 1, a fraction of all updates")
    save_steps: float = flag(0.1, "updates between checkpoints; below 1, a fraction of all updates")
    save_total_limit: int | None = flag(None, "checkpoints to keep; if not given, one until the run ends")
    project: str = flag("tea-qa", "the W&B project")
    report_to: str = flag("none", "where to log besides the terminal", choices=["none", "wandb"])
    # Accepted so that commands from the Transformers examples carry over.
    do_train: bool = flag(True, SUPPRESS)
    do_eval: bool = flag(True, SUPPRESS)
    do_predict: bool = flag(True, SUPPRESS)

    def __post_init__(self) -> None:
        self._validate_arguments()
        if get_default_device().type == "cpu" or _is_enabled_in_environment("ACCELERATE_USE_CPU"):
            self.use_cpu = True
        precision = self._resolve_precision()
        self.bf16, self.fp16 = precision == "bf16", precision == "fp16"
        self._align_validation_and_saving()
        super().__post_init__()
        self.mixed_precision = precision  # type: ignore[assignment]
        if self.n_gpu > 1:
            # DataParallel would cut a packed row in the middle of a window.
            print(f"Using one of {self.n_gpu} GPUs. For all: accelerate launch --multi_gpu -m run_tea_qa ...")
            self._n_gpu = 1
        if self.use_cpu and self.world_size == 1:
            restore_thread_count()
        self._resolve_batch_sizes()
        self._validate_optimizer_and_scheduler()
        # The Trainer gives every parameter a gradient, and the model's buffers never change.
        self.ddp_find_unused_parameters = self.ddp_broadcast_buffers = False
        # This filter makes the host wait in every step, and hides a diverged run.
        self.logging_nan_inf_filter = False

    @property
    def pushes_privately(self) -> bool:
        return self.hub_private_repo is not False

    @property
    def may_skip_saves(self) -> bool:
        """True if checkpoints only serve resuming, and the user has not set their interval."""
        is_default = self.save_strategy == "steps" and self.save_steps == TEATrainingArguments.save_steps
        return is_default and not self.save_total_limit and not self.load_best_model_at_end

    def _validate_arguments(self) -> None:
        for field in fields(self):
            default = field.default_factory() if field.default_factory is not MISSING else field.default
            if field.init and field.name not in SUPPORTED_FLAGS and getattr(self, field.name) != default:
                advice = UNSUPPORTED_FLAG_ADVICE.get(field.name, "--help lists the supported flags")
                raise UserError(f"tea-qa does not support --{field.name}: {advice}")
        if any(map(_is_enabled_in_environment, ("ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_FSDP"))):
            raise UserError("tea-qa runs on DDP: take DeepSpeed and FSDP out of accelerate's configuration")
        if not (self.do_train and self.do_eval and self.do_predict):
            raise UserError("a run always trains and then tests; `tea-qa evaluate` only tests")
        sizes = ("global_batch_size", "per_device_train_batch_size", "gradient_accumulation_steps")
        for name in (*sizes, "num_train_epochs", "save_steps", "save_total_limit"):
            if getattr(self, name) is not None and getattr(self, name) <= 0:
                raise UserError(f"--{name} must be > 0, got {getattr(self, name)}")
        if self.learning_rate < 0 or self.max_steps == 0 or min(self.seed, self.data_seed or 0) < 0:
            raise UserError("--learning_rate and the seeds cannot be negative, nor --max_steps 0")
        if self.hub_model_id and not self.push_to_hub:
            raise UserError("--hub_model_id needs --push_to_hub")
        if self.eval_steps and self.eval_strategy != "steps":
            raise UserError("--eval_steps needs --eval_strategy steps")
        if self.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy"):
            raise UserError(
                f"--lr_scheduler_type {self.lr_scheduler_type} needs a validation loss; there is none"
            )
        if self.metric_for_best_model not in (None, "f1", "exact_match"):
            raise UserError("--metric_for_best_model is f1 or exact_match")

    def _align_validation_and_saving(self) -> None:
        self.load_best_model_at_end |= self.save_strategy == "best"
        if self.eval_strategy == "steps" and self.eval_steps is None:
            self.eval_steps = self.save_steps
        if not self.load_best_model_at_end:
            return
        self.metric_for_best_model = self.metric_for_best_model or "f1"
        # Trainer would pass over a best score that has no checkpoint.
        if self.save_strategy == "steps" and self.eval_steps:
            if self.save_steps not in (self.eval_steps, TEATrainingArguments.save_steps):
                raise UserError("--load_best_model_at_end saves at each validation: leave out --save_steps")
            self.save_steps = self.eval_steps

    def _validate_optimizer_and_scheduler(self) -> None:
        """Trainer would report their errors only after the downloads and the translation."""
        try:
            Trainer.get_optimizer_cls_and_kwargs(self)
            dummy_optimizer = torch.optim.SGD([torch.zeros(1)], self.learning_rate)
            get_scheduler(
                self.lr_scheduler_type, dummy_optimizer, 1, 10**9, cast(Any, self.lr_scheduler_kwargs)
            )
        except (ImportError, TypeError, ValueError) as error:
            raise UserError(f"--optim or --lr_scheduler_type cannot be used like this: {error}") from error

    def _resolve_precision(self) -> str:
        device = torch.device("cpu") if self.use_cpu else get_default_device()
        named = {name for name in ("bf16", "fp16") if getattr(self, name)} | {self.mixed_precision} - {"auto"}
        if len(named) > 1:
            raise UserError(f"choose one precision, not {' and '.join(sorted(named))}")
        # An unconfigured `accelerate launch` exports "no", so only its other values are the user's choice.
        launcher = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
        automatic = get_default_precision(device) if launcher == "no" else launcher
        if getattr(self, automatic, None) is False:  # As with `--bf16 false`.
            automatic = "no"
        precision = named.pop() if named else automatic
        if precision == "fp16" and self.use_cpu:
            raise UserError("fp16 needs a GPU: use --mixed_precision bf16 or no")
        return precision

    def _resolve_batch_sizes(self) -> None:
        size, steps = self.per_device_train_batch_size, self.gradient_accumulation_steps
        given = (size or 1) * (steps or 1) * self.world_size
        if self.global_batch_size is None:
            self.global_batch_size = given if size and steps else max(given, PAPER_BATCH_SIZE)
        elif given > self.global_batch_size or (size and steps and given != self.global_batch_size):
            raise UserError(
                f"the per-device size, the accumulation steps and {self.world_size} processes make a batch "
                f"of {given}, but --global_batch_size is {self.global_batch_size}"
            )
        per_process = self.global_batch_size / self.world_size
        memory = (
            torch.cuda.get_device_properties(self.device).total_memory if self.device.type == "cuda" else 0
        )
        capacity = WINDOWS_PER_STEP * max(1, memory // BYTES_PER_STEP)
        self.gradient_accumulation_steps = steps or ceil(per_process / (size or capacity))
        self.per_device_train_batch_size = ceil(per_process / self.gradient_accumulation_steps)


def _is_enabled_in_environment(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true")
