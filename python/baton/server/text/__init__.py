"""Tokenizing, chat templates and detokenizing."""
