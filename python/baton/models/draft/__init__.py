"""Models that guess the next tokens, for the target to verify."""
