"""Refs in a call: its arguments arrive as their values, and its result may stay in the pod.

The client's code does the work. It is imported only once a ref is met.
"""

import os
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any

from aiokt.wire import codecs, hooks
from aiokt.wire.codecs import Payload, cuda
from aiokt.wire.schema.data import OWN_POD_VARIABLE
from aiokt_pod.worker.assignment import Assignment
from aiokt_pod.worker.call import WorkerCall

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def are_among(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if not hooks.refs_exist:
        return False
    from aiokt._client.data.arguments import refs_among

    return bool(refs_among(args, kwargs))


def with_values(
    args: Sequence[Any], kwargs: Mapping[str, Any], assignment: Assignment
) -> Coroutine[Any, Any, Arguments]:
    """Tensors arrive on the GPU of the thread that calls this, whichever awaits it."""
    from aiokt._client.data import arguments

    return arguments.with_values(args, kwargs, may_unpickle=assignment.allows_pickle, gpu=cuda.current_gpu())


async def by_ref(call: WorkerCall, result: Payload) -> Payload:
    from aiokt._client.data.refs import ref_to

    if OWN_POD_VARIABLE in os.environ:
        ref = await ref_to(
            result, call.codec, None, os.environ["POD_NAMESPACE"], owner=call.options["by_ref"]
        )
    else:  # under `kt.testing.handle`
        from aiokt._client.client import default_client

        ref = await ref_to(result, call.codec, client := default_client(), client.namespace)
    return codecs.encode(ref, call.codec)
