"""Rids a schema's pattern of lookarounds and word boundaries, which llguidance lacks.

They add nothing to what a regular expression can say. So a pattern becomes an automaton, and that a plain pattern.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from baton.server.grammars.keywords import Unenforceable
from baton.server.grammars.regexes import (
    ANY_TEXT,
    END,
    LAST_CODE_POINT,
    START,
    Characters,
    Concatenation,
    Either,
    Look,
    Ranges,
    Regex,
    Repeat,
    complement,
    has_looks,
    written,
    written_class,
)

_MAX_STEPS = 100_000  # some 0.2 s
_MAX_CHARACTERS = 50_000
_TOO_COMPLEX = "its lookarounds are too complex"

# What the rest of the text must be like: any one of several sets of conditions. A condition is a node from which it
# must match, or a state that it must not be like.
State = frozenset[frozenset["int | State"]]
_NEVER: State = frozenset()
_ALWAYS: State = frozenset({frozenset()})
_MATCHED = 0  # the node that any text may follow
_NO_CHARACTER = -1  # at either end of the text


def conjuncts(regex: Regex) -> list[Regex]:
    """Splits off the lookaheads at the start as patterns of their own, which cost far less than their product."""
    if not (isinstance(regex, Concatenation) and regex.items[:1] == (START,)):
        return [regex]
    found: list[Regex] = []
    for look in regex.items[1:]:
        if not (isinstance(look, Look) and look.is_ahead):
            break
        items = look.item.items if isinstance(look.item, Concatenation) else (look.item,)
        found.append(Concatenation((START, *([look] if look.is_negated else items))))
    return [*found, Concatenation((START, *regex.items[1 + len(found) :]))]


def all_of(regexes: list[Regex]) -> Regex:
    if len(regexes) == 1:
        return regexes[0]
    looks = (Look(Concatenation((ANY_TEXT, regex)), is_ahead=True, is_negated=False) for regex in regexes)
    return Concatenation((START, *looks))


@lru_cache(64)
def plain(regex: Regex) -> str:
    """A pattern in Rust's syntax that is found in the same texts."""
    items = regex.items if isinstance(regex, Concatenation) else (regex,)
    inner = items[items[:1] == (START,) : len(items) - (items[-1:] == (END,))]
    if not any(map(has_looks, inner)):
        return written(regex)
    return f"^{_Automaton(Concatenation((ANY_TEXT, regex))).written()}$"


class _Node(NamedTuple):
    """A node of the nondeterministic automaton: a test, and the nodes that may follow it."""

    test: Characters | Look | None  # None only forks
    next: list[int]
    ahead: int = _MATCHED  # where a lookahead's own match begins


