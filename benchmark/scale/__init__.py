"""What scheduling costs a worker of 8 to 144 DP ranks."""
