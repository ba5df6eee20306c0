"""The data store: which objects exist, what holds them, and where their chunks are."""
