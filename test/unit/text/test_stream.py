import random
import time

import pytest

from baton.server.output_processor import IncrementalDetokenizer
from baton.server.text.files import read_text_files
from baton.server.text.tokenizer import Tokenizer


@pytest.fixture
def tokenizer(byte_level_folder):
    return Tokenizer(read_text_files(byte_level_folder))


def pieces(stream, ids):
    return [*map(stream.push, ids), stream.flush()]


def cut(text, stops, keep_stop):
    for end in range(len(text) + 1):
        if ending := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(ending, key=len)
            return text[: end if keep_stop else end - len(stop)], stop
    return text, None


def test_the_joined_stream_equals_decoding_whole_and_then_cutting(folder):
    tokenizer = Tokenizer(read_text_files(folder))
    common = tokenizer.encode("ab ab aab  hello the é€日<|im_end|></s>")
    stopped = 0
    for seed in range(3000):
        rng = random.Random(seed)
        ids = []
        for _ in range(rng.randrange(10)):
            start = rng.randrange(len(common))
            ids += common[start : start + rng.randint(1, 6)] if rng.random() < 0.8 else [rng.randrange(288)]
        prompt = rng.choice([[], list(tokenizer.eos_token_ids), tokenizer.encode("ab")])
        skip, keep_stop = rng.random() < 0.5, rng.random() < 0.5
        before = tokenizer.decode(prompt, skip_special_tokens=skip)
        text = tokenizer.decode(prompt + ids, skip_special_tokens=skip).removeprefix(before)
        starts = [rng.randrange(len(text)) for _ in range(rng.randrange(4)) if text]
        stops = [text[start : start + rng.randint(1, 6)] + rng.choice(["", "a", "?"]) for start in starts]
        stream = IncrementalDetokenizer(tokenizer, prompt, stop=stops, keep_stop=keep_stop, skip_special_tokens=skip)
        assert ("".join(pieces(stream, ids)), stream.matched) == cut(text, stops, keep_stop), f"seed {seed}"
        stopped += stream.matched is not None
    assert 500 < stopped < 2500


@pytest.mark.parametrize(
    ("text", "stop", "expected"),
    [
        ("abcdef", ["cde"], ["a", "b", "", "", "", "", ""]),
        ("abcdef", ["efg"], ["a", "b", "c", "d", "", "", "ef"]),
        ("aaac", ["aab"], ["", "", "a", "aac", ""]),
        ("abcd", ["abcd", "bc"], ["", "", "a", "", ""]),
        ("日a", [""], ["", "", "日", "a", ""]),
    ],
)
def test_text_is_held_no_longer_than_it_must_be(tokenizer, text, stop, expected):
    assert pieces(IncrementalDetokenizer(tokenizer, stop=stop), tokenizer.encode(text)) == expected


@pytest.mark.parametrize(
    ("stop", "keep_stop", "expected"),
    [
        ("<|im_start|>", False, "a.\n"),
        ("\n<|im_start|>", False, "a."),
        ("<|im_start|>user", False, "a.\n"),
        ("<|im_start|>user", True, "a.\nuser"),
        (".\n<|im_start|>user<|im_end|>", False, "a"),
        ("\nus", False, "a."),
        ("<|im_start|>system", False, None),
        ("start", False, None),
    ],
)
def test_a_skipped_token_counts_for_a_stop_string_that_spells_it_out(tokenizer, stop, keep_stop, expected):
    stream = IncrementalDetokenizer(tokenizer, stop=[stop, "<|im_start|>never"], keep_stop=keep_stop)
    text = "".join(pieces(stream, tokenizer.encode("a.\n<|im_start|>user<|im_end|>b")))
    assert (text, stream.matched) == (("a.\nuserb", None) if expected is None else (expected, stop))


def test_stop_strings_with_a_special_token_cut_where_they_would_if_it_were_shown(tokenizer):
    special, stopped = "<|im_start|>", 0
    for seed in range(1000):
        rng = random.Random(seed)
        text, before, after = ("".join(rng.choices(["a", "b", special], k=rng.randrange(k))) for k in (12, 3, 3))
        stop, keep_stop = before + special + after, rng.random() < 0.5
        expected, matched = cut(text, [stop], keep_stop)
        stream = IncrementalDetokenizer(tokenizer, stop=[stop], keep_stop=keep_stop)
        got = "".join(pieces(stream, tokenizer.encode(text)))
        assert (got, stream.matched) == (expected.replace(special, ""), matched), f"seed {seed}"
        stopped += matched is not None
    assert 100 < stopped < 900


def test_only_matches_that_end_while_stopping_is_allowed_count(tokenizer):
    a, b = tokenizer.encode("ab")
    stream = IncrementalDetokenizer(tokenizer, stop=["ab", "abba"])
    early = [stream.push(token, may_stop=False) for token in (a, b)]
    assert "".join([*early, stream.push(a, may_stop=False)]) == "ab"
    assert stream.matched is None
    assert (stream.push(b), stream.matched) == ("", "ab")


def test_a_match_that_was_passed_over_does_not_count_later(tokenizer):
    stream = IncrementalDetokenizer(tokenizer, stop=["ab", "abcd"])
    early = [stream.push(token, may_stop=False) for token in tokenizer.encode("ab")]
    assert "".join(early + pieces(stream, tokenizer.encode("c"))) == "abc"
    assert stream.matched is None


def test_the_prompt_is_neither_shown_nor_matched(tokenizer):
    stream = IncrementalDetokenizer(tokenizer, tokenizer.encode("a日")[:-1], stop=["ab"])
    assert pieces(stream, tokenizer.encode("b")) == ["b", ""]


def test_a_long_run_of_invalid_bytes_flows_at_once_and_quickly(tokenizer):
    continuation_byte = tokenizer.encode("日")[-1]
    stream = IncrementalDetokenizer(tokenizer, stop=["\ufffd\ufffd!", "end"])
    started = time.process_time()
    sent = [stream.push(continuation_byte) for _ in range(40_000)]
    assert time.process_time() - started < 2
    assert set(sent[2:]) == {"\ufffd"}
