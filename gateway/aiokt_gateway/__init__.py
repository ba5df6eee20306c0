"""The aiokt gateway: routes calls to pods and keeps services running."""
