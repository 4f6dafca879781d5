"""Runs a model on a named back end, in a placement of the test's choosing."""

import dataclasses
import itertools
import os
from datetime import timedelta
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from ntx import _native
from ntx.blocks.weights import Use
from ntx.errors import EngineError
from ntx.gguf.file import GgufFile
from ntx.measure.sequence import feed, logits_from, sole_sequence
from ntx.plan.loans import with_chunk_loans, with_window_loans
from ntx.plan.options import RuntimeOptions
from ntx.plan.placement import Split
from ntx.plan.plan import Loan, Rings
from ntx.plan.sharing import Sharing, fixed_sharing
from ntx.runtime.devices import open_device
from ntx.runtime.layout import footprint
from ntx.runtime.passes import NO_PARENT, Row
from ntx.runtime.runner import Runner
from ntx.runtime.setup import prepare
from ntx.sizes import KIB
from tests.support.needs import Need, lacking

GPU = pytest.param("cuda", marks=pytest.mark.gpu)
KERNEL_SETS = ["reference", "avx2", "avx512-vnni", "emulated", GPU]
DEVICES = ["cpu", "emulated", GPU]

EMULATOR = Path(_native.__file__).with_name("libntx_cuda_emulated.so")


def selecting(backend):
    """The device option and the environment that select a back end. Skips the test where it is missing."""
    if backend == "cpu":
        return "cpu", {}
    if backend == "emulated":
        if not EMULATOR.exists():
            lacking(Need.EMULATOR, "this build has no CUDA emulator; `make test` builds one")
        return "cuda", {"NTX_CUDA_LIBRARY": str(EMULATOR)}
    if backend == "cuda":
        try:
            open_device("cuda", 1)
        except EngineError as error:
            lacking(Need.GPU, str(error))
        return "cuda", {}
    if backend not in _native.cpu_kernels():
        lacking(Need(backend), f"this CPU cannot run the {backend} kernels")
    return "cpu", {"NTX_CPU_KERNELS": backend}


