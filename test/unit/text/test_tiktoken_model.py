"""Kimi's ranks, against the tiktoken library."""

import json
import random
import shutil

import pytest

from baton.bench_serving.words import load_words
from baton.server.text.files import read_text_files
from baton.server.text.tokenizer import Tokenizer
from baton.utils.errors import StartupError
from baton.utils.grammar import new_matcher, open_vocabulary
from support.kimi_vocabulary import NAMED, RANKS, SIZE, mixed_text, trained_tokens, write_vocabulary
from unit.text.matching import allowed

MARKERS = [*NAMED, f"<|reserved_token_{RANKS + 5}|>", f"<|reserved_token_{RANKS}|>", "[EOS"]
LFS_POINTER = ["version https://git-lfs.github.com/spec/v1", "oid sha256:b6c497a7", "size 2795286"]


@pytest.fixture(scope="module")
def tokens():
    return trained_tokens()


@pytest.fixture
def theirs(tokens, tmp_path):
    return write_vocabulary(tmp_path, tokens)


@pytest.mark.parametrize("shuffled", [False, True], ids=["trained", "shuffled"])
def test_any_text_has_tiktokens_ids(tokens, tmp_path, shuffled):
    """Shuffled ranks have tokens that rank before their parts, and tokens that no merges lead to."""
    rng = random.Random(1)
    theirs = write_vocabulary(tmp_path, rng.sample(tokens, RANKS) if shuffled else tokens)
    ours = Tokenizer(read_text_files(tmp_path))
    for text in (mixed_text(rng, MARKERS) for _ in range(2000)):
        ids = ours.encode(text)
        assert ids == theirs.encode(text, allowed_special="all"), ascii(text)
        assert ours.decode(ids, skip_special_tokens=False) == text


def test_every_id_has_tiktokens_bytes_and_the_configs_role(theirs, tmp_path):
    ours = Tokenizer(read_text_files(tmp_path))
    assert [ours.token_bytes(id) for id in range(SIZE + 1)] == [*theirs.decode_tokens_bytes(range(SIZE)), b""]
    assert ours.decode([*NAMED.values(), RANKS + 3]) == f"<think><|reserved_token_{RANKS + 3}|>"
    assert ours.eos_token_ids == (NAMED["[EOS]"],)


def test_a_grammar_allows_the_ranks_that_fit_and_no_added_token(theirs, tokens, tmp_path):
    vocabulary = open_vocabulary(read_text_files(tmp_path).tokenizer_json, SIZE, [NAMED["[EOS]"]])
    printable = [rank for rank, token in enumerate(tokens) if all(0x20 <= byte < 0x7F for byte in token)]
    assert allowed(new_matcher(vocabulary, "start: /[ -~]+/")) == printable
    assert allowed(new_matcher(vocabulary, f"start: <[{NAMED['<think>']}]>")) == [NAMED["<think>"]]
    rng = random.Random(2)
    for text in (mixed_text(rng) for _ in range(200)):  # llguidance tokenizes the text that a grammar forces
        assert vocabulary.tokenize_str(text) == theirs.encode(text), ascii(text)


def test_the_benchmarks_words_are_one_token_each(tokens, tmp_path):
    theirs = write_vocabulary(tmp_path, [*tokens[:-2], b"word", b" word"])
    words = load_words(str(tmp_path))
    assert "word" in words and len(theirs.encode(" ".join(words))) == len(words)


def test_the_configs_class_chooses_between_two_vocabularies(theirs, tokens, tmp_path, byte_level_folder):
    from_ranks, saved = read_text_files(tmp_path), read_text_files(byte_level_folder).tokenizer_json
    shutil.copy(byte_level_folder / "tokenizer.json", tmp_path)
    assert read_text_files(tmp_path) == from_ranks
    (tmp_path / "tiktoken.model").unlink()
    assert read_text_files(tmp_path).tokenizer_json == saved
    write_vocabulary(tmp_path, tokens, tokenizer_class="TokenizersBackend")
    assert read_text_files(tmp_path).tokenizer_json == saved
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(StartupError, match=r"neither tokenizer\.json nor Kimi's tiktoken\.model"):
        read_text_files(tmp_path)


def test_ranks_saved_on_windows_or_in_another_order_are_the_same(theirs, tmp_path):
    clean, path = read_text_files(tmp_path), tmp_path / "tiktoken.model"
    path.write_bytes(b"\xef\xbb\xbf" + b" \r\n\r\n".join(reversed(path.read_bytes().splitlines())))
    assert read_text_files(tmp_path) == clean


def refusal(folder):
    with pytest.raises(StartupError) as caught:
        read_text_files(folder)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda lines: LFS_POINTER, "Line 1 of"),
        (lambda lines: [*lines[:300], "YW!= 300", *lines[301:]], "Line 301 of"),
        (lambda lines: [*lines[:300], "é 300", *lines[301:]], "Line 301 of"),
        (lambda lines: [*lines[:-1], lines[-1].split()[0]], f"Line {RANKS} of"),
        (lambda lines: ["\udcff"], "not UTF-8"),
        (lambda lines: [], "256 bytes"),
        (lambda lines: ["bm8gYnl0ZQ== 0", *lines[1:]], "256 bytes"),
        (lambda lines: [*lines[:300], *lines[301:]], "skips"),
        (lambda lines: [*lines[:-1], lines[-1][:-1]], "repeats a rank"),
        (lambda lines: [*lines[:-1], f"YQ== {RANKS - 1}"], "repeats a token"),
        (lambda lines: lines[:-1], f"has {RANKS - 1} tokens"),
        (lambda lines: [*lines, f"b25lIG1vcmU= {RANKS}"], f"has {RANKS + 1} tokens"),
    ],
)
def test_damaged_ranks_are_named_in_one_line(theirs, tmp_path, damage, said):
    path = tmp_path / "tiktoken.model"
    path.write_text("\n".join(damage(path.read_text().splitlines())), encoding="utf-8", errors="surrogateescape")
    message = refusal(tmp_path)
    assert str(path) in message and said in message


@pytest.mark.parametrize("texts", [[], ["[BOS]", "[BOS]"], ["a"], [""]], ids=json.dumps)
def test_added_tokens_that_would_get_other_ids_are_refused(tokens, tmp_path, texts):
    named = {id: {"content": text} for id, text in enumerate(texts, RANKS)}
    write_vocabulary(tmp_path, tokens, added_tokens_decoder=named)
    assert "tokenizer_config.json" in refusal(tmp_path)
