"""A stand-in for NVIDIA's driver: two GPUs, of which only the second is in use."""

import shutil
import subprocess
import sys

import pytest

_SOURCE = """
#include <stdlib.h>
int answer = 600; /* a kernel is running */
static __thread void *current;
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *active = device; return 0; }
int cuDevicePrimaryCtxRetain(void **out, int device) { if (!device) abort(); *out = &answer; return 0; }
int cuDevicePrimaryCtxRelease(int device) { return 0; }
int cuCtxPushCurrent_v2(void *context) { if (current) abort(); current = context; return 0; }
int cuCtxPopCurrent_v2(void **context) { current = 0; return 0; }
int cuStreamQuery(void *stream) { return current == &answer ? answer : 201; }
"""


def build(folder):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and a C compiler")
    library = str(folder / "libcuda.so.1")
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, "-x", "c", "-"]
    subprocess.run(command, input=_SOURCE, text=True, check=True)
    return library
