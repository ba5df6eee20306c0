"""The frames of the channel, and the check that each one passes on arrival.

A frame is a list, `[kind, call, *fields]`, so that msgpack parses a whole message of them in one
step and a relay renumbers one in place. Whatever is bulky comes last. Frames hold no nested data of
the sender's choosing: what one hop accepts, the next can always send on.
"""

from types import NoneType
from typing import Any, Final

from aiokt.wire.codecs.parts import MAX_PARTS

Frame = list[Any]
Options = dict[str, Any]

CALL: Final = 0  # service, method, request id, options, body or None
RESULT: Final = 1  # body or None
ERROR: Final = 2  # whether the call provably never started, failure
CANCEL: Final = 3
OPEN: Final = 4
ITEM: Final = 5  # body or None
BEGIN: Final = 6  # the size of each part of a value
CHUNK: Final = 7  # a view of bytes that never change
CREDIT: Final = 8  # a number of bytes
LOG: Final = 9  # source, for a held call the number of the last line, lines
LANE: Final = 10  # lane, frame
NOTE: Final = 11  # topic, body; about the whole session when `call` is 0
SHARE: Final = 12  # a ticket for shared memory, the size of each part
ENDINGS: Final = (RESULT, ERROR)
_VALUES: Final = (RESULT, ITEM)

INLINE_LIMIT: Final = 64 * 1024  # a larger value travels in chunks
CHUNK_SIZE: Final = 512 * 1024
BODY_LIMIT: Final = CHUNK_SIZE
MESSAGE_LIMIT: Final = 4 * 1024 * 1024
WINDOW: Final = 2 * 1024 * 1024
ITEM_COST: Final = 4096  # on top of its bytes, so that a window holds at most 512 items
VALUE_LIMIT: Final = 16 * 1024**3
PART_LIMIT: Final = MAX_PARTS
TEXT_LIMIT: Final = 1024
OPTION_LIMIT: Final = 32
LOWEST_PRIORITY: Final = -100
HIGHEST_PRIORITY: Final = 100
_CALL_TEXT_LIMIT: Final = 8 * TEXT_LIMIT

_EITHER_WAY = {
    ITEM: [(bytes,), (NoneType,)],
    BEGIN: [(list,)],
    SHARE: [(str, list)],
    CHUNK: [(memoryview,)],
    CREDIT: [(int,)],
    LANE: [(int, list)],
    NOTE: [(str, bytes)],
}
_FROM_CALLER = {CALL: [(str, str, str, dict, bytes), (str, str, str, dict, NoneType)], CANCEL: [()]}
_FROM_CALLEE = {
    RESULT: [(bytes,), (NoneType,)],
    ERROR: [(bool, bytes)],
    OPEN: [()],
    LOG: [(str, bytes), (str, int, bytes)],
}

Grammar = frozenset[tuple[Any, ...]]


def _grammar(table: dict[int, Any]) -> Grammar:
    return frozenset((kind, int, *fields) for kind, forms in table.items() for fields in forms)


REQUESTS: Final = _grammar(_EITHER_WAY | _FROM_CALLER)
REPLIES: Final = _grammar(_EITHER_WAY | _FROM_CALLEE)

_OPTION_TYPES: Final = {
    "codec": str,
    "logs": int,  # who listens: output that belongs to no one call reaches each listener once
    "timeout": float,
    "run_timeout": float,  # the seconds that it may take from its start
    "priority": int,  # higher first
    "affinity": str,
    "model_id": str,
    "via": str,  # the services that wait on this call, joined by commas
    "wait": str,  # names it in the reports of who waits for whom
    "apart": int,  # it shared a worker that died: the most calls that may now run together
    "apart_for": float,  # and for how many seconds
    "route": str,  # the callable that an HTTP caller named
    "http": bool,
    "asgi": bool,
    "trace": str,
    "spans": bool,  # the caller exports spans, so send it ours
    "pdb": bool,
    "terminal": bool,
    "broadcast": bool,
    "partial": bool,
    "replay": str,  # the digest under which the broadcast's arguments are to be kept
    "replica": str,
    "session": str,  # the life of the one worker that may run the call
    "refs": str,  # joined by commas: the id of its largest ref, and the replica that made that
    "by_ref": str,  # the result stays in its pod, for this owner
    "code": str,  # for a pool: the snapshot to run, as a `SnapshotName`
    "probe": bool,  # the gateway answers it, once a replica could have taken it
    "workers": str,
    "restart_procs": bool,
    "lanes": int,
    "job": str,  # the call only reserves a place for this attempt of a job
    "brief": bool,  # and the pod may tell of a small result on this call
    "shared": bool,  # the caller is on this machine, and can map a large result
    "resume": bytes,  # the call was open under an earlier gateway, and had made this `Progress`
    "attempt": None,  # set by the gateway for a pod, and refused from anyone else
}
_SCALARS: Final = (str, int, float, bool)


