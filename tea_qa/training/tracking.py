"""Open and close a run in Weights & Biases. Transformers' own callback logs into it."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import TrainingArguments
from transformers.integrations.integration_utils import WandbLogModel

from tea_qa.errors import UserError
from tea_qa.runs import RunDirectory
from tea_qa.storage import write_json

# A method selects its own projection and mapping loss, so together these name what a group compares.
VARIANT_SETTINGS = ("method", "projection", "map_loss", "projection_init")
UNGROUPED_SETTINGS = (*VARIANT_SETTINGS, "method_code", "seed", "data_seed")
ADVICE = "Run `wandb login` or set WANDB_API_KEY, or set WANDB_MODE=offline to keep the log on this machine."


def validate_tracking(report_to: str | Sequence[str] | None) -> None:
    if "wandb" not in (report_to or ()):
        return
    if WandbLogModel(os.environ.get("WANDB_LOG_MODEL", "false")).is_enabled:
        raise UserError(
            "unset WANDB_LOG_MODEL: with it, Transformers uploads the pickled arguments, which can hold a "
            "Hub token. Use --push_to_hub to keep the model."
        )
    with _import_wandb() as wandb:
        is_online = wandb.setup().settings.mode not in ("offline", "dryrun", "disabled")
        if is_online and not wandb.login(prompt=False):
            raise UserError(f"--report_to wandb needs a key, and there is none. {ADVICE}")


@contextmanager
def track_run(args: TrainingArguments, settings: Mapping[str, Any], directory: Path) -> Iterator[None]:
    if "wandb" not in (args.report_to or ()) or not args.should_save:
        yield
        return
    shared = {name: value for name, value in settings.items() if name not in UNGROUPED_SETTINGS}
    group_digest = hashlib.sha256(json.dumps(shared, sort_keys=True).encode()).hexdigest()[:8]
    variant = [settings[name] for name in VARIANT_SETTINGS if settings.get(name) not in (None, "random")]
    # A run that resumes from a checkpoint continues its W&B run; one that starts at update 0 gets a new one.
    id_path = directory / ".wandb" / "run.id"
    if not (id_path.exists() and RunDirectory(directory).has_saved_work()):
        write_json(id_path, uuid.uuid4().hex[:12])
    with _import_wandb() as wandb:
        run = wandb.init(
            project=args.project,
            id=json.loads(id_path.read_bytes()),
            resume="allow",
            reinit="finish_previous",
            name=args.run_name or f"{settings['method']}-seed{settings['seed']}",
            group=os.environ.get("WANDB_RUN_GROUP") or f"experiment-{group_digest}",
            job_type="-".join(variant),
            config=dict(settings),
            dir=directory,
            # The metadata holds the command line, and with it any --hub_token.
            settings=wandb.Settings(
                x_disable_meta=True, disable_git=True, console="off", quiet=True, use_dot_wandb=True
            ),
        )
    # Not `with run`, which prints a traceback for a user's mistake too.
    exit_code = 1
    try:
        yield
        exit_code = 0
    finally:
        run.finish(exit_code)


@contextmanager
def _import_wandb() -> Iterator[Any]:
    import wandb  # Late, as most runs do not need it.

    try:
        yield wandb
    except (wandb.Error, ValueError) as error:  # ValueError is for a bad WANDB_ variable.
        raise UserError(f"W&B cannot start: {error}\n{ADVICE}") from error
