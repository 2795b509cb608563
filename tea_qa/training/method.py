"""What a training method decides: its rows, their route through the model, and the loss terms."""

import ast
import hashlib
import os
import pkgutil
import sysconfig
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from importlib.metadata import distributions
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any, Literal, Protocol

import torch
from torch import nn
from transformers import PreTrainedTokenizerFast

from modeling_tea import TEAModel, TEAOutput, XLMRobertaTEAConfig
from tea_qa.corpus.example import Example
from tea_qa.errors import UserError
from tea_qa.flags import flag
from tea_qa.reader import Reader
from tea_qa.training.batches import Batch
from tea_qa.training.losses.mapping import MappingLoss
from tea_qa.training.losses.span import compute_span_terms
from tea_qa.training.sampling import Pairs

METHODS_PACKAGE = "tea_qa.training.methods"
TEA_QA_PACKAGES = ("tea_qa", "data_prep", "run_tea_qa")
# The modules of those packages that count as a method's code.
METHOD_MODULE_PREFIXES = ("tea_qa.training.method", "tea_qa.training.losses")
PAPER_METHODS = {
    "tea": "TEA",
    "stt": "STT",
    "zero_shot": "ZeroShot",
    "tag": "TAG",
    "tst": "TST",
    "grl": "GRL",
}


@dataclass
class MethodArguments:
    _argument_group_name = "method"

    method: str = flag("tea", f"{', '.join(PAPER_METHODS)}, filter, or MODULE:CLASS for your own")
    projection: Literal["otp", "top", "all", "none"] | None = flag(
        None, "the rows that pass through the projection layer: originals (TEA's), translations, all or none"
    )
    projection_layer: Literal["transformer", "mlp"] = flag(None, "the checkpoint's, else transformer")
    projection_init: Literal["random", "identity"] = flag(None, "the checkpoint's, else random (TEA's)")
    map_loss: Literal["cosine", "mse", "contrastive", "none"] | None = flag(
        None, "the distance between an original and its back-translation (TEA's is cosine)"
    )
    map_weight: float = flag(1.0, "the weight of that distance in the loss")
    map_pooling: Literal["mean", "cls"] = flag("mean", "how a window becomes one vector")
    map_detach: bool = flag(False, "stop the gradient through the back-translation")


class Corpora(Protocol):
    originals: list[Example]
    translations: list[Example]
    backtranslations: dict[tuple[str, str], Example]
    test: list[Example]
    validation: list[Example]
    calibration: list[Example]
    source_sides: dict[Example, Example]
    source_language: str


@dataclass(frozen=True)
class Stage:
    # Start from the previous stage's model, and not from the encoder.
    continues: bool = False
    originals_only: bool = False
    # Replaces --num_train_epochs.
    epochs: int | None = None


@dataclass(frozen=True)
class Step:
    batch: Batch
    output: TEAOutput
    # The fraction of the stage's updates that are done.
    progress: float


