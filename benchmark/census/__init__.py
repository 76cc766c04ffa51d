"""The census of what Baton would launch on an H100, which needs no GPU."""
