"""The HTTP server, and the app that it serves."""
