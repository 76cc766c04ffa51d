"""The two ends of the pull protocol. docs/handoff.md explains the rules."""
