"""From an exception to what the user reads, and the exit code.

A command reports a user's mistake by raising ValueError, OSError or a `kt.Error`.
"""

import os
import traceback

import typer

from aiokt.cli import output
from aiokt.wire import errors

FAILED = 1
BAD_INPUT = 2
NOT_FOUND = 3
NOT_ALLOWED = 4
UNREACHABLE = 5
TIMED_OUT = 6
NOT_YET = 7

_CODES: tuple[tuple[tuple[type[Exception], ...], int], ...] = (
    ((errors.ServiceNotFound, errors.MethodNotFound, errors.JobNotFound), NOT_FOUND),
    ((errors.SecretNotFound, errors.VolumeNotFound), NOT_FOUND),
    ((errors.AuthError, errors.KubernetesCredentialsError), NOT_ALLOWED),
    ((errors.GatewayUnavailable,), UNREACHABLE),
    ((errors.ServiceTimeoutError, TimeoutError), TIMED_OUT),
    ((ValueError, FileNotFoundError, IsADirectoryError, NotADirectoryError), BAD_INPUT),
)


def report(error: BaseException, about: str | None = None) -> int:
    """Print why the command failed, and give its exit code."""
    while isinstance(error, BaseExceptionGroup) and not hasattr(error, "remote_traceback"):
        error = error.exceptions[0]
    if isinstance(error, typer.Exit):
        return error.exit_code
    if isinstance(error, typer.Abort):
        output.note("Nothing was changed.")
        return FAILED
    if hasattr(error, "format_message"):  # Typer has moved these classes from release to release.
        return _report_usage(error)
    frames = _user_frames(error)
    if os.environ.get("AIOKT_TRACEBACK") or not _is_expected(error):
        output.say("".join(traceback.format_exception(error)).rstrip(), stderr=True)
    elif frames:
        output.say(frames, stderr=True)
    output.say(": ".join(filter(None, ["error", about, _summary(error)])), "red", stderr=True)
    return FAILED if frames else next((code for kinds, code in _CODES if isinstance(error, kinds)), FAILED)


def _summary(error: BaseException) -> str:
    """The error on one line."""
    text = " ".join(str(error).split())
    if isinstance(error, OSError) and error.strerror and error.filename:
        text = f"{error.filename}: {error.strerror}"
    says_enough = isinstance(error, errors.Error) or (_is_expected(error) and not _user_frames(error))
    return text if text and says_enough else f"{type(error).__name__}: {text}".removesuffix(": ")


def _user_frames(error: BaseException) -> str:
    """The traceback, if it was the user's own code that raised."""
    text: str = getattr(error, "remote_traceback", None) or ""
    return text.rstrip() if 'File "' in text else ""


def _is_expected(error: BaseException) -> bool:
    return isinstance(error, errors.Error | ValueError | OSError) or hasattr(error, "remote_traceback")


def _report_usage(error: BaseException) -> int:
    message = error.format_message()  # type: ignore[attr-defined]
    if type(error).__name__ == "NoArgsIsHelpError":
        output.say(message, stderr=True)
    else:
        context = getattr(error, "ctx", None)
        hint = f" See '{context.command_path} --help'." if context else ""
        output.say(f"error: {' '.join(message.split())}{hint}", "red", stderr=True)
    return BAD_INPUT
