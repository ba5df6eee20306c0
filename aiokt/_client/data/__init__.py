"""The client's side of the data store."""
