"""The data that processes exchange and store, and the checks on it."""
