"""Ways to read bytes out of another worker's memory."""
