"""A call as its caller, its callee and a relay between them see it."""
