"""Balanced roles beside fixed splits and unified workers."""
