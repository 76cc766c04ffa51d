"""Brings a schema's bounds within the numbers for which llguidance can spell a range."""

import math

from baton.server.grammars.keywords import Json, Unenforceable

_MAX_INTEGER = 2**63 - 1
_MAX_NUMBER = 10**18
_MIN_FRACTION = 1e-30


def bound(schema: Json, keyword: str, *, is_integer: bool, may_narrow: bool) -> Json:
    """What stands for one of the four bounds. It never lets in a number that the schema's own would keep out."""
    value, inclusive = schema[keyword], keyword.removeprefix("exclusive").lower()
    exclusive, sign = f"exclusive{inclusive.title()}", 1 if inclusive == "maximum" else -1
    if isinstance(value, bool) and keyword == exclusive:
        return {}  # draft 4 marks the other bound so
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise Unenforceable(f"{keyword} must be a number")
    is_exclusive = keyword == exclusive or schema.get(exclusive) is True
    most, limit = sign * value, _MAX_INTEGER if is_integer else _MAX_NUMBER
    if most < -limit or (most > limit + 1 and not may_narrow):
        raise Unenforceable(f"{keyword} is beyond {limit}")
    if is_integer:
        most = math.ceil(most) - 1 if is_exclusive else math.floor(most)
    elif 0 < abs(most) < _MIN_FRACTION:
        most = 0 if most > 0 else -_MIN_FRACTION
    most = min(most, limit)
    # llguidance reads a bound as a double. One of them rounds up to 2**63, and then comes back to what it was.
    if float(most) > most and (sign, most) != (1, _MAX_INTEGER):
        most = int(math.nextafter(float(most), -math.inf))
    return {exclusive if is_exclusive and not is_integer else inclusive: sign * most}
