"""The device that a rank runs on: its platform, its transfers, and its host's memory."""
