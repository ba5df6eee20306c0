"""Worker processes: starting, watching, replacing and stopping them."""