def fault(frame: Any, grammar: Grammar) -> str | None:
    """Say what is wrong with a frame that has just arrived, or None if it is sound."""
    if grammar is REPLIES and type(frame) is list and len(frame) == 3:
        kind, call, body = frame  # nearly every reply is a small result or item, so that is settled first
        if (
            type(kind) is type(call) is int
            and kind in _VALUES
            and type(body) is bytes
            and len(body) <= BODY_LIMIT
        ):
            return None
    if type(frame) is not list or not frame or type(kind := frame[0]) is not int:
        return "a frame must be an array that starts with its kind"
    last = frame[-1]
    form: tuple[Any, ...]
    if len(frame) == 7:  # a call is spelled out, which takes a third of the time
        _, call, service, method, request_id, options, _ = frame
        form = kind, type(call), type(service), type(method), type(request_id), type(options), type(last)
    else:
        form = kind, *map(type, frame[1:])
    if form not in grammar:
        return "a frame has an unknown kind, or the wrong fields for its kind"
    if (type(last) is bytes or kind == CHUNK) and len(last) > BODY_LIMIT:
        return f"a frame carries {len(last)} bytes; send more than {BODY_LIMIT} in chunks"
    if kind == CALL:
        return _call_fault(frame)
    if kind == LANE:
        return (
            "a lane may not hold a lane or a call" if last[:1] in ([LANE], [CALL]) else fault(last, grammar)
        )
    if kind in (LOG, NOTE, SHARE) and len(frame[2]) > TEXT_LIMIT:
        return f"a name is longer than {TEXT_LIMIT} characters"
    if kind in (BEGIN, SHARE):
        return _sizes_fault(last)
    if kind == CREDIT and not 0 <= last <= VALUE_LIMIT:
        return "a credit is out of range"
    return None


def _call_fault(frame: Frame) -> str | None:
    _, call, service, method, request_id, options, _ = frame
    if call <= 0 or len(options) > OPTION_LIMIT:
        return f"a call needs a positive number and at most {OPTION_LIMIT} options"
    text = len(service) + len(method) + len(request_id)
    for name, value in options.items():
        found = type(value)
        # An option that a later release added is passed on, as long as it is a scalar.
        if found is not _OPTION_TYPES.get(name) and (name in _OPTION_TYPES or found not in _SCALARS):
            return f"the call option {name!r:.50} has the wrong type"
        if found is str:
            text += len(value)
        elif name == "priority" and not LOWEST_PRIORITY <= value <= HIGHEST_PRIORITY:
            return f"a priority is from {LOWEST_PRIORITY} to {HIGHEST_PRIORITY}"
        text += len(name)
    if "resume" in options and len(options["resume"]) > BODY_LIMIT:
        return f"the call option 'resume' is longer than {BODY_LIMIT} bytes"
    if text > _CALL_TEXT_LIMIT:
        return f"a call's names and options are longer than {_CALL_TEXT_LIMIT} characters"
    return None


def _sizes_fault(sizes: list[Any]) -> str | None:
    if not 0 < len(sizes) <= PART_LIMIT or any(type(size) is not int or size < 0 for size in sizes):
        return f"a value must announce the sizes of 1 to {PART_LIMIT} parts"
    if sum(sizes) > VALUE_LIMIT:
        return f"a value may hold at most {VALUE_LIMIT >> 30} GiB"
    return None


def cost(frame: Frame) -> int:
    """How much credit a frame uses up."""
    kind = frame[0]
    if kind == CHUNK:
        return max(len(frame[2]), ITEM_COST)
    if kind == ITEM:
        return ITEM_COST + len(frame[2] or b"")
    if kind == SHARE:
        return 2 * WINDOW  # more than a sender can have, so it waits until the memory is mapped
    return ITEM_COST if kind == BEGIN else 0
