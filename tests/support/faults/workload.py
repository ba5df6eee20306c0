"""Mixed work on a Subject, and the audit of what its callers saw against what it recorded."""

import asyncio
import collections
import contextlib
import itertools
from functools import partial

import aiokt as kt
from support.faults.subject import answer_to

HANG = 150  # seconds; longer than any wait that the product states
REPLICAS = RANKS = 2
_NEVER_STARTED = (kt.Overloaded, kt.GatewayUnavailable)
_RETRIES = 50


class Workload:
    def __init__(self, subject, gang, random):
        self.subject = subject
        self.gang = gang
        self.random = random
        self.ended = collections.Counter()  # by kind of work
        self.errors = collections.Counter()  # by class
        self.first_error = None
        self._allowed_runs = {}  # key: (least, most)
        self._copies = {}  # key: how many processes run it, if not one
        self._numbers = itertools.count()
        self._progress = asyncio.Condition()
        self._stopping = False
        self.has_stored_work = False  # whether it also runs batches and passes refs

    @contextlib.asynccontextmanager
    async def running(self):
        self._stopping = False
        async with asyncio.TaskGroup() as tasks:
            for kind in self._kinds():
                tasks.create_task(self._repeat(kind))
            yield
            self._stopping = True

    def _kinds(self):
        kinds = [self._call, self._threaded, self._retried, self._large, self._stream, self._map]
        kinds += [self._broadcast, self._spmd, self._nested]
        kinds += [self._batch, self._by_ref] * self.has_stored_work
        return [*kinds, self._call, self._job, self._job, self._retried_job]

    async def until_ended(self, count):
        async with self._progress:
            await self._progress.wait_for(lambda: self.ended.total() >= count)

    async def audit(self):
        runs = await self._runs()
        assert not runs.keys() - self._allowed_runs.keys(), "calls ran that were never made"
        wrong = {
            key: f"ran {runs[key]} times, not {least} to {most}"
            for key, (least, most) in self._allowed_runs.items()
            if not least <= runs[key] <= most
        }
        assert not wrong, dict(itertools.islice(wrong.items(), 10))

    async def _runs(self):
        return collections.Counter([key async for keys in self.subject.runs() for key in keys])

    async def _repeat(self, work):
        while not self._stopping:
            try:
                async with asyncio.timeout(HANG):
                    await work()
            except TimeoutError:
                raise AssertionError(f"{work.__name__} hung") from None
            async with self._progress:
                self._progress.notify_all()
            await asyncio.sleep(0.005)  # the pace of the load; it waits for nothing

    def _key(self, kind):
        return f"{kind}-{next(self._numbers)}"

    def _end(self, key, error=None, retries=0):
        self.ended[key.rpartition("-")[0]] += 1
        copies = self._copies.pop(key, 1)
        if error is None:
            self._allowed_runs[key] = copies, copies + retries
            return
        if not isinstance(error, kt.TransientError):
            raise error
        self.errors[type(error).__name__] += 1
        self.first_error = self.first_error or f"{key}: {error!r}"
        self._allowed_runs[key] = 0, retries + copies * (not isinstance(error, _NEVER_STARTED))

    @contextlib.contextmanager
    def _attempt(self, kind, retries=0):
        key = self._key(kind)
        try:
            yield key
        except kt.TransientError as error:
            self._end(key, error, retries)
        else:
            self._end(key, None, retries)

    async def _call(self):
        with self._attempt("call") as key:
            assert await self.subject.call(key, self.random.choice([0, 0.02, 0.3])) == answer_to(key)

    async def _threaded(self):
        with self._attempt("threaded") as key:
            assert await self.subject.in_thread(key) == answer_to(key)

    async def _retried(self):
        with self._attempt("retried", _RETRIES) as key:
            assert await self.subject.options(retries=_RETRIES).call(key, 0.05) == answer_to(key)

    async def _large(self):
        # Sent in chunks, and from 4 MiB through shared memory.
        data = self.random.randbytes(1024) * self.random.choice([100, 3000, 5000])
        with self._attempt("large") as key:
            is_right = await self.subject.reverse(key, data) == data[::-1]
            assert is_right, key
        await asyncio.sleep(0.2)

    async def _stream(self):
        length, seen = self.random.choice([1, 30, 1500]), 0
        with self._attempt("stream") as key:
            async for item in self.subject.stream(key, length):
                assert item == answer_to(key, seen)
                seen += 1
            assert seen == length

    async def _map(self):
        keys = [self._key("mapped") for _ in range(self.random.choice([10, 500]))]
        for key, result in zip(keys, await self.subject.call.map(keys, return_exceptions=True), strict=True):
            failed = isinstance(result, Exception)
            assert failed or result == answer_to(key)
            self._end(key, result if failed else None)

    async def _broadcast(self):
        with self._attempt("broadcast") as key:
            self._copies[key] = 2 * REPLICAS  # at most, while pods are replaced
            answers = await self.subject.call.broadcast(key, self.random.choice([0.02, 0.3]))
            assert set(answers.values()) == {answer_to(key)}
            self._copies[key] = len(answers)

    async def _spmd(self):
        with self._attempt("spmd") as key:
            self._copies[key] = RANKS
            assert await self.gang.call(key, self.random.choice([0.02, 0.3])) == [answer_to(key)] * RANKS

    async def _nested(self):
        rank = self.gang.options(workers=[self.random.randrange(RANKS)])
        key, inner_key = self._key("nested"), self._key("inner")
        try:
            assert await rank.relay(key, self.subject, inner_key) == [answer_to(inner_key)]
        except kt.TransientError as error:
            self._end(inner_key, error)
            self._allowed_runs[key] = 0, 1  # whatever the error says, as it may be the inner call's
        else:
            self._end(inner_key)
            self._end(key)

    async def _job(self):
        with self._attempt("job") as key:
            job = await self._spawn(key, retries=0)
            try:
                assert await self._ask(job.result) == answer_to(key)
            except kt.TransientError:
                assert await self._ask(job.status) == "failed"
                raise

    async def _retried_job(self):
        job = await self._spawn(key := self._key("retried-job"), _RETRIES)
        assert await self._ask(job.result) == answer_to(key)
        assert await self._ask(job.status) == "succeeded"
        self._end(key, None, job.attempts - 1)

    async def _batch(self):
        keys = [self._key("batched") for _ in range(self.random.choice([10, 1000]))]
        name = f"{self.subject.service_name}-{keys[0]}"
        batch = await self._ask(partial(self.subject.call.spawn_map, keys, name=name))

        async def results():
            return [each async for each in batch.results(return_exceptions=True)]

        for key, result in zip(keys, await self._ask(results), strict=True):
            failed = isinstance(result, Exception)
            assert failed or result == answer_to(key)
            self._end(key, result if failed else None)
        await self._ask(batch.delete)

    async def _by_ref(self):
        """Its pod may be killed before the gang has read it."""
        data, ref = self.random.randbytes(1024) * self.random.choice([1, 5000]), None
        with self._attempt("made") as key:
            ref = await self.subject.reverse.options(by_ref=True)(key, data)
        if ref is not None:
            with self._attempt("passed") as key:
                self._copies[key] = RANKS
                try:
                    is_right = await self.gang.reverse(key, ref) == [data] * RANKS
                except kt.DataLost as error:
                    raise kt.CallLost(str(error)) from None
                assert is_right, key
            await self._ask(ref.delete_async)
        await asyncio.sleep(0.2)

    async def _spawn(self, key, retries):
        handle = self.subject.options(retries=retries, job_id=f"{self.subject.service_name}-{key}")
        return await self._ask(partial(handle.call.spawn, key, self.random.choice([0, 0.5])))

    async def _ask(self, about_job):
        return await about_job()
