"""Links that swallow everything and never close."""

import asyncio
import contextlib
import random

import pytest

import aiokt as kt
from support.faults.stage import LocalStage
from support.faults.subject import answer_to

pytestmark = pytest.mark.anyio


async def test_a_silent_link_is_noticed_and_all_that_it_carried_resumes():
    lines = 100
    async with kt.testing.gateway(), LocalStage(random.Random(0)) as stage:
        await stage.kill_gateway()  # puts proxies before the pods
        await stage.settled()
        proxies = [stage.front, *stage.pod_links()]
        subject = stage.subject.options(stream_logs=False)
        async with (
            contextlib.aclosing(stage.client.logs(stage.name, follow=True)) as tail,
            subject.speak("speech", lines) as stream,
        ):
            items, logged = [await anext(stream)], [(await anext(tail)).text]
            before = [proxy.connections for proxy in proxies]
            for proxy in proxies:
                proxy.silence()
            job, answer = await asyncio.gather(subject.call.spawn("job"), subject.call("call"))
            items += [item async for item in stream]
            logged += [(await anext(tail)).text for _ in range(lines - 1)]

        assert (answer, await job.result()) == (answer_to("call"), answer_to("job"))
        assert items == list(range(lines))
        assert logged == [answer_to("speech", index) for index in range(lines)]
        assert sorted([key async for keys in subject.runs() for key in keys]) == ["call", "job", "speech"]
        status = await stage.settled()
        assert [proxy.connections for proxy in proxies] == [count + 1 for count in before]
        assert [replica.restarts for replica in status.replicas] == [0, 0]
