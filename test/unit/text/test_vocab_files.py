"""A Qwen2 vocabulary without a tokenizer.json, as SDAR publishes it, against transformers' reading of its files."""

import json

import pytest
import transformers

from baton.server.text.files import read_text_files
from baton.server.text.tokenizer import Tokenizer
from support.checkpoints import SPECIAL_TOKENS, build_tokenizer

TEXTS = ["hello the world", "It's 12345 e\u0301€\r\n\n  in", "<|im_start|>or 中文<|im_end|>", "# "]


@pytest.mark.parametrize(("mark", "line_end"), [("", "\n"), ("\ufeff", "\r\n")], ids=["clean", "from-windows"])
def test_text_becomes_the_same_tokens(tmp_path, mark, line_end):
    build_tokenizer().backend_tokenizer.model.save(str(tmp_path))
    first = len(json.loads((tmp_path / "vocab.json").read_text()))
    added = {id: {"content": token, "special": True} for id, token in enumerate(SPECIAL_TOKENS, first)}
    config = {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": added, "eos_token": "<|im_end|>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    theirs = transformers.Qwen2Tokenizer.from_pretrained(tmp_path)
    (merges := tmp_path / "merges.txt").write_text(mark + merges.read_text(), newline=line_end)
    ours = Tokenizer(read_text_files(tmp_path))
    assert [list(ours.encode(text)) for text in TEXTS] == [theirs.encode(text) for text in TEXTS]
