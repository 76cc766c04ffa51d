"""Expert parallelism: the dispatchers that take tokens to the ranks that hold their experts."""
