"""The benchmark of speculative decoding and grammars."""
