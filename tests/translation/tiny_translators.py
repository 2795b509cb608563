"""Tiny models of each translation family, trained to reproduce a phrase book."""

import json

import sentencepiece
import torch
import transformers as hf

PHRASES = {
    "de": {"the cat sleeps": "die katze ruht", "a dog runs": "ein hund rennt"},
    "sw": {"the cat sleeps": "paka hulala", "a dog runs": "mbwa anakimbia"},
}
TEXTS = [text for book in PHRASES.values() for pair in book.items() for text in pair]
WORDS = sorted({f"▁{word}" for text in TEXTS for word in text.split()})
SHAPE = {"d_model": 32, "dropout": 0.0, "encoder_layerdrop": 0.0, "decoder_layerdrop": 0.0} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 64}.items()
}


def index_tokens(tokens):
    return {token: index for index, token in enumerate(tokens)}


def write_vocabulary(directory, tokens):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS),
        model_prefix=directory / "words",
        model_type="word",
        vocab_size=len(WORDS) + 3,
        minloglevel=2,
    )
    (directory / "words.json").write_text(json.dumps(index_tokens(tokens)))
    return str(directory / "words.model"), str(directory / "words.json")


def create_marian(directory):
    pieces, words = write_vocabulary(directory, ["</s>", "<unk>", ">>deu<<", ">>swh<<", *WORDS, "<pad>"])
    tokenizer = hf.MarianTokenizer(pieces, pieces, words, source_lang="en", target_lang="mul")
    pad = tokenizer.pad_token_id
    config = hf.MarianConfig(vocab_size=pad + 1, pad_token_id=pad, decoder_start_token_id=pad, **SHAPE)
    model = hf.MarianMTModel(config)
    # As in opus-mt, the decoder starts from a zero vector.
    embeddings = model.get_input_embeddings().weight
    embeddings.data[pad] = 0
    embeddings.register_hook(lambda gradient: gradient.index_fill(0, torch.tensor(pad), 0))
    tags = {"de": ">>deu<<", "sw": ">>swh<<"}
    return model, tokenizer, lambda code, text, target: tokenizer(f"{tags[code]} {text}", text_target=target)


def create_with_language_tokens(tokenizer, size, codes):
    def encode(code, text, target):
        tokenizer.src_lang, tokenizer.tgt_lang = codes["en"], codes[code]
        return tokenizer(text, text_target=target)

    return hf.M2M100ForConditionalGeneration(hf.M2M100Config(vocab_size=size, **SHAPE)), tokenizer, encode


def create_m2m_100(directory):
    pieces, words = write_vocabulary(directory, ["<s>", "<pad>", "</s>", "<unk>", *WORDS])
    size = 4 + len(WORDS) + 100 + 8  # Its languages and its filler words.
    return create_with_language_tokens(
        hf.M2M100Tokenizer(words, pieces), size, {"en": "en", "de": "de", "sw": "sw"}
    )


def create_nllb(directory):
    codes = {"en": "eng_Latn", "de": "deu_Latn", "sw": "swh_Latn"}
    vocabulary = index_tokens(["<s>", "<pad>", "</s>", "<unk>", *sorted(set("".join(WORDS)))])
    tokenizer = hf.NllbTokenizer(vocab=vocabulary, merges=[], extra_special_tokens=list(codes.values()))
    return create_with_language_tokens(tokenizer, len(tokenizer), codes)


def create_madlad(directory):
    pieces = ["<pad>", "</s>", "<unk>", "▁", "<2en>", "<2de>", "<2sw>", "<2translate>", *WORDS]
    tokenizer = hf.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)
    shape = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
    model = hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=len(pieces), decoder_start_token_id=0, **shape)
    )
    return model, tokenizer, lambda code, text, target: tokenizer(f"<2{code}> {text}", text_target=target)


FAMILIES = {"marian": create_marian, "m2m_100": create_m2m_100, "nllb": create_nllb, "madlad": create_madlad}


def train_checkpoint(family, directory):
    torch.manual_seed(0)
    model, tokenizer, encode = FAMILIES[family](directory)
    rows = [encode(code, *pair) for code, book in PHRASES.items() for pair in book.items()]
    batch = hf.DataCollatorForSeq2Seq(tokenizer)(rows)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for _ in range(600):
        loss = model(**batch).loss
        if loss < 0.02:
            break
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)
