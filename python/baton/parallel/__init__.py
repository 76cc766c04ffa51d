"""Several ranks as one model: who holds what, and how they talk."""
