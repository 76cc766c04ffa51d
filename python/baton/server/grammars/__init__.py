"""From what a request asks of its reply to a grammar that the engine can safely follow."""
