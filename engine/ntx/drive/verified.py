"""What `ntx-setup verify-p2p` has seen work on this host, and how fast. `--source auto` goes by it."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from ntx.errors import NtxError
from ntx.files import atomic_write
from ntx.runtime.hardware import describe_hardware

VERSION = 1
_AGAIN = "Run `sudo ntx-setup verify-p2p` again."


@dataclass(frozen=True)
class Verified:
    hardware: list[str]
    serials: list[str]
    rates: dict[str, float]  # bytes per second, by source

    @property
    def fastest_first(self) -> list[str]:
        # A drive is as fast into VRAM as into RAM, so p2p wins a near tie for the copy that it saves.
        return sorted(self.rates, key=lambda name: -self.rates[name] * (1.05 if name == "p2p" else 1))


def verified_path() -> Path:
    return Path(os.environ.get("NTX_VERIFIED_FILE") or "/var/cache/ntx/verified.json")


def load_verified() -> Verified | None:
    """Raises if there is a record that does not hold for this host."""
    path = verified_path()
    try:
        content = json.loads(path.read_bytes())
        if content["version"] > VERSION:
            raise NtxError(
                f"{path} has version {content['version']}, and this ntx reads up to {VERSION}. {_AGAIN}"
            )
        rates = {str(name): float(rate) for name, rate in content["rates"].items()}
        verified = Verified(list(content["hardware"]), list(map(str, content["serials"])), rates)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        raise NtxError(f"{path} cannot be read. {_AGAIN}") from None
    if verified.hardware != describe_hardware():
        raise NtxError(f"The hardware has changed since the sources were verified. {_AGAIN}")
    return verified


def save_verified(verified: Verified) -> None:
    path = verified_path()
    if not path.parent.exists():
        path.parent.mkdir(parents=True)
        path.parent.chmod(0o755)  # whatever root's umask, the service must get in
    with atomic_write(path) as file:
        os.fchmod(file.fileno(), 0o644)
        file.write(json.dumps({"version": VERSION, **asdict(verified)}, indent=1).encode() + b"\n")
