"""A tiny encoder and a tiny, templated data set, so that whole runs take seconds."""

import contextlib
import json
import os
import random
import socket
import string
import subprocess
import sys
from pathlib import Path

from tea_qa.corpus.example import Example, Span
from tea_qa.corpus.writing import write_corpus

ROOT = Path(__file__).parents[1]
WORDS = {
    "en": "Where is the in fox owl cat dog bee ant forest garden river tower field cave".split(),
    "ru": "Где сейчас этот в лис филин кот пёс шмель жук лесу саду реке башне поле гроте".split(),
}
IDENTITY_CONTRASTIVE_FLAGS = ["--projection_init", "identity", "--map_loss", "contrastive"]
WINDOW_FLAGS = ["--max_seq_length", "48", "--doc_stride", "8", "--all_windows"]


def create_examples(language, count, seed=0, is_original=True):
    """Passages of one to three windows that say where some animals are."""
    where, verb, article, inside, *nouns = WORDS[language]
    generator = random.Random(seed)
    examples = []
    for number in range(count):
        animals = generator.sample(nouns[:6], generator.randint(2, 6))
        locations = generator.sample(nouns[6:], len(animals))
        sentences = [f"{article} {a} {verb} {inside} {p}." for a, p in zip(animals, locations, strict=True)]
        context = " ".join(sentences) + f" {verb}" * generator.choice([0, 3, 40])
        asked = generator.randrange(len(animals))
        answer = Span(locations[asked], context.index(locations[asked]))
        question = f"{where} {verb} {article} {animals[asked]}?"
        examples.append(Example(f"{seed}-{number}", language, question, context, (answer,), is_original))
    return examples


def create_pairs(originals):
    """Substitutes for back-translations, of other lengths, for two originals in three."""
    return [
        Example(e.id, e.language, e.question, e.context.replace("the ", ""), None, False)
        for number, e in enumerate(originals)
        if number % 3
    ]


def write_checkpoint(directory, dropout=0.1):
    import torch
    from transformers import XLMRobertaConfig, XLMRobertaForMaskedLM, XLMRobertaTokenizer

    letters = sorted(set("".join(WORDS["ru"]) + string.ascii_letters + string.digits + string.punctuation))
    vocabulary = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>")]
    vocabulary += [(f"▁{word}", -1.0) for words in WORDS.values() for word in words]
    vocabulary += [(letter, -5.0) for letter in ["▁", *letters]] + [("<mask>", 0.0)]
    XLMRobertaTokenizer(vocab=vocabulary).save_pretrained(directory)
    config = XLMRobertaConfig(
        vocab_size=len(vocabulary),
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=64,
        max_position_embeddings=514,
        type_vocab_size=1,
        initializer_range=0.1,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
    )
    torch.manual_seed(0)
    XLMRobertaForMaskedLM(config).save_pretrained(directory)
    return directory


def write_data(directory):
    originals = create_examples("en", 14)
    write_corpus(directory / "en.json", originals)
    write_corpus(directory / "ru.json", create_examples("ru", 12))
    write_corpus(directory / "pairs.jsonl", create_pairs(originals))
    write_corpus(directory / "test.en.json", create_examples("en", 9, seed=1))
    write_corpus(directory / "test.ru.json", create_examples("ru", 7, seed=2))
    write_corpus(directory / "validation.json", create_examples("ru", 5, seed=3))
    return directory


def get_run_flags(checkpoint, data, output_dir):
    """A whole TEA run. Flags that follow these win over them."""
    return [
        *("--model_name_or_path", str(checkpoint), "--data_dir", str(data), "--output_dir", str(output_dir)),
        *("--train_file", "en.json", "--translated_files", "ru=ru.json"),
        *("--backtranslation_file", "pairs.jsonl", "--eval_files", "en=test.en.json", "ru=test.ru.json"),
        *("--global_batch_size", "8", "--num_train_epochs", "2", "--learning_rate", "1e-3"),
        *(
            "--logging_steps",
            "1",
            "--use_cpu",
            "--mixed_precision",
            "no",
            "--disable_tqdm",
            "true",
            *WINDOW_FLAGS,
        ),
    ]


def run_training(*flags):
    import run_tea_qa

    run_tea_qa.main([str(flag) for flag in flags])


def start_python(*arguments, **environment):
    """Python in a process group of its own."""
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | {"OMP_NUM_THREADS": "1"} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def wait_for_process(process, status=0):
    output, _ = process.communicate(timeout=300)
    assert process.returncode == status, output
    return output


def find_free_port():
    """Below the range that the system hands out, where another socket could take it before it is used."""
    while True:
        port = random.SystemRandom().randrange(20000, 30000)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def get_two_process_launcher():
    return ["-m", "torch.distributed.run", "--nproc_per_node", 2, "--master_port", find_free_port()]


def read_json(path):
    return json.loads(Path(path).read_bytes())


def load_weights(directory):
    from safetensors.torch import load_file

    return load_file(Path(directory) / "model.safetensors")


def perturb_weights(model):
    """As after training: no weight is 0 or 1."""
    import torch

    torch.manual_seed(2)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return model


def create_training_set(examples, windower, pairs=None, **fixed_settings):
    from tea_qa.training import sampling

    arguments = sampling.SamplingArguments(all_windows=True)
    return sampling.create_training_set(examples, windower, arguments, pairs, **fixed_settings)


def create_training_windows(*arguments, **fixed_settings):
    return create_training_set(*arguments, **fixed_settings).all_windows


def pack_token_ids(rows, is_original, config, device="cpu"):
    import numpy as np
    import torch

    from tea_qa.models.attention import pack_windows
    from tea_qa.windows import Window

    windows = [Window(np.asarray(ids), None, slice(0), 0) for ids in rows]
    return pack_windows(windows, is_original, config, torch.device(device))
