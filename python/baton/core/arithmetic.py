"""Integer arithmetic that every layer of Baton needs."""


def cdiv(dividend: int, divisor: int) -> int:
    """Divides, and rounds up."""
    return -(-dividend // divisor)
