"""Keeping each service as its record says it should be."""
