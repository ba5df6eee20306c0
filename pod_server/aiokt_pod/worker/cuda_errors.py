"""Telling the CUDA errors after which a process can never use its GPU again."""

import contextlib
import itertools
import re
from collections.abc import Callable

from aiokt.wire.protocol.endpoints import ignore

UNUSABLE = "unusable"  # a note: the worker must be replaced, for this reason

# Those of which CUDA's reference says that the process must be relaunched: as the runtime words them for
# PyTorch, and as the driver and the runtime name them for JAX, TensorFlow, CuPy and Numba.
_LASTING = re.compile(
    "device-side assert triggered|an illegal (memory access|instruction) was encountered"
    "|unspecified launch failure|the launch timed out and was terminated|uncorrectable ECC error encountered"
    "|CUDA.{0,20}: (misaligned address|hardware stack error|invalid program counter)"
    "|CUDA_ERROR_(ASSERT|ILLEGAL_ADDRESS|ILLEGAL_INSTRUCTION|LAUNCH_FAILED|LAUNCH_TIMEOUT)"
    "|CUDA_ERROR_(MISALIGNED_ADDRESS|HARDWARE_STACK_ERROR|ECC_UNCORRECTABLE)"
    "|cudaError(Assert|IllegalAddress|IllegalInstruction|LaunchFailure|MisalignedAddress)"
)
_MOST_CAUSES = 20

on_lasting: Callable[[str], None] = ignore


def review(error: BaseException) -> None:
    """Tell `on_lasting` if it is such an error. Its text may be a caller's or another process's."""
    if (words := _lasting_words(error)) and _is_context_lost():
        on_lasting(words)


def _lasting_words(error: BaseException) -> str | None:
    errors = [error]
    for each in itertools.islice(errors, _MOST_CAUSES):
        if vars(each).get("pod_name"):  # from a call to another worker
            continue
        with contextlib.suppress(Exception):  # of its own __str__
            if found := _LASTING.search(str(each)[:10_000]):
                return found[0]
        errors += filter(None, [each.__cause__ or each.__context__])
        errors += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
    return None


def _is_context_lost() -> bool:
    try:
        from aiokt_pod.worker import cuda_driver  # some builds of Python lack ctypes

        return cuda_driver.is_context_lost()
    except (ImportError, OSError, AttributeError):  # no driver is loaded, or only a part of one
        return False
