"""The pod's part of the data store: one copy of an object for all its workers, and for other pods."""
