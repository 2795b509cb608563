"""Stock Transformers, tuned: 16 bits, batches of similar length, sdpa and fused AdamW. And ONNX Runtime."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch.nn.functional import cosine_similarity, cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForQuestionAnswering, XLMRobertaForQuestionAnswering
from transformers.masking_utils import create_bidirectional_mask
from transformers.models.xlm_roberta.modeling_xlm_roberta import XLMRobertaLayer

from tea_qa.models.files import ONNX_FILE
from tea_qa.models.hardware import DTYPES
from tea_qa.models.onnx_export import write_onnx_model
from tea_qa.models.onnx_model import create_session, get_thread_count

TOP_LOGITS = 20
MAX_ANSWER_LENGTH = 30
PAD_ID = 1

# From a padded batch to its (rows, 2, tokens) logits.
ComputeLogits = Callable[[dict[str, np.ndarray]], np.ndarray]


def read_squad(path: Path) -> list[dict[str, Any]]:
    return [
        {"question": qa["question"], "context": paragraph["context"], "answers": qa["answers"]}
        for article in json.loads(path.read_bytes())["data"]
        for paragraph in article["paragraphs"]
        for qa in paragraph["qas"]
    ]


def tokenize(tokenizer: Any, questions: list[str], contexts: list[str]) -> Any:
    return tokenizer(
        questions,
        contexts,
        truncation="only_second",
        max_length=384,
        stride=128,
        return_overflowing_tokens=True,
        return_offsets_mapping=True,
    )


def create_training_features(path: Path, tokenizer: Any) -> Dataset:
    def label_windows(rows: dict[str, list[Any]]) -> dict[str, list[Any]]:
        windows = tokenize(tokenizer, rows["question"], rows["context"])
        starts, ends = [], []
        for number, offsets in enumerate(windows["offset_mapping"]):
            answer = rows["answers"][windows["overflow_to_sample_mapping"][number]][0]
            begin, stop = answer["answer_start"], answer["answer_start"] + len(answer["text"])
            first, last = windows.sequence_ids(number).index(1), len(offsets) - 2
            if offsets[first][0] > begin or offsets[last][1] < stop:
                first = last = 0
            else:
                while first < last and offsets[first + 1][0] <= begin:
                    first += 1
                while last > first and offsets[last - 1][1] >= stop:
                    last -= 1
            starts.append(first)
            ends.append(last)
        return {"input_ids": windows["input_ids"], "start_positions": starts, "end_positions": ends}

    examples = Dataset.from_list(read_squad(path))
    # A given fingerprint spares it from hashing the tokenizer.
    return examples.map(
        label_windows, batched=True, remove_columns=examples.column_names, new_fingerprint="stock"
    )


def load_torch_model(checkpoint: str, device: str, precision: str) -> ComputeLogits:
    torch.backends.cuda.enable_cudnn_sdp(False)
    model = AutoModelForQuestionAnswering.from_pretrained(
        checkpoint, dtype=DTYPES[precision], use_kernels=False
    )
    model.to(device)

    @torch.inference_mode()
    def compute_logits(batch: dict[str, np.ndarray]) -> np.ndarray:
        output = model(**{name: torch.from_numpy(ids).to(device) for name, ids in batch.items()})
        return torch.stack([output.start_logits, output.end_logits], dim=1).float().cpu().numpy()

    return compute_logits


def write_quantized_model(checkpoint: str, directory: Path) -> Path:
    """ONNX Runtime's own dynamic quantisation, of a graph with fused attention, GELU and LayerNorm."""
    from onnxruntime.quantization import quantize_dynamic

    directory.mkdir()
    write_onnx_model(checkpoint, "fp32", directory)
    options = {"per_channel": True, "reduce_range": True, "use_external_data_format": True}
    quantize_dynamic(directory / ONNX_FILE, directory / "int8.onnx", ["MatMul"], **options)
    return directory / "int8.onnx"


def load_onnx_model(path: Path) -> ComputeLogits:
    """With the same session options as tea-qa."""
    session = create_session(path, get_thread_count())
    return lambda batch: np.stack(session.run(None, batch), axis=1)


def answer_questions(
    rows: list[dict[str, Any]], compute_logits: ComputeLogits, tokenizer: Any, batch_size: int
) -> list[str]:
    windows = tokenize(tokenizer, [row["question"] for row in rows], [row["context"] for row in rows])
    order = np.argsort([-len(ids) for ids in windows["input_ids"]]).tolist()
    best = [(-np.inf, "")] * len(rows)
    for start in range(0, len(order), batch_size):
        numbers = order[start : start + batch_size]
        inputs = {name: [windows[name][n] for n in numbers] for name in tokenizer.model_input_names}
        logits = compute_logits(dict(tokenizer.pad(inputs, return_tensors="np")))
        for number, (starts, ends) in zip(numbers, logits, strict=True):
            row = windows["overflow_to_sample_mapping"][number]
            offsets, parts = windows["offset_mapping"][number], windows.sequence_ids(number)
            tops = [np.argsort(-side[: len(parts)])[:TOP_LOGITS].tolist() for side in (starts, ends)]
            for first in tops[0]:
                for last in tops[1]:
                    if parts[first] == parts[last] == 1 and 0 <= last - first < MAX_ANSWER_LENGTH:
                        text = rows[row]["context"][offsets[first][0] : offsets[last][1]]
                        best[row] = max(best[row], (starts[first] + ends[last], text))
    return [text for _, text in best]


def collate(rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    def pad(windows: list[Any]) -> torch.Tensor:
        ids = pad_sequence([torch.tensor(window, dtype=torch.long) for window in windows], True, PAD_ID)
        return torch.nn.functional.pad(ids, (0, -ids.shape[1] % 8), value=PAD_ID)

    batch = {name: torch.tensor([row[name] for row in rows]) for name in ("start_positions", "end_positions")}
    batch["input_ids"] = pad([row["input_ids"] for row in rows])
    batch["attention_mask"] = batch["input_ids"] != PAD_ID
    if pairs := [row["pair_ids"] for row in rows if "pair_ids" in row]:
        batch |= {"pair_ids": pad(pairs), "has_pair": torch.tensor(["pair_ids" in row for row in rows])}
    return batch


class PlainTEA(XLMRobertaForQuestionAnswering):
    """The paper's loss, written plainly on padded batches. The rows that have a pair are the originals."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.otp = XLMRobertaLayer(config)
        self.post_init()

    def forward(self, **batch: Any) -> dict[str, torch.Tensor]:
        mask, mapping = batch["attention_mask"], torch.tensor(0.0)
        hidden = self.roberta(batch["input_ids"], attention_mask=mask).last_hidden_state
        if "pair_ids" in batch:
            rows, pair_mask = batch["has_pair"], batch["pair_ids"] != PAD_ID
            projected = self.otp(
                hidden[rows], create_bidirectional_mask(self.config, hidden[rows], mask[rows])
            )
            hidden = hidden.index_put((rows,), projected)
            partners = self.roberta(batch["pair_ids"], attention_mask=pair_mask).last_hidden_state
            cosines = cosine_similarity(_pool(projected, mask[rows]), _pool(partners, pair_mask))
            mapping = (1 - cosines).sum() / len(hidden)
        labels = torch.stack([batch["start_positions"], batch["end_positions"]], dim=1)
        return {"loss": cross_entropy(self.qa_outputs(hidden), labels) + mapping}


def _pool(hidden: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return (hidden.float() * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True)
