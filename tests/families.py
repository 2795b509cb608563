"""A tiny question answering checkpoint of each encoder family, with that family's kind of tokenizer."""

import string

import tiny
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

SIZES = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 64}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
CONFIGS = {
    "bert": SIZES | NO_DROPOUT,
    "distilbert": {"dim": 32, "n_layers": 2, "n_heads": 2, "hidden_dim": 64}
    | {"dropout": 0.0, "attention_dropout": 0.0, "qa_dropout": 0.0},
    "deberta-v2": SIZES | NO_DROPOUT | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
    # Its local attention must be shorter than the windows of the tests.
    "modernbert": SIZES | {"local_attention": 8, "cls_token_id": 2, "sep_token_id": 3},
    "rembert": SIZES | NO_DROPOUT | {"input_embedding_size": 16},
}
FAMILIES = list(CONFIGS)
SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDS = [word for words in tiny.WORDS.values() for word in words]
LETTERS = sorted(set("".join(WORDS) + string.ascii_letters + string.digits + string.punctuation))


def create_tokenizer(family):
    if family == "modernbert":
        return create_byte_level_tokenizer()
    if family in ("bert", "distilbert"):
        tokens = dict.fromkeys([*SPECIAL_TOKENS, *WORDS, *LETTERS, *(f"##{letter}" for letter in LETTERS)])
        tokenizer_class = transformers.BertTokenizer if family == "bert" else transformers.DistilBertTokenizer
        return tokenizer_class(vocab={token: i for i, token in enumerate(tokens)}, do_lower_case=False)
    pieces = [(token, 0.0) for token in SPECIAL_TOKENS] + [(f"▁{word}", -1.0) for word in WORDS]
    pieces += [(letter, -5.0) for letter in ["▁", *LETTERS]]
    if family == "rembert":
        return transformers.RemBertTokenizer(vocab=pieces, unk_token="[UNK]", pad_token="[PAD]")
    return transformers.DebertaV2Tokenizer(vocab=pieces)


def create_byte_level_tokenizer():
    """Its offsets include a word's leading space."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=SPECIAL_TOKENS, initial_alphabet=alphabet)
    backend.train_from_iterator([f" {word}" for word in WORDS], trainer)
    backend.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B [SEP]", [("[CLS]", 2), ("[SEP]", 3)]
    )
    names = ("pad_token", "unk_token", "cls_token", "sep_token", "mask_token")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_input_names=["input_ids", "attention_mask"],
        **dict(zip(names, SPECIAL_TOKENS, strict=True)),
    )


def write_checkpoint(directory, family):
    tokenizer = create_tokenizer(family)
    token_ids = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=len(tokenizer), **token_ids, **CONFIGS[family]
    )
    torch.manual_seed(0)
    model = tiny.perturb_weights(transformers.AutoModelForQuestionAnswering.from_config(config))
    tokenizer.save_pretrained(directory)
    model.save_pretrained(directory)
    return directory
