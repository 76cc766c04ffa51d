"""The alphabet of byte-level vocabularies. They spell a visible Latin-1 byte as itself, and the others from U+0100."""

_HIDDEN = [byte for byte in range(256) if byte <= 0x20 or 0x7F <= byte <= 0xA0 or byte == 0xAD]
LETTER_OF_BYTE = {byte: chr(0x100 + _HIDDEN.index(byte) if byte in _HIDDEN else byte) for byte in range(256)}
BYTE_OF_LETTER = {letter: byte for byte, letter in LETTER_OF_BYTE.items()}


def split_by(pattern: str) -> dict[str, object]:
    """The parts of a tokenizer.json that cut text into words by a pattern, and spell their bytes in this alphabet."""
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    steps = {"type": "Sequence", "pretokenizers": [split, byte_level]}
    return {"version": "1.0", "added_tokens": [], "pre_tokenizer": steps, "decoder": byte_level}
