"""When a cron expression is due, in a time zone. No pod imports this, so none needs its libraries."""

import difflib
import functools
import itertools
import zoneinfo
from collections.abc import Iterator
from datetime import UTC, datetime

from cronsim import CronSim, CronSimError

from aiokt.wire.schema.rules import require

_LENGTH_LIMIT = 500
_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}


class Timetable:
    """Making one raises a ValueError that says what is wrong. That reads files, and so blocks."""

    def __init__(self, cron: str, timezone: str) -> None:
        self._zone = _zone(timezone)
        self._cron = _NICKNAMES.get(cron.strip().lower(), cron)
        require(len(cron) <= _LENGTH_LIMIT, f"a cron expression may have at most {_LENGTH_LIMIT} characters")
        try:
            ticks = CronSim(self._cron, datetime(2000, 1, 1, tzinfo=UTC))
        except CronSimError as error:
            raise ValueError(
                f"{cron!r} is no cron expression: {str(error).lower()}. Give minute, hour, day of the month, "
                "month and day of the week, such as '0 3 * * MON-FRI'"
            ) from None
        require(next(ticks, None), f"the cron expression {cron!r} names no day that there is")
        self.description = ticks.explain()

    def after(self, moment: float) -> Iterator[float]:
        """Its ticks, each once, in seconds since the epoch."""
        for tick in CronSim(self._cron, datetime.fromtimestamp(moment, self._zone)):
            # From within an hour that is repeated, the library gives the ticks of its first pass.
            if tick.timestamp() > moment:
                yield (moment := tick.timestamp())

    def runs_from(self, tick: float, count: int) -> list[str]:
        """In ISO 8601, with the zone's offset."""
        ticks = tick, *itertools.islice(self.after(tick), count - 1)
        return [datetime.fromtimestamp(each, self._zone).isoformat() for each in ticks]


@functools.cache
def _zones() -> dict[str, str]:
    return {name.lower(): name for name in zoneinfo.available_timezones() - {"localtime"}}


def _zone(name: str) -> zoneinfo.ZoneInfo:
    if (found := _zones().get(name.lower())) is not None:
        return zoneinfo.ZoneInfo(found)
    by_city = {key.rpartition("/")[2]: zone for key, zone in sorted(_zones().items(), reverse=True)}
    nearest = difflib.get_close_matches(name[:100].lower().rpartition("/")[2], by_city, 1, 0.75)
    hint = f"did you mean {by_city[nearest[0]]!r}?" if nearest else "give a name such as 'Europe/Paris'"
    raise ValueError(f"there is no time zone {name!r:.100}; {hint}")
