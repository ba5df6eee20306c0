from support.callers import callees  # noqa: F401
from support.faults.site import site  # noqa: F401