class BaseMethod:
    """Translate-train. A method overrides what it does differently."""

    # A dataclass that extends MethodArguments gives the method flags of its own.
    arguments_class: type[MethodArguments] = MethodArguments
    uses_translations = True
    uses_source_sides = False
    default_projection = "none"
    default_map_loss = "none"
    stages: tuple[Stage, ...] = (Stage(),)

    def __init__(self, arguments: Any) -> None:
        self.arguments = arguments
        self.map_loss = arguments.map_loss or self.default_map_loss
        self.mapping = MappingLoss(
            self.map_loss, arguments.map_weight, arguments.map_pooling, arguments.map_detach
        )
        if arguments.map_weight < 0:
            raise UserError(f"--map_weight must be >= 0, got {arguments.map_weight}")
        for name in ("map_weight", "map_pooling", "map_detach"):
            if self.map_loss == "none" and getattr(arguments, name) != getattr(MethodArguments, name):
                raise UserError(f"--{name} needs a mapping loss: use --method tea or --map_loss")

    @property
    def uses_pairs(self) -> bool:
        return self.map_loss != "none"

    def rows(self, data: Corpora) -> tuple[list[Example], Pairs]:
        """The labelled examples, and the partners that are encoded beside them."""
        return data.originals + data.translations, data.backtranslations

    def configure(self, config: XLMRobertaTEAConfig, tokenizer: PreTrainedTokenizerFast) -> None:
        """Called before any data is read. A checkpoint's projection layer stays unless a flag changes it."""
        arguments, has_layer = self.arguments, config.projection != "none"
        if has_layer and arguments.projection_init not in (None, config.projection_init):
            raise UserError(
                f"--projection_init {arguments.projection_init} is for a new projection layer, and this "
                f"checkpoint has a trained one ({config.projection_init})"
            )
        config.projection = arguments.projection or (
            config.projection if has_layer else self.default_projection
        )
        for name in ("projection_layer", "projection_init"):
            value, default = getattr(arguments, name), getattr(XLMRobertaTEAConfig, name)
            if config.projection == "none" and value not in (None, default):
                raise UserError(f"--{name} needs a projection layer: use --method tea or --projection")
            setattr(config, name, default if config.projection == "none" else value or getattr(config, name))
        if config.projection == "top" and arguments.map_detach:
            raise UserError(
                "with --projection top, --map_detach would disconnect the layer from the mapping loss"
            )
        if arguments.projection == "top" and not (self.uses_translations or self.uses_pairs):
            raise UserError(
                f"--projection top acts on translations, and --method {arguments.method} has none"
            )
        # Another method's way to run the encoder does not carry over; its weights do.
        vars(config).pop("fusion_layers", None)

    def begin_stage(self, model: TEAModel, previous_stage: Path | None) -> None:
        """The model is on its device, and has no optimiser yet."""

    def end_stage(self, model: TEAModel) -> None:
        """Called before the model is saved."""

    def begin_update(self, batches: Sequence[Batch], forward: Callable[[Batch], TEAOutput]) -> None:
        """Called before an update's first step, with this process's batches, for a loss over all of them."""
        self.mapping.begin_update(batches, forward)

    def end_update(self) -> None:
        """Called after the optimiser's step."""

    def forward(self, model: nn.Module, batch: Batch) -> TEAOutput:
        return model(**batch.model_inputs)

    def loss_terms(self, step: Step) -> dict[str, torch.Tensor]:
        """Sums over the batch, by name. Every batch of a stage must give the same names."""
        terms = compute_span_terms(step.batch, step.output)
        if self.map_loss != "none":
            terms["mapping"] = self.mapping.compute(step.batch, step.output)
        return terms

    def reader(
        self, model: TEAModel, tokenizer: PreTrainedTokenizerFast, source_sides: Mapping[Example, Example]
    ) -> Reader:
        return Reader(model, tokenizer)


def load_method_class(name: str) -> type[BaseMethod]:
    """A method of the paper, the class `Method` of a module in methods/, or MODULE:CLASS."""
    builtin_path = f":{PAPER_METHODS[name]}" if name in PAPER_METHODS else f".{name}:Method"
    try:
        method_class = pkgutil.resolve_name(name if ":" in name else METHODS_PACKAGE + builtin_path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"cannot load --method {name} ({error}). Choose from {', '.join(PAPER_METHODS)} and filter, or "
            "name MODULE:CLASS with the module's directory on PYTHONPATH."
        ) from error
    if not (isinstance(method_class, type) and issubclass(method_class, BaseMethod)):
        raise UserError(f"--method {name} must be a subclass of tea_qa.training.method.BaseMethod")
    return method_class


def digest_method_code(method: BaseMethod) -> str:
    """Covers the method's modules and the code that they import, but no comments and no installed library."""
    # pip writes a RECORD beside what it installs, in site-packages or anywhere else on the path.
    install_roots = {
        f"{each.locate_file('')}{os.sep}" for each in distributions() if each.read_text("RECORD")
    }
    libraries = (sysconfig.get_path("stdlib"), *install_roots)
    pending = [base.__module__ for base in type(method).__mro__]
    own_packages = {name.partition(".")[0] for name in pending} | {"modeling_tea"}
    sources: dict[str, str] = {}
    while pending:
        name = pending.pop()
        package = name.partition(".")[0]
        if name in sources or (package in TEA_QA_PACKAGES and not name.startswith(METHOD_MODULE_PREFIXES)):
            continue
        spec = _find_module(name)
        path = str(spec and spec.origin)
        if spec and path.endswith(".py") and (package in own_packages or not path.startswith(libraries)):
            tree = ast.parse(Path(path).read_bytes())
            sources[name] = ast.unparse(tree)
            pending += _list_imported_names(tree, spec.parent)
    return hashlib.sha256("".join(sorted(sources.values())).encode()).hexdigest()[:12]


def _find_module(name: str) -> ModuleSpec | None:
    try:
        return find_spec(name)
    except (ImportError, ValueError):  # An attribute of a module, or `__main__`.
        return None


def _list_imported_names(tree: ast.AST, package: str | None) -> Iterator[str]:
    """From the source, as a module's globals do not show where a constant came from."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (module, *(f"{module}.{alias.name}" for alias in node.names))
