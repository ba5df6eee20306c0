"""Which replica gets a call, and where a call waits until one has room."""
