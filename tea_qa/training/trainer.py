"""The Trainer: a method's loss terms on packed batches, scoring, checkpoints and progress lines."""

import copy
import logging
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from tqdm.auto import tqdm
from transformers import (
    PreTrainedTokenizerFast,
    PrinterCallback,
    ProgressCallback,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
)
from transformers.trainer_utils import TrainOutput, rotate_checkpoints, sort_checkpoints

from modeling_tea import TEAModel
from tea_qa.corpus.example import Example
from tea_qa.decoding import Answer
from tea_qa.errors import UserError
from tea_qa.models.acceleration import prepare_for_inference, use_fast_dropout, use_partial_embedding
from tea_qa.models.hardware import DTYPES, retain_freed_memory, run_on_main_process
from tea_qa.models.loading import copy_model, save_model
from tea_qa.scoring.results import MEASURES, Predictions, collect_predictions, score
from tea_qa.training.arguments import TEATrainingArguments
from tea_qa.training.batches import Batch, BatchLoader
from tea_qa.training.method import BaseMethod, Corpora, Step
from tea_qa.training.sampling import TrainingSet

# Written last, once every process has saved its part of a checkpoint.
COMPLETE_MARKER = "complete"
# By default, saves are apart by this many times the duration of the last one, and by the minimum interval.
SAVE_INTERVAL_FACTOR = 50
MIN_SAVE_INTERVAL_SECONDS = 120
# Without a progress bar, the longest time between two lines.
PROGRESS_INTERVAL_SECONDS = 60
# The first update includes one-time work, so the estimate is made from the next ones.
ESTIMATE_UPDATE_COUNT = 3


