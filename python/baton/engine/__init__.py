"""The step loop, and the processes of the engine and its ranks."""
