"""The files that a pod holds, and their checkouts."""
