"""The calls that a pod holds."""
