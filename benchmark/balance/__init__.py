"""Balanced roles beside fixed splits and ordinary workers."""
