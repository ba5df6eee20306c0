import pytest

from aiokt.wire.schema.spans import Parent


@pytest.mark.parametrize(
    "text",
    [
        None,
        "",
        f"00-{'0' * 32}-{'1' * 16}-01",
        f"00-{'1' * 32}-{'0' * 16}-01",
        f"ff-{'1' * 32}-{'1' * 16}-01",
    ],
)
def test_an_invalid_traceparent_starts_no_trace(text):
    assert Parent.parse(text) is None
