"""The benchmark of prefill-decode disaggregation."""
