"""From what workers write to lines, for the gateway, callers and stdout."""
