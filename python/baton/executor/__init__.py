"""Runs the core's plans on a device."""