def load(
    path,
    backend,
    *,
    kv_type="f16",
    spilled=0,
    tiers=None,
    slots=3,
    ctx=256,
    rows=None,
    cpu_share=0,
    jitter_us=0,
    source="auto",
    experts=None,
    rates=None,
    sequences=None,
    lends=False,
    drops=False,
    mtp=False,
    idle=0,
    own_rows=0,
    slice_rows=0,
    state_loans=0,
    window_loans=None,
    shared_rows=256,
    **settings,
):
    """`tiers` are the shares of every matrix in A, B and C. Without `slots` a CPU has no copy ring.

    `experts` changes a mixture's ExpertPlan, and with `rates` the CPU helps. With `lends`, weights make
    room for the `spilled` tokens that are in use. They also do for a pass of more than `own_rows`.
    With `drops`, those tokens have no RAM, and the weights go to the drive. `state_loans` are their number.
    With `window_loans`, a window's frames spill, and weights make room for them if that is true.
    """
    device, environment = selecting(backend)
    with mock.patch.dict(os.environ, environment):
        options = RuntimeOptions(
            device=device, ctx=ctx, threads=2, source=source, kv_type=kv_type, no_mtp=not mtp, **settings
        )
        setup = prepare(GgufFile.open(path), options, logit_rows=ctx)
    rows = rows or setup.plan.limits.max_rows
    limits = dataclasses.replace(
        setup.plan.limits,
        max_rows=rows,
        max_logit_rows=rows,
        spilled_tokens=spilled,
        staged_tokens=spilled,
        sequences=sequences,
        idle_tokens=idle,
        own_rows=own_rows,
        slice_rows=slice_rows,
        drops_for_context=drops,
        spills_window=window_loans is not None,
        shared_rows=shared_rows,
        helper_threads=2 if cpu_share or rates else 0,
    )
    if setup.plan.network.recurrent_bytes:  # any second sequence has its state in RAM
        limits = dataclasses.replace(limits, device_states=1, host_states=(sequences or 1) + 5, guesses=64)
    changes = {"limits": limits, "chunk_loans": (), "state_loans": (), "window_loans": ()}
    if drops:
        changes["unplaced_kv_bytes"] = footprint(setup.device.native, setup.plan.network, limits).kv_unplaced
    elif lends:
        room = footprint(setup.device.native, setup.plan.network, limits).kv_spilled
        changes["ram_overhead"] = {**setup.plan.ram_overhead, "spilled KV cache": room}
    if experts:
        changes["experts"] = experts(setup.plan.experts)
    if tiers:
        changes["placement"] = {matrix: _split(matrix.rows, tiers) for matrix in setup.plan.placement}
        changes["placement"] |= {
            at: Split(at.rows, 0, 0) for at in (*setup.plan.never_lent, *[setup.plan.network.output] * mtp)
        }
        for table in setup.plan.network.tensors(Use.TABLE):
            changes["placement"][table] = _split(table.rows, (0, *tiers[1:]) if any(tiers[1:]) else (0, 1, 0))
        largest = max(matrix.nbytes for matrix in setup.plan.placement)
        changes["rings"] = Rings(max(40, largest // 3 // (4 * KIB) * 4) * KIB, slots, max(slots, 2))
    plan = dataclasses.replace(setup.plan, **changes)
    if own_rows:
        borrowed = footprint(setup.device.native, plan.network, limits).borrowed
        plan = with_chunk_loans(plan, borrowed, plan.never_lent)
        assert plan, "the model has too few weights to lend"
    if window_loans:
        plan = with_window_loans(plan, footprint(setup.device.native, plan.network, limits), plan.never_lent)
        assert plan, "the model's weights do not suit its frames"
    if state_loans:
        size = footprint(setup.device.native, plan.network, limits).recurrent_host // limits.host_states
        slots = -(-size // (slot_bytes := plan.experts.pools[0].slot_bytes))
        plan = dataclasses.replace(plan, state_loans=(Loan(slots * slot_bytes, slots=slots),) * state_loans)
    setup = dataclasses.replace(setup, plan=plan)
    sharing = Sharing({}, {1: rates}) if rates else fixed_sharing(cpu_share)
    return Runner(setup, sharing, jitter=timedelta(microseconds=jitter_us), keeps_prefixes=True)


def _split(rows, tiers):
    a, b = (rows * share // sum(tiers) for share in tiers[:2])
    return Split(a, b, rows - a - b) if tiers[2] else Split(a, rows - a, 0)


def prefill_then_decode(runner, tokens, singles):
    """Logits at every position: the last `singles` tokens go one at a time."""
    logits = list(logits_from(runner, tokens[: len(tokens) - singles]))
    for at in range(len(logits), len(tokens)):
        runner.forward([Row(tokens[at], 0, at, at, wants_logits=True)], [list(range(runner.kv_pages))])
        logits.append(runner.logits(0))
    return np.array(logits)


def guessed_logits(path, backend, tokens, known, after_pass=lambda runner: None):
    """The drafting head's, for the tokens after the `known` ones."""
    rows = []
    with load(path, backend, rows=12, mtp=True) as runner:
        for start, end in itertools.pairwise([*range(0, known - 1, 12), known - 1, known]):
            feed(runner, tokens[start:end], start)
            after_pass(runner)
        for slot in range(known, len(tokens)):
            row = Row(tokens[slot], 0, slot, slot, NO_PARENT, True, range(known, slot))
            runner.forward_draft([row], sole_sequence(runner))
            rows.append(runner.logits(0))
    return np.array(rows)


def _errors(logits, expected):
    """Of each position, relative to the length of its logits."""
    assert np.shape(logits) == np.shape(expected)
    return np.linalg.norm(logits - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


def worst_error(logits, expected):
    return _errors(logits, expected).max()


def typical_error(logits, expected):
    """Where a few positions may differ by far more, as when rounding turns a router's near-tie."""
    return np.median(_errors(logits, expected))


# What rounding costs in the small random models. A wrong bit in a format costs several times as much.
HALF_TOLERANCE = 0.004  # the F16 cache, and the tensor cores' operands
INT8_TOLERANCE = 0.04  # activations of eight bits
