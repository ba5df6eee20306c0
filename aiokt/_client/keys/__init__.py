"""Files and tensors under keys of the data store."""
