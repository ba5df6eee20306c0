"""This machine: its processes, its shared memory and aiokt's home."""
