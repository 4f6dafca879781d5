"""A drive in memory, which can lose power at any write."""

import numpy as np

from ntx.drive.layout import BLOCK
from ntx.sizes import MIB


class PowerCutError(BaseException):
    pass


class MemoryDrive:
    """Until a flush, a power cut may keep or lose each block that has been written."""

    def __init__(self, serial, size=13 * MIB, fill=0):
        self.serial, self.label, self.size = serial, f"Drive {serial}", size
        self.content = np.full(size, fill, np.uint8)
        self.unflushed = {}  # by offset, what a block held before
        self.power = None  # steps that are left, shared between drives
        self.writes = 0

    def read(self, offset, size):
        assert offset % BLOCK == size % BLOCK == 0 and offset + size <= self.size
        return self.content[offset : offset + size].tobytes()

    def write(self, offset, data):
        assert offset % BLOCK == len(data) % BLOCK == 0
        for at in range(offset, offset + len(data), BLOCK):
            self.unflushed.setdefault(at, self.content[at : at + BLOCK].copy())
        self.content[offset : offset + len(data)] = np.frombuffer(data, np.uint8)
        self.writes += 1
        self._step()

    def flush(self):
        self.unflushed.clear()
        self._step()

    def restart(self, random):
        for at, before in self.unflushed.items():
            if random.random() < 0.5:
                self.content[at : at + BLOCK] = before
        self.unflushed, self.power = {}, None

    def _step(self):
        if self.power is not None and next(self.power, None) is None:
            raise PowerCutError
