"""A peer that asks for everything without waiting to be let in."""

from aiokt.wire.codecs import plain
from aiokt.wire.codecs.failures import unpack_failure
from aiokt.wire.protocol.frames import CALL
from aiokt.wire.version import PROTOCOL


async def sole_answer(link, hello, calls):
    """Send a hello and each (service, method, body) at once. Gives the refusal; nothing else may come."""
    frames = [[CALL, number, *call[:2], "", {}, plain.pack(call[2])] for number, call in enumerate(calls, 1)]
    answers = []

    def take(message):
        answers.append(answer := plain.unpack(message))
        if "failure" not in answer:
            link.abort()

    link.deliver_to(take)
    link.write(plain.pack({"protocol": PROTOCOL, **hello}))
    link.write(plain.pack([0, frames]))
    await link.wait_closed()
    assert [list(answer) for answer in answers] == [["failure"]]
    return unpack_failure(answers[0]["failure"])
