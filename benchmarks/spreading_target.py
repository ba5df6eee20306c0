"""What `spreading` runs. A stock image has no NumPy, so the value is plain bytes."""

import os
import zlib


class Holder:
    def make(self, size: int) -> list[bytes]:
        return [os.urandom(min(size - start, 1 << 26)) for start in range(0, size, 1 << 26)]

    def checksum(self, value: list[bytes]) -> list[int]:
        return [zlib.crc32(part) for part in value]
