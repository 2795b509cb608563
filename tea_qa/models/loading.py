"""Load and save checkpoints, without running any code that comes with them."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_QUESTION_ANSWERING_MAPPING,
    AutoConfig,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedTokenizerFast,
    XLMRobertaConfig,
    XLMRobertaForQuestionAnswering,
)
from transformers.utils import logging

from modeling_tea import (
    PROJECTED_ROWS,
    WINDOW_SETTINGS,
    TEAConfig,
    TEAForQuestionAnswering,
    TEAModel,
    XLMRobertaForTEAQuestionAnswering,
    XLMRobertaTEAConfig,
)
from tea_qa.errors import UserError
from tea_qa.models.attention import (
    BERT_LIKE_ENCODERS,
    get_encoder_config,
    get_first_position,
    use_packed_attention,
)
from tea_qa.models.files import report_load_errors

# By default, Transformers downloads GPU kernels from the Hub and runs them, and fails if it is offline.
NO_FOREIGN_CODE: dict[str, Any] = {"weights_only": True, "use_kernels": False}
# Optional keys of any checkpoint's config.json, which `Reader` reads beside the window settings.
ANSWERING_SETTINGS = ("calibration", "original_text_only", "translation_tag_id")
# Their layers have the architecture and the parameter names of XLM-R's.
XLMR_LAYER_ENCODERS = (*BERT_LIKE_ENCODERS, "electra", "rembert")


def load_config(name: str | Path, max_seq_length: int | None = None, **settings: Any) -> XLMRobertaTEAConfig:
    """The checkpoint's own settings, then the given ones. A stock checkpoint has no projection layer."""
    with report_load_errors(name), suppress_transformers_logging():
        stored, _ = PreTrainedConfig.get_config_dict(name)
        model_type = stored.pop("model_type", None)
        stored.pop("auto_map", None)
        if model_type is None:
            raise UserError(f"{name} has no config.json with a model_type")
        if model_type in ("xlm-roberta", XLMRobertaTEAConfig.model_type):
            config = XLMRobertaTEAConfig.from_dict({"projection": "none", **stored})
        elif model_type == TEAConfig.model_type:
            config = TEAConfig.from_dict(stored)
        else:
            encoder_config = AutoConfig.from_pretrained(name, trust_remote_code=False)
            if type(encoder_config) not in MODEL_FOR_QUESTION_ANSWERING_MAPPING:
                raise UserError(f"{name} is a {model_type!r} model, which has no question answering head")
            config = TEAConfig.from_encoder_config(encoder_config, projection="none")

    position_count = getattr(get_encoder_config(config), "max_position_embeddings", 0)
    # Encoders without a limit have no such value, or a negative one.
    limit = position_count - get_first_position(config) if position_count > 0 else float("inf")
    if max_seq_length and max_seq_length > limit:
        raise UserError(f"--max_seq_length must be <= {limit} for {name}, got {max_seq_length}")
    length = max_seq_length or int(min(config.max_seq_length, limit))
    if length != config.max_seq_length:
        # These two were chosen for the other length.
        config.max_seq_length, config.doc_stride, config.max_question_length = length, length // 3, None
    config.update({key: stored.get(key) for key in ANSWERING_SETTINGS} | settings)
    return config


def load_tokenizer(name: str | Path) -> PreTrainedTokenizerFast:
    with report_load_errors(name), suppress_transformers_logging():
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # If its files are missing, Transformers builds a tokenizer that has only special tokens.
    if not isinstance(tokenizer, PreTrainedTokenizerFast) or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{name} has no tokenizer.json")
    return tokenizer


