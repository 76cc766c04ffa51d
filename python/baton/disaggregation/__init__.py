"""The I/O around the core's hand-off machines."""
