"""`python -m aiokt.cli` is `kt`."""

from aiokt.cli import main

main()
