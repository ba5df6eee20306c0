"""The aiokt pod server and its worker processes."""
