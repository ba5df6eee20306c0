"""One call, stream or job, from its arguments to its answer."""
