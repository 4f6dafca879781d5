"""Fuzzes ntx's parsers in turn. What each has learnt stays in build/fuzz, for the next run to go on from."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.fuzz.targets import TARGETS

RESULTS = Path("build/fuzz")
SCRATCH = "/dev/shm" if Path("/dev/shm").is_dir() else None  # on a disk, writing each input takes longest
# A hang or a swelling counts as a failure. The limits leave room for the instrumentation and a busy host.
LIMITS = ["-timeout=20", "-rss_limit_mb=1024", "-max_len=8192"]


def fuzz(name, *arguments):
    # libFuzzer ends its process without any clean-up, so the scratch folder is made here.
    with tempfile.TemporaryDirectory(prefix="ntx-fuzz-", dir=SCRATCH) as scratch:
        command = [sys.executable, "-m", "tests.fuzz.campaign", name, scratch, *LIMITS, *arguments]
        return subprocess.run(command).returncode == 0


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(TARGETS)}. Default: all.")
    parser.add_argument("--seconds", type=int, default=600, help="for each parser")
    parser.add_argument("--replay", metavar="FILE", help="run one saved input instead")
    options = parser.parse_args()
    if unknown := set(options.names) - set(TARGETS):
        parser.error(f"there is no fuzzer {min(unknown)!r}. Choose among: {', '.join(TARGETS)}")
    if options.seconds < 1:  # to libFuzzer, 0 is for ever
        parser.error("--seconds must be at least 1")

    failed = []
    for name in options.names or TARGETS:
        print(f"Fuzzing {name}", file=sys.stderr, flush=True)
        (RESULTS / name).mkdir(parents=True, exist_ok=True)
        search = [f"-max_total_time={options.seconds}", f"-artifact_prefix={RESULTS / name}-", RESULTS / name]
        if not fuzz(name, *([options.replay] if options.replay else search)):
            failed.append(name)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}. Give NAME --replay {RESULTS}/NAME-... to see one again.")


main()
