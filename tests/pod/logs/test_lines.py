"""The pure parts of a worker's output: records, lines and the journal's bounds."""

import os
import random
import select

from aiokt_pod.logs.lines import BURST, LINE_LIMIT, Lines, batches
from aiokt_pod.logs.publisher import LogPublisher
from aiokt_pod.worker.records import UNTAGGED, RecordReader, records


def test_records_and_raw_bytes_come_apart_however_the_reads_fall():
    for seed in range(200):
        dice = random.Random(seed)
        written, pipe = dict.fromkeys([UNTAGGED, 1, 2**40], b""), b""
        for _ in range(20):
            call = dice.choice(list(written))
            data = dice.choice([b"\xff", b"\xff\x00aio", dice.randbytes(dice.choice([1, 50, 9000]))])
            written[call] += data
            pipe += data if call == UNTAGGED else b"".join(records(call, data))
        written[UNTAGGED] += b"\n"
        pipe += b"\n"
        reader, read = RecordReader(), dict.fromkeys(written, b"")
        while pipe:
            size = dice.choice([1, 3, 17, 5000])
            for call, data in reader.feed(pipe[:size]):
                read[call] += data
            pipe = pipe[size:]
        assert read == written


def test_a_record_fits_in_an_atomic_write():
    assert max(map(len, records(1, bytes(100_000)))) == select.PIPE_BUF


def test_calls_do_not_share_a_line():
    lines = Lines(lambda: 0)
    assert lines.feed(1, b"caf\xc3") == []
    assert lines.feed(2, b"a\r\n\nb") == ["a", ""]
    assert lines.feed(1, b"\xa9\n") == ["café"]
    assert (lines.finish(1), lines.finish(2), lines.finish(2)) == ([], ["b"], [])
    assert not lines.unfinished


def test_an_endless_line_is_cut():
    lines = Lines(lambda: 0)
    for _ in range(5):
        assert lines.feed(1, b"x" * LINE_LIMIT) == []
    cut = f" [aiokt cut {4 * LINE_LIMIT} more bytes from this line]"
    assert lines.feed(1, b"\nnext\n") == ["x" * LINE_LIMIT + cut, "next"]


def test_a_flood_is_dropped_and_counted():
    now = 0
    lines = Lines(lambda: now)
    count = 2 * BURST // 1000
    passed = lines.feed(1, (b"x" * 999 + b"\n") * count)
    assert 0 < len(passed) < count
    assert lines.feed(2, b"lost\n") == []
    assert lines.finish(2)[0].startswith("[aiokt dropped 1 lines")
    now = 1
    marker, after = lines.feed(1, b"calm\n")
    assert marker.startswith(f"[aiokt dropped {count - len(passed)} lines")
    assert after == "calm"


def test_a_progress_bar_shows_once_a_second():
    now, shown = 0, []
    lines = Lines(lambda: now)
    for step in range(25):
        now = step / 8
        shown += lines.feed(1, b"\r%d" % step)
    assert shown + lines.feed(1, b"\n") == ["7", "15", "23", "24"]


def test_batches_are_measured_in_bytes():
    lines = ["\ufffd" * LINE_LIMIT] * 3
    assert list(batches(lines)) == [[line] for line in lines]


def test_a_stdout_that_no_one_reads_holds_nothing_up():
    reader, writer = os.pipe()
    logs = LogPublisher(writer)
    for _ in range(300):
        logs.add(["x" * 1000] * 50)
    logs.say("the end")
    seen = b""
    while not seen.endswith(b"the end\n"):
        seen += os.read(reader, 1 << 20)
    logs.close()
    os.close(reader)
    os.close(writer)
    assert b"[aiokt dropped " in seen
    assert len(seen) < 6_000_000
