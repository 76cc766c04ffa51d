"""The gateway: the same front end, over many remote workers in place of one engine."""
