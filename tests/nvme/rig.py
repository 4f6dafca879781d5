"""Software drives, and small models to put on them."""

import os
import subprocess
import sys
from datetime import timedelta

import numpy as np

from ntx.blocks.reader import Dimensions
from ntx.convert.synth import blueprint_of, write_random
from ntx.drive import bound, native
from ntx.drive.volume import Volume
from ntx.drive.writer import write_model
from ntx.families.description import known_families
from ntx.families.family import Preset
from ntx.gguf.file import GgufFile
from ntx.sizes import MIB
from tests.cli.process import PATIENCE, environment
from tests.engine.backends import load, prefill_then_decode

# Bounds a hang. Only a test that stalls the controller waits for a timeout, and it asks for a short one.
PATIENT = timedelta(seconds=20)
IMPATIENT = timedelta(milliseconds=600)
TOKENS = [5, 300, 17, 211, 96, 4]


def blank_file(path, size=32 * MIB):
    with path.open("wb") as file:
        file.truncate(size)
    return path


def random_file(path, size=8 * MIB, seed=0):
    content = np.random.default_rng(seed).bytes(size)
    path.write_bytes(content)
    return content


def write_mixture(path, experts):
    """Two layers, with experts of 0.4 MiB."""
    preset = Preset(Dimensions(2, 256, 512, 4, 2, 64, 512, experts, 4))
    write_random(blueprint_of("tiny", known_families()["qwen3moe"], preset), path, "Q8_0")
    return path


def start(path, timeout=PATIENT, **design):
    controller = native.SoftwareController(os.fsencode(path), path.stem, **design)
    return controller, native.Drive(controller, timeout)


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def flip_bit(path, offset):
    with path.open("rb") as file:
        overwrite(path, offset, bytes([os.pread(file.fileno(), 1, offset)[0] ^ 0x10]))


def put(model, *drives, confirmed=()):
    """Writes a model to bound software drives, and returns its entry on the first."""
    volumes = [Volume(bound.open_drive(str(drive))) for drive in drives]
    return write_model(GgufFile.open(model), model.stem, volumes, confirmed)[0].entry


def logits(model, source, backend="cpu"):
    """With a third of every matrix in each tier."""
    with load(model, backend, tiers=(1, 1, 1), source=source) as runner:
        assert runner.source == source
        return prefill_then_decode(runner, TOKENS, 2)


def setup_command(*arguments):
    command = [sys.executable, "-m", "ntx_setup", *map(str, arguments)]
    return subprocess.run(
        command, env=environment(), stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=PATIENCE
    )
