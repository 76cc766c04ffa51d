"""Draft models for speculative decoding, which guess the next tokens for the target model to verify."""
