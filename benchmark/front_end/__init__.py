"""The streaming benchmark of the front end and the gateway."""
