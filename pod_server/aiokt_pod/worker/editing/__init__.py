"""Giving a live instance new code, for a deploy with `keep_state`."""
