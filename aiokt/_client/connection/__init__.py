"""Finding a gateway, and keeping a session with it."""