class TEATrainer(Trainer):
    """L = (sum of the method's terms over an update's windows) / (number of its labelled windows)."""

    args: TEATrainingArguments
    model: TEAModel
    processing_class: PreTrainedTokenizerFast
    train_dataset: Any
    # Since the last line of the log.
    term_sums: torch.Tensor
    step_count: int
    token_count: int
    loss_is_scaled_for_ga = True

    def __init__(
        self,
        model: TEAModel,
        args: TEATrainingArguments,
        method: BaseMethod,
        tokenizer: PreTrainedTokenizerFast,
        training_set: TrainingSet,
        data: Corpora,
    ) -> None:
        self.method, self.data = method, data
        self.checkpoints = CheckpointCallback(args.save_total_limit, args.may_skip_saves)
        # Trainer would prune too early, and would upload the whole output directory, data included.
        args = copy.copy(args)
        args.save_total_limit, args.push_to_hub = None, False
        use_fast_dropout(model)
        datasets: dict[str, Any] = {"train_dataset": training_set, "eval_dataset": data.validation or None}
        callbacks = [self.checkpoints, ProgressPrinter(), MethodCallback(method)]
        super().__init__(model, args, processing_class=tokenizer, callbacks=callbacks, **datasets)
        self.remove_callback(PrinterCallback)
        self.remove_callback(ProgressCallback)
        self.term_names: list[str] = []
        self._start_log_period()

    def train(self, resume_from_checkpoint: str | bool | None = None, **kwargs: Any) -> TrainOutput:  # type: ignore[override]
        args, model = self.args, self.model
        if args.device.type == "cpu":
            retain_freed_memory()
        with ExitStack() as cleanup:
            logger = logging.getLogger("transformers.trainer_utils")
            logger.addFilter(_is_relevant_warning)
            cleanup.callback(logger.removeFilter, _is_relevant_warning)
            # Decay moves the unused rows too, and other optimisers may share statistics between rows.
            if args.optim.startswith("adamw_torch") and not args.weight_decay and not self.optimizer:
                token_ids = torch.from_numpy(self.train_dataset.collect_token_ids())
                cleanup.enter_context(use_partial_embedding(model, token_ids))
            self._start_log_period()
            return super().train(resume_from_checkpoint, **kwargs)

    def get_train_dataloader(self) -> Any:
        return BatchLoader(self.train_dataset, self.args, self.model.config)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        resumed = copy.copy(dataloader)
        resumed.skipped_step_count = num_batches
        return resumed

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: Any) -> tuple[list, None]:
        # Trainer expects mappings. A batch knows the size of its update, so nothing is counted or gathered.
        self.update_batches: list[Batch] = [next(epoch_iterator) for _ in range(num_batches)]
        return [{"batch": batch} for batch in self.update_batches], None

    def compute_loss(self, model: torch.nn.Module, inputs: dict[str, Any], **_: Any) -> torch.Tensor:  # type: ignore[override]
        batch: Batch = inputs["batch"]
        # Not in `get_batch_samples`: on resuming, Trainer restores the random state only after that.
        if batch is self.update_batches[0]:
            self.method.begin_update(self.update_batches, partial(self.method.forward, self.model))
        progress = self.state.global_step / max(self.state.max_steps, 1)
        terms = self.method.loss_terms(Step(batch, self.method.forward(model, batch), progress))
        weight = 0 if batch.is_dummy_batch else 1 / len(batch.update_windows)
        values = torch.stack(list(terms.values())).as_subclass(torch.Tensor) * weight

        self.term_names = list(terms)
        # Frozen at the first non-finite term, as one update later all of them are.
        self.term_sums = torch.where(
            self.term_sums.isfinite().all(), self.term_sums + values.detach(), self.term_sums
        )
        self.step_count += 1
        self.token_count += 0 if batch.is_dummy_batch else sum(batch.lengths)
        # DDP averages the processes' gradients, where the loss needs their sum.
        loss = values.sum() * self.args.world_size
        if self.model.otp is not None:
            # If no row passed through the layer, DDP would wait for its gradient and Adam would skip it.
            first_weights = torch.stack([tensor.view(-1)[0] for tensor in self.model.otp.parameters()])
            loss = loss + 0 * first_weights.sum()
        return loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            sums = torch.cat([self.term_sums, self.term_sums.new_tensor([self.token_count])])
            totals = self.accelerator.reduce(sums, "sum")
            self._validate_finite(totals[:-1])
            *terms, token_count = totals.tolist()
            update_count = self.step_count / self.args.gradient_accumulation_steps
            logs |= {
                f"loss_{name}": term / update_count for name, term in zip(self.term_names, terms, strict=True)
            }
            logs["tokens_per_second"] = token_count / (time.perf_counter() - self.period_start)
            self._start_log_period()
        super().log(logs, start_time)

    def save_model(
        self, output_dir: str | None = None, _internal_call: bool = False, model: Any = None
    ) -> None:
        """Unlike Trainer's, this pickles no arguments, which can hold a Hub token."""
        self.checkpoints.save_start = time.monotonic()
        self._validate_finite(
            self.term_sums, torch.stack([p.detach().sum() for p in self.model.parameters()])
        )
        if self.args.should_save:
            save_model(
                model or self.model, self.processing_class, Path(output_dir or str(self.args.output_dir))
            )

    def push_to_hub(self, *_: Any, **__: Any) -> str:  # type: ignore[override]
        raise UserError(
            "Trainer would upload the whole output directory. Use --push_to_hub or `tea-qa push`."
        )

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        examples = eval_dataset or self.data.validation
        _, results = self.score_answers(examples, self.answer_examples(examples))
        metrics = flatten_scores(results, metric_key_prefix)
        self.log(dict(metrics))
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def score_answers(
        self, examples: Sequence[Example], answers: Sequence[Answer]
    ) -> tuple[Predictions, dict[str, Any]]:
        predictions = collect_predictions(examples, (answer.text for answer in answers))
        return predictions, score(examples, predictions, source_language=self.data.source_language)

    def answer_examples(self, examples: Sequence[Example]) -> list[Answer]:
        """Runs a copy of the model just as `Reader` will, for the same scores, but without calibration."""
        args = self.args
        model = prepare_for_inference(copy_model(self.model), args.device, DTYPES[args.mixed_precision])
        model.config.calibration = None  # A saved model that is tested again already has one.
        reader = self.method.reader(model, self.processing_class, self.data.source_sides)
        # Whole chunks are distributed, so that any number of processes gives the same answers.
        chunks = list(reader.split_into_chunks(examples))[args.process_index :: args.world_size]
        if args.should_save:
            print(f"answering {len(examples):,} questions", flush=True)
        answered = [
            ((example.language, example.id), answers[0])
            for chunk in tqdm(
                chunks, "Answering", leave=False, disable=args.disable_tqdm or not args.should_save
            )
            for example, answers in zip(chunk, reader.answer_chunk(chunk), strict=True)
        ]
        by_key = dict(gather_object(answered))
        return [by_key[example.language, example.id] for example in examples]

    def _start_log_period(self) -> None:
        self.term_sums = torch.zeros(1, device=self.args.device)
        self.step_count = self.token_count = 0
        self.period_start = time.perf_counter()

    def _validate_finite(self, term_sums: torch.Tensor, weight_sums: torch.Tensor | None = None) -> None:
        is_finite = dict(zip(self.term_names, term_sums.isfinite().tolist(), strict=False))
        names = ", ".join(repr(name) for name in is_finite if not is_finite[name])
        step = self.state.global_step
        if names and any(is_finite.values()):
            raise UserError(
                f"the loss term {names} was not finite by update {step}, while the other terms were"
            )
        if names or (weight_sums is not None and not weight_sums.isfinite().all()):
            subject = f"loss terms {names}" if names else "weights"
            raise UserError(
                f"training diverged by update {step}: the {subject} are not finite. "
                "Lower --learning_rate, or use --mixed_precision no, and choose another --output_dir"
            )


