import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from baton.models.loader.source import locate
from baton.server.text.files import TextFiles, read_text_files
from baton.server.text.template import ChatTemplate
from baton.server.text.tokenizer import Tokenizer
from baton.utils.errors import RequestError, StartupError

TEXTS = ["", "ab abc", "  hello the\tworld \r\n", "é€ 日本語 👩‍👩‍👧 \x00\x7f\xad", "<|im_start|>a<|im_end|> <s>b</s> c"]


def load(folder):
    sent = msgspec.json.encode(read_text_files(folder))
    return Tokenizer(msgspec.json.decode(sent, type=TextFiles))


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_agrees_with_transformers(folder, texts):
    # AutoTokenizer would rebuild the pre-tokenizer from `tokenizer_class`, and lose SmolLM2's splitting of digits.
    ours, theirs = load(folder), PreTrainedTokenizerFast.from_pretrained(folder)
    assert ours.eos_token_ids == (theirs.eos_token_id,)
    for text in texts:
        for flag in (True, False):
            assert ours.encode(text, add_special_tokens=flag) == theirs.encode(text, add_special_tokens=flag)
            ids = theirs.encode(text)
            assert ours.decode(ids, skip_special_tokens=flag) == theirs.decode(ids, skip_special_tokens=flag)


def test_agrees_with_transformers(folder):
    assert_agrees_with_transformers(folder, TEXTS)


def test_invalid_bytes_decode_as_in_transformers(byte_level_folder):
    ours, theirs = load(byte_level_folder), AutoTokenizer.from_pretrained(byte_level_folder)
    ids = random.Random(0).choices(range(len(theirs)), k=20_000)
    assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)


def test_token_bytes_join_to_the_text(folder):
    tokenizer, text = load(folder), "ab é€\n日"
    ids = tokenizer.encode(text, add_special_tokens=False)
    assert b"".join(map(tokenizer.token_bytes, ids)).lstrip() == text.encode()
    assert tokenizer.token_text(ids[-1]) == "\ufffd"
    assert tokenizer.token_text(tokenizer.eos_token_ids[0]) in ("<|im_end|>", "</s>")


def test_ids_beyond_the_vocabulary_are_nothing(folder):
    tokenizer = load(folder)
    assert tokenizer.decode([287, *tokenizer.encode("ab"), 2**40, -1]) == "ab"
    assert tokenizer.token_bytes(287) == b""


@pytest.mark.parametrize(("scheme", "expected"), [("first", "ab a"), ("never", " ab a")])
def test_a_metaspace_decoder(sentencepiece_folder, scheme, expected):
    decoder = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    edit(sentencepiece_folder / "tokenizer.json", decoder=decoder)
    tokenizer = load(sentencepiece_folder)
    assert tokenizer.decode(tokenizer.encode("ab a")) == expected


def test_saved_truncation_and_padding_are_ignored(byte_level_folder):
    expected = load(byte_level_folder).encode("abcdefgh")
    edit(
        byte_level_folder / "tokenizer.json",
        truncation={"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0},
        padding={"strategy": {"Fixed": 32}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "!"},
    )
    assert load(byte_level_folder).encode("abcdefgh") == expected


@pytest.mark.parametrize(
    "changes",
    [
        {"eos_token": {"__type": "AddedToken", "content": "<|endoftext|>", "lstrip": False}},
        {"eos_token": "<new>"},
        {"extra_special_tokens": ["<new>"]},
        {"extra_special_tokens": {"image_token": "<new>"}},
        {"additional_special_tokens": ["<new>"]},
        {"added_tokens_decoder": {"276": {"content": "<new>", "special": True}, "275": {"content": "<think>"}}},
        {"add_bos_token": True, "bos_token": "<|im_start|>"},
    ],
)
def test_every_form_of_special_token(byte_level_folder, changes):
    edit(byte_level_folder / "tokenizer_config.json", **changes)
    assert_agrees_with_transformers(byte_level_folder, ["a<new>b<think><|endoftext|>"])


def test_the_older_special_tokens_map(byte_level_folder):
    (byte_level_folder / "special_tokens_map.json").write_text('{"eos_token": {"content": "<|endoftext|>"}}')
    assert_agrees_with_transformers(byte_level_folder, TEXTS)


def test_the_end_of_turn_token_is_an_end_token(byte_level_folder):
    edit(byte_level_folder / "tokenizer_config.json", eos_token="<|endoftext|>", eot_token="<|im_end|>")
    tokenizer = load(byte_level_folder)
    assert list(tokenizer.eos_token_ids) == tokenizer.encode("<|endoftext|><|im_end|>")


def test_tokenizer_json_is_trusted_over_the_class(byte_level_folder):
    expected = load(byte_level_folder).encode("hello the world")
    edit(byte_level_folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer")
    assert load(byte_level_folder).encode("hello the world") == expected


@pytest.mark.parametrize(
    ("kind", "flag", "is_added"),
    [
        ("LlamaTokenizerFast", True, True),
        ("GemmaTokenizer", None, True),
        ("LlamaTokenizerFast", False, False),
        ("Qwen2Tokenizer", True, False),
    ],
)
def test_a_bos_that_only_the_config_asks_for(byte_level_folder, kind, flag, is_added):
    bos, *text = load(byte_level_folder).encode("<|im_start|>hello")
    settings = {"tokenizer_class": kind, "add_bos_token": flag, "bos_token": "<|im_start|>"}
    edit(byte_level_folder / "tokenizer_config.json", **settings)
    tokenizer = load(byte_level_folder)
    assert tokenizer.encode("hello") == [bos] * is_added + text
    assert tokenizer.encode("hello", add_special_tokens=False) == text


def test_a_bos_that_both_files_ask_for_comes_once(sentencepiece_folder):
    edit(sentencepiece_folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", add_bos_token=True)
    tokenizer = load(sentencepiece_folder)
    assert tokenizer.encode("ab").count(1) == 1 and tokenizer.added_around == ([1], [])


def test_a_lone_surrogate_is_a_bad_request(byte_level_folder):
    with pytest.raises(RequestError, match="surrogate"):
        load(byte_level_folder).encode("a\ud83d")


def test_other_threads_run_during_encoding(byte_level_folder):
    tokenizer, turns = load(byte_level_folder), 0
    with ThreadPoolExecutor(1) as pool:
        encoding = pool.submit(tokenizer.encode, "hello world " * 50_000)
        while not encoding.done():
            time.sleep(0.001)
            turns += 1
    assert turns > 5


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_text(path.read_text()[:100]),
        lambda path: edit(path, decoder={"type": "WordPiece", "prefix": "##", "cleanup": True}),
    ],
)
def test_an_unusable_tokenizer_stops_start_up(byte_level_folder, damage):
    damage(byte_level_folder / "tokenizer.json")
    with pytest.raises(StartupError, match=r"tokenizer\.json"):
        load(byte_level_folder)


@pytest.mark.stage("integration")
def test_a_real_tokenizer_and_template():
    folder = locate("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False)
    assert_agrees_with_transformers(folder, [*TEXTS, "In 2024,  1234 isn't 12 ."])
    ours, theirs = load(folder), AutoTokenizer.from_pretrained(folder)
    ids = list(range(len(theirs)))
    assert ours.decode(ids, skip_special_tokens=False) == theirs.decode(ids)
    chat = [{"role": "user", "content": "Hi"}]
    expected = theirs.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    assert ChatTemplate(read_text_files(folder)).render(chat) == expected
