"""Durable jobs: taken from the store, placed by the router, and held by pods until they are settled."""
