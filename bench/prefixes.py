"""How fast a prefix comes back from the drive after a restart. Run it with `python -m bench.prefixes`.

Each step adds to the one before: the drive's rate on one large file, plain reads of the cache's files, those
with their checksums, and a whole restore. A CPU's KV cache is ordinary memory, which the system supplies at
its first use, so only the first restore goes into fresh memory.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from ntx import _native
from ntx.decode.pages import PageTable
from ntx.decode.state.cache import StateCache
from ntx.errors import NtxError
from ntx.gguf.file import GgufFile
from ntx.plan.fitting import PREFIX_BUFFER_BYTES, PREFIX_BUFFERS
from ntx.plan.options import DEVICES, RuntimeOptions
from ntx.plan.sharing import Sharing
from ntx.runtime.prefix_files import BLOCK, THREADS, Piece, PrefixFiles
from ntx.runtime.rates import DRIVE_PATTERNS
from ntx.runtime.runner import Runner
from ntx.runtime.setup import prepare
from ntx.sizes import GIB

_PROBE_SECONDS = 0.4


def store(runner: Runner, tokens: list[int]) -> None:
    """No pass is run: what the pages hold makes no difference to the time."""
    cache, table = StateCache.of(runner), PageTable()
    cache.claim(table, tokens)
    while table.filled < len(tokens):
        end = min(len(tokens), table.filled + runner.max_rows)
        cache.reserve(table, end)
        table.filled = end
        cache.offer(table, tokens)
    cache.release(table, tokens)


def join(paths: Sequence[Path], large: Path) -> None:
    """Copies the files into one, and leaves none of them in the page cache."""
    with large.open("wb") as joined:
        for path in paths:
            with path.open("rb") as part:
                shutil.copyfileobj(part, joined, PREFIX_BUFFER_BYTES)
    for path in (*paths, large):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def drive_rate(large: Path) -> float:
    return max(_native.drive_rate(os.fsencode(large), *each, _PROBE_SECONDS) for each in DRIVE_PATTERNS)


def plain_rate(paths: Sequence[Path], memory: memoryview) -> float:
    def read(share: Sequence[Path], buffer: memoryview) -> int:
        total = 0
        for path in share:
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
            total += os.readv(descriptor, [buffer])
            os.close(descriptor)
        return total

    room = max(path.stat().st_size for path in paths)
    count = min(THREADS, len(memory) // room)
    buffers = [memory[at : at + room] for at in range(0, count * room, room)]
    with ThreadPoolExecutor(count) as pool:
        started = time.perf_counter()
        total = sum(pool.map(read, (paths[first::count] for first in range(count)), buffers))
        return total / (time.perf_counter() - started)


def checked_rate(paths: Sequence[Path], memory: memoryview) -> float:
    files = PrefixFiles(paths[0].parent, sys.maxsize, memory, PREFIX_BUFFER_BYTES)
    pieces = [Piece(bytes.fromhex(path.stem), path.stat().st_size - BLOCK) for path in paths]
    started = time.perf_counter()
    total = sum(map(len, files.read(pieces)))
    seconds = time.perf_counter() - started
    files.close()
    return total / seconds


def restore_rate(runner: Runner, tokens: list[int]) -> float:
    cache, table = StateCache.of(runner), PageTable()
    assert runner.archive
    earlier, started = runner.archive.restored_bytes, time.perf_counter()
    cache.claim(table, tokens)
    return (runner.archive.restored_bytes - earlier) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.prefixes", description="Time a restore.")
    parser.add_argument("model", type=Path)
    parser.add_argument("--depth", type=int, default=30000, metavar="N")
    parser.add_argument("--rounds", type=int, default=5, metavar="N")
    parser.add_argument("--device", choices=DEVICES, default="auto")
    parser.add_argument("--folder", type=Path, help="on the drive to time (default: the model's)")
    arguments = parser.parse_args()
    gguf = GgufFile.open(arguments.model)
    options = RuntimeOptions(arguments.device, ctx=arguments.depth + 1, prefix_cache=1024 * GIB)
    rates: defaultdict[str, list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory(dir=arguments.folder or arguments.model.parent) as name:
        folder, large = Path(name, "cache"), Path(name, "large")
        setup = prepare(gguf, replace(options, prefix_cache_dir=folder), sequences=1)
        tokens = random.Random(0).choices(range(setup.plan.network.vocab_size), k=arguments.depth)
        with Runner(setup, Sharing({}), keeps_prefixes=True) as runner:
            store(runner, tokens)
        paths = sorted(folder.iterdir(), key=lambda path: path.stat().st_mtime_ns, reverse=True)
        join(paths, large)
        memory = memoryview(_native.Staging(setup.device.native, PREFIX_BUFFERS * PREFIX_BUFFER_BYTES))
        memory[:] = bytes(len(memory))  # so that no step pays for its first use
        print(json.dumps({"device": setup.plan.device, "files": len(paths), "bytes": large.stat().st_size}))
        with Runner(setup, Sharing({}), keeps_prefixes=True) as runner:
            rates["drive"].append(drive_rate(large))
            rates["first restore"].append(restore_rate(runner, tokens))
            for _ in range(arguments.rounds):
                rates["plain reads"].append(plain_rate(paths, memory))
                rates["checked reads"].append(checked_rate(paths, memory))
                rates["later restores"].append(restore_rate(runner, tokens))
                rates["drive"].append(drive_rate(large))
    for step, each in rates.items():
        share = statistics.median(each) / statistics.median(rates["drive"])
        print(
            json.dumps({"step": step, "share": round(share, 2), "GB/s": [round(at / 1e9, 2) for at in each]})
        )


if __name__ == "__main__":
    try:
        main()
    except NtxError as error:
        sys.exit(f"bench: {error}")
