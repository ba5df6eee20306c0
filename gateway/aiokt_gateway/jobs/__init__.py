"""Durable jobs: taken from the store, placed by the pool, and held by pods until they are settled."""
