"""The rule that spares services a changed README."""

from types import SimpleNamespace

import pytest

from aiokt._declared.documents import only_documents
from aiokt.wire.errors import ProtocolError
from aiokt.wire.schema.spec import Code, Target

pytestmark = pytest.mark.anyio


async def test_every_file_counts_with_a_gateway_of_the_first_release():
    asked = []

    async def operate(name, arguments, namespace):
        asked.append(name)
        raise ProtocolError(f"this gateway has no operation {name!r}", status_code=404)

    old, new = (SimpleNamespace(code=Code(Target("fn", "f"), manifest=digit * 64)) for digit in "01")
    service = SimpleNamespace(package=new, namespace="default")
    assert await only_documents(SimpleNamespace(_operate=operate), service, old) == []
    assert asked == ["blobs.read"]
