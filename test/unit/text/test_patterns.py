"""Patterns that llguidance does not take as they are, against Python's own regular expressions."""

import itertools
import random
import re

import pytest

from baton.server.grammars import lookarounds, regexes
from baton.server.grammars.keywords import Unenforceable

TEXTS = ["".join(letters) for length in range(5) for letters in itertools.product("ab.", repeat=length)]


def random_pattern(rng, depth=2):
    def piece():
        if depth and rng.random() < 0.4:
            opening = rng.choice(["(", "(?:", "(?=", "(?!"])
            group = opening + "|".join(random_pattern(rng, depth - 1) for _ in range(rng.randint(1, 2))) + ")"
            return group + rng.choice(["", "*", "?", "{2}"] if opening in ("(", "(?:") else [""])
        if rng.random() < 0.25:
            return rng.choice(["^", "$", r"\b", "(?<=a)", r"(?<!\w)"])
        return rng.choice(["a", "b", r"\.", ".", r"\w", "[^a]", r"[\W[b]"]) + rng.choice(["", "", "*", "+?", "{1,2}"])

    return "".join(piece() for _ in range(rng.randint(1, 3)))


def in_python(pattern):
    return re.sub(r"\\x\{(\w+)\}", lambda code: f"\\U{code[1]:0>8}", pattern)


def test_a_plain_pattern_is_found_in_the_same_texts():
    rng, refused = random.Random(0), 0
    for _ in range(150):
        pattern = rng.choice(["", "^"]) + random_pattern(rng)
        try:
            plain = [lookarounds.plain(each) for each in lookarounds.conjuncts(regexes.read(pattern))]
        except Unenforceable:
            refused += 1
            continue
        assert not any(re.search(r"\(\?[=!<]|\\b", each) for each in plain)
        finders = [re.compile(in_python(each)).search for each in plain]
        found = [text for text in TEXTS if all(finder(text) for finder in finders)]
        assert found == list(filter(re.compile(pattern).search, TEXTS)), pattern
    assert refused < 3


@pytest.mark.parametrize(
    ("pattern", "reason"),
    [
        (r"(a)\1", "backreference"),
        ("(?<=ab)c", "looks behind"),
        (r"\ba[ab]{40}\b|a.{30}$", "too complex"),
        (r"\b(?:a{9999}){9999}", "too complex"),
        ("(a", "unclosed"),
        ("[a", "ends too soon"),
        ("[b-a]", "range"),
    ],
)
def test_what_has_no_plain_form_is_refused(pattern, reason):
    with pytest.raises(Unenforceable, match=reason):
        lookarounds.plain(regexes.read(pattern))
