"""One position's logprobs as an object, which is how tests like to write and read them."""

from typing import NamedTuple

from baton.core.logprobs import Logprobs, pack


class Logprob(NamedTuple):
    value: float
    top: tuple = ()  # (token, logprob)
    chosen: tuple = ()


def packed(logprobs):
    return b"".join(pack(at.value, [t for t, _ in at.top], [v for _, v in at.top], at.chosen) for at in logprobs)


def unpacked(data, positions, chosen=0):
    rows = Logprobs(data, positions if data else 0, chosen)
    return list(map(Logprob, rows.own(), map(tuple, rows.top()), map(tuple, rows.chosen())))
