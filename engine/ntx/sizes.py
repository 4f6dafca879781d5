"""Byte counts as people type and read them. Every unit is binary."""

import re
from fractions import Fraction

from ntx.errors import UsageError

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

_UNITS = {"": 1, "k": KIB, "m": MIB, "g": GIB, "t": 1 << 40}
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:([kmgt])i?)?b?", re.IGNORECASE | re.ASCII)


def parse_size(text: str) -> int:
    match = _SIZE.fullmatch(text.strip())
    if match and (size := int(Fraction(match[1]) * _UNITS[(match[2] or "").lower()])) < 1 << 64:
        return size
    raise UsageError(f"{text!r:.80} is not a size. Write it like 24G, 24GiB or 512m.")


def format_size(size: float) -> str:
    for unit, scale in (("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if abs(size) >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
