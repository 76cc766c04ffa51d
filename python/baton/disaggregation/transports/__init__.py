"""KV transfer back ends: the transports by which a decode rank reads KV pages from a prefill rank's memory."""