class _Automaton:
    """The finite automaton of a pattern with lookarounds.

    Its letters are runs of code points that the pattern does not tell apart, each known by its first.
    """

    def __init__(self, regex: Regex) -> None:
        self._steps = 0
        self._nodes = [_Node(None, [])]
        self._members: dict[Characters, Ranges] = {}
        self._behind: set[Characters] = set()
        self._known: dict[tuple[int | State, frozenset[Characters], int], State] = {}
        self._first = self._build(regex, _MATCHED)

    def written(self) -> str:
        letters = self._letters()
        moves, accepts = self._merged(*self._explore([ranges[0][0] for ranges in letters]))
        first, last = -1, -2
        paths: dict[int, dict[int, str]] = {first: {0: ""}}
        for state, row in enumerate(moves):
            reach: dict[int, list[tuple[int, int]]] = {}
            for target, ranges in zip(row, letters, strict=True):
                reach.setdefault(target, []).extend(ranges)
            paths[state] = {target: written_class(ranges) for target, ranges in reach.items()}
            paths[state] |= {last: ""} if accepts[state] else {}
        while len(paths) > 1:
            self._bypass(paths, first)
        return paths[first].get(last, written_class(()))

    def _spend(self, steps: int = 1) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise Unenforceable(_TOO_COMPLEX)

    def _add(self, node: _Node) -> int:
        self._nodes.append(node)
        return len(self._nodes) - 1

    def _note(self, characters: Regex) -> Characters:
        if not isinstance(characters, Characters) or characters.properties:
            raise Unenforceable("it looks behind by more than a character, or has Unicode properties and lookarounds")
        self._members[characters] = complement(characters.ranges) if characters.is_negated else characters.ranges
        return characters

    def _build(self, regex: Regex, next: int) -> int:
        self._spend(4)
        match regex:
            case Concatenation(items):
                for item in reversed(items):
                    next = self._build(item, next)
                return next
            case Either(items):
                return self._add(_Node(None, [self._build(item, next) for item in items]))
            case Repeat(item, minimum, maximum):
                start = next
                if maximum is None:
                    start = self._add(_Node(None, [next]))
                    self._nodes[start].next.append(self._build(item, start))
                for _ in range(minimum, maximum or 0):
                    start = self._add(_Node(None, [next, self._build(item, start)]))
                for _ in range(minimum):
                    start = self._build(item, start)
                return start
            case Look(item, is_ahead=True):
                return self._add(_Node(regex, [next], self._build(item, _MATCHED)))
            case Look(item):
                self._behind.add(self._note(item))
                return self._add(_Node(regex, [next]))
        return self._add(_Node(self._note(regex), [next]))

    def _has(self, characters: Characters, point: int) -> bool:
        return any(first <= point <= last for first, last in self._members[characters])

    def _letters(self) -> list[Ranges]:
        spans = [span for ranges in self._members.values() for span in ranges]
        cuts = sorted({0, LAST_CODE_POINT + 1, *(first for first, _ in spans), *(last + 1 for _, last in spans)})
        self._spend(len(cuts) * len(spans) // 8)
        alike: dict[tuple[bool, ...], list[tuple[int, int]]] = {}
        for first, end in pairwise(cuts):
            alike.setdefault(tuple(self._has(each, first) for each in self._members), []).append((first, end - 1))
        return list(map(tuple, alike.values()))

    def _explore(self, points: list[int]) -> tuple[list[list[int]], list[bool]]:
        """For each state that can be reached, where each letter leads, and whether the text may end there."""
        behind = {point: frozenset(each for each in self._behind if self._has(each, point)) for point in points}
        states: list[tuple[State, frozenset[Characters]]] = [(frozenset({frozenset({self._first})}), frozenset())]
        numbers, moves, accepts = {states[0]: 0}, [], []
        for state, before in states:
            reached = [(self._after(state, before, point), behind[point]) for point in points]
            for each in reached:
                if numbers.setdefault(each, len(states)) == len(states):
                    states.append(each)
            moves.append([numbers[each] for each in reached])
            accepts.append(self._after(state, before, _NO_CHARACTER) == _ALWAYS)
        return moves, accepts

    def _after(self, state: State, before: frozenset[Characters], point: int) -> State:
        def after(condition: int | State) -> State:
            if (key := (condition, before, point)) not in self._known:
                self._known[key] = (
                    self._after_node(condition, before, point, frozenset())
                    if isinstance(condition, int)
                    else _negated(self._after(condition, before, point))
                )
            return self._known[key]

        return _any_of(self._all_of(*map(after, conditions)) for conditions in state)

    def _after_node(self, number: int, before: frozenset[Characters], point: int, path: frozenset[int]) -> State:
        self._spend(1 + len(path) // 16)
        if number == _MATCHED or number in path:  # a loop that has taken no character leads to nothing new
            return _ALWAYS if number == _MATCHED else _NEVER
        test, next, ahead = self._nodes[number]
        if isinstance(test, Characters):
            return frozenset({frozenset(next)}) if self._has(test, point) else _NEVER
        onward = _any_of(self._after_node(each, before, point, path | {number}) for each in next)
        if test is None:
            return onward
        if not test.is_ahead:
            return onward if (test.item in before) != test.is_negated else _NEVER
        seen = self._after_node(ahead, before, point, frozenset())
        return self._all_of(onward, _negated(seen) if test.is_negated else seen)

    def _all_of(self, *states: State) -> State:
        result = _ALWAYS
        for state in states:
            self._spend(len(result) * len(state))
            result = frozenset((some | more) - {_MATCHED} for some in result for more in state)
        return result

    def _merged(self, moves: list[list[int]], accepts: list[bool]) -> tuple[list[list[int]], list[bool]]:
        """States that no text tells apart become one. The first stays first."""
        groups, count = list(map(int, accepts)), 0
        while True:
            self._spend(len(moves))
            kinds: dict[tuple[int, ...], int] = {}
            signs = [(groups[state], *(groups[target] for target in row)) for state, row in enumerate(moves)]
            groups = [kinds.setdefault(sign, len(kinds)) for sign in signs]
            if count == (count := len(kinds)):
                members = {group: state for state, group in enumerate(groups)}.values()
                return [[groups[target] for target in moves[s]] for s in members], [accepts[s] for s in members]

    def _bypass(self, paths: dict[int, dict[int, str]], first: int) -> None:
        """Takes out the state that adds the least text, and joins each path into it to each path out of it."""
        sources: dict[int, list[int]] = {}
        for source, targets in paths.items():
            self._spend(1)
            for target in targets.keys() - {source}:
                sources.setdefault(target, []).append(source)

        def cost(state: int) -> int:
            into = [len(paths[source][state]) for source in sources.get(state, ())]
            out = [len(path) for target, path in paths[state].items() if target != state]
            loop = len(paths[state].get(state, ""))
            return sum(into) * (len(out) - 1) + sum(out) * (len(into) - 1) + loop * (len(into) * len(out) - 1)

        state = min(sorted(paths.keys() - {first}), key=cost)
        onward = paths.pop(state)
        loop = f"(?:{onward.pop(state)})*" if state in onward else ""
        for source in sources.get(state, ()):
            into = paths[source].pop(state)
            for target, out in onward.items():
                path, other = into + loop + out, paths[source].get(target)
                paths[source][target] = path = path if other is None else f"(?:{other}|{path})"
                self._spend(1)
                if len(path) > _MAX_CHARACTERS:
                    raise Unenforceable(_TOO_COMPLEX)


def _any_of(states: Iterator[State]) -> State:
    state = _NEVER.union(*states)
    return _ALWAYS if frozenset() in state or frozenset({_MATCHED}) in state else state


def _negated(state: State) -> State:
    if state in (_ALWAYS, _NEVER):
        return _NEVER if state else _ALWAYS
    return frozenset({frozenset({state})})
