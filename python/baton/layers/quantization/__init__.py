"""Quantization formats: the table of them in `formats.py`, and their interface, `QuantMethod`, in `base.py`."""
