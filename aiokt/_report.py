"""`kt.report`: code in a service says how loaded it is."""

from typing import SupportsFloat

from aiokt._context import place
from aiokt.wire.schema.reported_load import checked_load


def report(*, load: SupportsFloat) -> None:
    """Give this worker's load, for `serving(balance="reported")` and `autoscale(metric="reported")`.

    It never waits, and any thread may call it at any rate. A report stands until the next, for up to
    30 seconds. Outside a worker it only checks its argument.
    """
    place.load = checked_load(load)
    place.on_load()
