from support.callers import callees  # noqa: F401
