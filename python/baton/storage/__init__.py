"""Stores of KV pages, which workers share and which outlast them."""
