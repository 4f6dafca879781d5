"""The `ntx` command as a user starts it."""

import json
import os
import subprocess
import sys

from tests.support.needs import Need, lacking

NTX = [sys.executable, "-m", "ntx"]
SMALL = ["--device", "cpu", "--threads", "1", "--ctx", "512"]
PATIENCE = 120  # seconds after which a test is taken to hang


def environment(**changes):
    """Without the settings of whoever runs the tests."""
    unwanted = ("NTX_CONFIG", "NTX_API_KEY", "PYTHONUNBUFFERED")
    return (
        {name: value for name, value in os.environ.items() if name not in unwanted}
        | {"NTX_NO_HISTORY": "1"}
        | changes
    )


def ntx(*arguments, through=(), **options):
    options = {"stdout": subprocess.PIPE, "env": environment(), "timeout": PATIENCE} | options
    command = [*through, *NTX, *map(str, arguments)]
    return subprocess.run(command, stderr=subprocess.PIPE, text=True, **options)


def confined_ntx(mounts, *arguments, cwd, **options):
    """As root of an unprivileged container, after the shell commands `mounts`. Nothing outside sees them."""
    container = ["unshare", "--map-root-user", "--mount", "sh", "-ec"]
    trial = subprocess.run([*container, mounts], cwd=cwd, capture_output=True, text=True)
    if trial.returncode:
        lacking(Need.MOUNTS, f"this host allows no private mounts: {trial.stderr}")
    return ntx(*arguments, through=[*container, f'{mounts}\n"$@"', "sh"], cwd=cwd, **options)


def start_ntx(*arguments, env=None, through=()):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [*through, *NTX, *map(str, arguments)]
    return subprocess.Popen(command, text=True, env=env or environment(), **pipes)


def run_json(model, *arguments, **options):
    result = ntx("run", model, *SMALL, "--json", *arguments, **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def assert_refused(result, code, *words):
    assert result.returncode == code, result.stderr
    assert "Traceback" not in result.stderr
    assert not result.stdout
    for word in words:
        assert word in result.stderr
