"""Asking NVIDIA's driver whether this process can still use its GPUs."""

import ctypes
import os

# The errors after which, by CUDA's reference, the process must be relaunched.
_LASTING_CODES = {214, 700, 702, 710, *range(714, 720)}


def is_context_lost() -> bool:
    """Raises OSError unless the driver is loaded already. It makes no context, and waits for no kernel."""
    driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    count = ctypes.c_int()
    answers = [driver.cuDeviceGetCount(ctypes.byref(count))]
    answers += (_answer_of(driver, ordinal) for ordinal in range(count.value))
    return not _LASTING_CODES.isdisjoint(answers)


def _answer_of(driver: ctypes.CDLL, ordinal: int) -> int:
    """What a GPU's primary context, which the frameworks share, says to a query. Any step may fail for it."""
    device, flags, active, context = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int(), ctypes.c_void_p()
    driver.cuDeviceGet(ctypes.byref(device), ordinal)
    code = driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active))
    if code or not active or (code := driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)):
        return int(code)
    if not (code := driver.cuCtxPushCurrent_v2(context)):
        code = driver.cuStreamQuery(None)
        driver.cuCtxPopCurrent_v2(ctypes.byref(context))
    driver.cuDevicePrimaryCtxRelease(device)
    return int(code)
