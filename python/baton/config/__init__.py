"""A worker's flags, and SGLang's names for them."""
