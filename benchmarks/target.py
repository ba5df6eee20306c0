"""What every system runs. It is copied into a scratch project, as `bench_target`."""

EDITION = 0


async def echo_async(value: object) -> object:
    return value


def echo_sync(value: object) -> object:
    return value


def edition() -> int:
    return EDITION
