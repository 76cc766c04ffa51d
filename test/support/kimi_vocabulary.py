"""A small vocabulary in Kimi's files, and the same in the tiktoken library."""

import base64
import json
import random

import tiktoken
from tokenizers import Tokenizer, models, trainers

# As the checkpoints publish it.
PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)
RANKS = 2048
SIZE = RANKS + 256
# With gaps between them, as published.
NAMED = {"[BOS]": RANKS, "[EOS]": RANKS + 1, "<|im_end|>": RANKS + 2, "<think>": RANKS + 22, "[PAD]": SIZE - 1}
_KINDS = [
    ["a", "b", "the", "A", "B", "The", "é", "\u01c5", "\u02b0", "\u0301", "ж", "Ж"],
    ["中", "文", "々", "\u3007", "\u2e80", "𠀀", "の", "ー", "한", "ก", "ع"],
    ["1", "23", "4567", "\u0663", "½", "\u2167"],
    ["'s", "'T", "'re", "'VE", "'m", "'Ll", "'d", "'\u017f", "'", "\u2019s"],
    [" ", " ", "  ", "\t", "\n", "\r\n", "\x85", "\xa0", "\u3000", "\u2028", "\x1c", "\u180e"],
    [".", "!", "/", "。", "<|", "\x00", "\xad", "👩\u200d👧"],
]


def mixed_text(rng, extra=()):
    kinds = [*_KINDS, extra] if extra else _KINDS
    return "".join(rng.choice(rng.choice(kinds)) for _ in range(rng.randrange(30)))


def trained_tokens():
    """Trained on whole texts, so that tokens span the pattern's cuts, and a wrong cut gives other ids."""
    rng, alphabet = random.Random(0), [chr(byte) for byte in range(256)]
    texts = [mixed_text(rng).encode().decode("latin-1") for _ in range(3000)]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=RANKS, initial_alphabet=alphabet, show_progress=False)
    )
    return [tokenizer.id_to_token(rank).encode("latin-1") for rank in range(RANKS)]


def write_vocabulary(folder, tokens, **settings):
    """Writes the two files, and returns tiktoken's encoding of them."""
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    config = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {id: {"content": text, "special": text != "<think>"} for text, id in NAMED.items()},
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "pad_token": "[PAD]",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config | settings))
    reserved = {f"<|reserved_token_{id}|>": id for id in range(RANKS, SIZE) if id not in NAMED.values()}
    ranks = {token: rank for rank, token in enumerate(tokens)}
    return tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=NAMED | reserved)
