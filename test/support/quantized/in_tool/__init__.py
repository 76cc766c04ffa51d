"""What runs in the environment of `pins/quantizers.txt`."""
