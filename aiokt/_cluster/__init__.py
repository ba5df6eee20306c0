"""This machine's dealings with a cluster's API server: installing the gateway, and reaching it."""
