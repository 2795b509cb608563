"""Translation on a GPU needs torch alone: neither CTranslate2 nor the cuBLAS of CUDA 12."""

import sys

import pytest
import torch
from translation.tiny_translators import FAMILIES, PHRASES, train_checkpoint

from data_prep.translation.local import LocalTranslator


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("family", FAMILIES)
def test_default_device_translates_on_the_gpu(family, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ctranslate2", None)
    translator = LocalTranslator("en", "de", train_checkpoint(family, tmp_path))
    sentences, expected = list(PHRASES["de"]), list(PHRASES["de"].values())
    assert translator.translate(sentences) == translator.retry(sentences) == expected
    assert translator.engine.device.type == "cuda"
    allocated = torch.cuda.memory_allocated()
    translator.release()
    assert torch.cuda.memory_allocated() < allocated