def load_model(name: str | Path, config: XLMRobertaTEAConfig, *, for_training: bool = False) -> TEAModel:
    """Only training may initialise a head or a projection layer. `weight_changes` says what it did."""
    model_class: Any = (
        TEAForQuestionAnswering if isinstance(config, TEAConfig) else XLMRobertaForTEAQuestionAnswering
    )
    with report_load_errors(name), suppress_transformers_logging():
        model, loading_info = model_class.from_pretrained(
            name, config=config, dtype=torch.float32, output_loading_info=True, **NO_FOREIGN_CODE
        )
    missing, unused = (sorted(loading_info[key]) for key in ("missing_keys", "unexpected_keys"))
    backbone_prefix = f"{model.backbone.base_model_prefix}."
    if required := [key for key in missing if not for_training or backbone_prefix in key]:
        advice = "" if for_training else " Name a model that was trained for question answering."
        raise UserError(f"{name} has no weights for {', '.join(required[:3])}.{advice}")
    changes = {"initialised at random": missing, "in the checkpoint but unused": unused}
    model.weight_changes = [f"{kind}: {_list_modules(keys)}" for kind, keys in changes.items() if keys]
    if for_training:
        # Both describe the weights that training changes.
        model.config.update({"calibration": None, "original_text_only": None})
    use_packed_attention(model)
    return model


def _list_modules(keys: Iterable[str]) -> str:
    modules = (key.removeprefix("qa_model.").split(".")[:-1][:2] for key in keys)
    return ", ".join(dict.fromkeys(map(".".join, modules)))


def copy_model(model: TEAModel) -> TEAModel:
    """New modules, which share the weights' memory until they are converted."""
    with suppress_transformers_logging():
        duplicate = type(model).from_pretrained(
            None,
            config=model.config,
            state_dict=model.state_dict(),
            device_map=model.device,
            **NO_FOREIGN_CODE,
        )
    use_packed_attention(duplicate)
    return duplicate


def save_model(model: TEAModel, tokenizer: PreTrainedTokenizerFast, directory: Path) -> None:
    try:
        with suppress_transformers_logging():
            model.save_pretrained(directory)
        tokenizer.save_pretrained(directory)
    except Exception as error:
        # tokenizers reports a failed write as a bare Exception.
        if not isinstance(error, SafetensorError) and type(error) is not Exception:
            raise
        raise OSError(str(error)) from error
    for weights in directory.glob("*.safetensors"):
        # safetensors ignores the umask.
        shutil.copymode(directory / "config.json", weights)


def get_stock_settings(config: XLMRobertaTEAConfig) -> dict[str, Any]:
    """The settings that `Reader` needs for a model that has only the route of original text."""
    settings = {key: getattr(config, key, None) for key in (*WINDOW_SETTINGS, *ANSWERING_SETTINGS)}
    has_two_routes = len(PROJECTED_ROWS[config.projection]) == 1
    # Without "none", a TEA class would add a random layer on loading the model.
    return settings | {"projection": "none"} | ({"original_text_only": True} if has_two_routes else {})


def convert_to_stock_model(model: TEAModel) -> Any:
    """The same weights in Transformers' own class. A projection layer becomes the last encoder layer."""
    if isinstance(model, TEAForQuestionAnswering):
        stock_model = model.qa_model
    else:
        values = {k: v for k, v in model.config.to_dict().items() if k not in ("model_type", "auto_map")}
        with suppress_transformers_logging():
            stock_model = XLMRobertaForQuestionAnswering.from_pretrained(
                None, config=XLMRobertaConfig(**values), state_dict=model.state_dict(), **NO_FOREIGN_CODE
            )
    if True in PROJECTED_ROWS[model.config.projection]:
        _validate_stock_form(model.config)
        stock_model.base_model.encoder.layer.append(model.otp)
        stock_model.config.num_hidden_layers += 1
    stock_model.config.update(get_stock_settings(model.config))
    return stock_model


def _validate_stock_form(config: XLMRobertaTEAConfig) -> None:
    encoder = get_encoder_config(config)
    if config.projection_init == "identity" or config.projection_layer == "mlp":
        variant = f"--projection_init {config.projection_init} --projection_layer {config.projection_layer}"
    elif encoder.model_type not in XLMR_LAYER_ENCODERS or any(
        getattr(encoder, key) != getattr(config, key) for key in ("intermediate_size", "hidden_act")
    ):
        variant = f"a {encoder.model_type} encoder"
    else:
        return
    raise UserError(
        f"this model has no stock form in Transformers: with {variant}, its projection layer differs from "
        "the encoder's layers. Use --format onnx."
    )


@contextmanager
def suppress_transformers_logging() -> Iterator[None]:
    """No warnings, and progress bars only after 30 seconds."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    previous_hook = logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **{**options, "delay": 30}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous_hook)
        logging.set_verbosity(verbosity)
