"""The front end: text in, text out. Nothing here imports torch."""
