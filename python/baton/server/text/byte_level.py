"""The alphabet of byte-level vocabularies. They spell a visible Latin-1 byte as itself, and the others from U+0100."""

_HIDDEN = [byte for byte in range(256) if byte <= 0x20 or 0x7F <= byte <= 0xA0 or byte == 0xAD]
LETTER_OF_BYTE = {byte: chr(0x100 + _HIDDEN.index(byte) if byte in _HIDDEN else byte) for byte in range(256)}
BYTE_OF_LETTER = {letter: byte for byte, letter in LETTER_OF_BYTE.items()}