def _is_relevant_warning(record: logging.LogRecord) -> bool:
    """Intervals and per-device sizes may change on resuming. Trainer even compares 0.1 with a step count."""
    return "do not match the ones in the `trainer_state.json`" not in record.getMessage()


class MethodCallback(TrainerCallback):
    def __init__(self, method: BaseMethod) -> None:
        self.method = method

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        self.method.end_update()


def find_resume_checkpoint(directory: Path) -> str | None:
    """The newest complete checkpoint. Incomplete ones are removed."""
    newest = None
    for checkpoint in sort_checkpoints(str(directory)):
        if Path(checkpoint, COMPLETE_MARKER).exists():
            newest = checkpoint
        else:
            shutil.rmtree(checkpoint)
    return newest


class CheckpointCallback(TrainerCallback):
    """Prunes old checkpoints only once the new one is complete, which Trainer does not wait for."""

    def __init__(self, checkpoint_limit: int | None, may_skip_saves: bool) -> None:
        self.checkpoint_limit, self.may_skip_saves = checkpoint_limit, may_skip_saves
        self.save_start = self.next_save = 0.0

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # On resuming, Trainer would keep the checkpoint's intervals for logging and saving.
        state.compute_steps(args, state.max_steps)
        self.next_save = time.monotonic() + MIN_SAVE_INTERVAL_SECONDS

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if control.should_save and self.may_skip_saves:
            # The model itself is saved right after the last update.
            is_last = state.global_step >= state.max_steps
            control.should_save = not is_last and run_on_main_process(
                lambda: time.monotonic() > self.next_save
            )

    def on_save(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        args.distributed_state.wait_for_everyone()
        # Resumed from its last update, Trainer would take one more. So that checkpoint is never resumed.
        if args.should_save and state.global_step < state.max_steps:
            Path(args.output_dir, f"checkpoint-{state.global_step}", COMPLETE_MARKER).touch()
            self.prune_checkpoints(args, state)
        seconds = time.monotonic() - self.save_start
        self.next_save = time.monotonic() + max(SAVE_INTERVAL_FACTOR * seconds, MIN_SAVE_INTERVAL_SECONDS)

    def prune_checkpoints(self, args: Any, state: TrainerState) -> None:
        rotate_checkpoints(args.output_dir, self.checkpoint_limit or 1, state.best_model_checkpoint)


class ProgressPrinter(TrainerCallback):
    """A bar, an early estimate of the total time, and one line for each log entry."""

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        is_hidden = args.disable_tqdm or not state.is_world_process_zero
        # Updates differ much in their token counts, so the bar's estimate uses the mean of all.
        self.bar = tqdm(
            None, "Training", state.max_steps, initial=state.global_step, smoothing=0, disable=is_hidden
        )
        self.timed_from_step = state.global_step + 1
        self.timed_from = self.last_line = time.monotonic()

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        self.bar.update()
        timed_count = state.global_step - self.timed_from_step
        is_overdue = args.disable_tqdm and time.monotonic() - self.last_line > PROGRESS_INTERVAL_SECONDS
        if timed_count == 0:
            self.timed_from = time.monotonic()
        elif timed_count == ESTIMATE_UPDATE_COUNT or is_overdue:
            seconds = (
                (time.monotonic() - self.timed_from) / timed_count * (state.max_steps - state.global_step)
            )
            remaining = timedelta(seconds=round(seconds))
            self._print_line(state, f"estimated time remaining after update {state.global_step}: {remaining}")

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.bar.close()

    def on_log(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        logs, step = kwargs["logs"], f"update {state.global_step}/{state.max_steps}"
        if "loss" in logs:
            terms = " + ".join(f"{name[5:]} {logs[name]:.3f}" for name in logs if name.startswith("loss_"))
            speed = f"{logs['tokens_per_second']:,.0f} tokens/s"
            self._print_line(state, f"{step}: loss {logs['loss']:.3f} = {terms}, {speed}")
        elif "eval_f1" in logs:
            self._print_line(
                state, f"{step}: validation EM {logs['eval_exact_match']:.1f}, F1 {logs['eval_f1']:.1f}"
            )

    def _print_line(self, state: TrainerState, line: str) -> None:
        self.last_line = time.monotonic()
        if state.is_world_process_zero:
            with tqdm.external_write_mode():
                print(line, flush=True)


def flatten_scores(results: Mapping[str, Any], prefix: str) -> dict[str, float]:
    """For logs: `PREFIX_f1` is the average, and `PREFIX_ar_f1` is one language's."""
    groups = {prefix: results["avg"]} | {
        f"{prefix}_{name}": each for name, each in results["languages"].items()
    }
    return {f"{name}_{measure}": group[measure] for name, group in groups.items() for measure in MEASURES}
