import tracemalloc

from aiokt_gateway.routes.operations.stored_work import last_lines


def test_the_end_of_a_long_output_is_given_without_splitting_the_rest():
    numbers = b"\n".join(b"%d" % number for number in range(600))
    output = [[1.0, "a", b"x\n" * 200_000 + numbers], [2.0, "b", b"last but one\nlast"]]
    tracemalloc.start()
    try:
        found, (_, peak) = last_lines(output), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert [line["text"] for line in found["lines"]] == [*map(str, range(102, 600)), "last but one", "last"]
    assert found["line_count"] == 200_602 and peak < 5_000_000
