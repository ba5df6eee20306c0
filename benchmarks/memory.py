"""A process's peak RSS, as Linux records it."""

import re
from pathlib import Path


def peak_mb(pid: int) -> float:
    (kilobytes,) = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kilobytes) * 1024 / 1e6


def reset_peak(pid: int) -> float:
    """Gives the new peak, which is the RSS now."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    return peak_mb(pid)
