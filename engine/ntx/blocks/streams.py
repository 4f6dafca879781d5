"""Several residual streams. A block reads a gated mean of them, and adds to each with a weight of its own."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from ntx.blocks.emitter import Block, Emitter, Linear, Norm, linear_weights
from ntx.blocks.operations import Compute, Formula, Operand, Operation, Project, RmsNorm
from ntx.blocks.reader import Reader
from ntx.blocks.weights import Use, Weight

STREAM_KEYS = ("hyper_connection.count", "hyper_connection.low_rank")


@dataclass(frozen=True)
class Mixer:
    norm: Norm  # of each stream
    down: tuple[Linear, ...]  # the gates' low-rank input, then any weights for adding
    up: Linear
    streams: int

    @classmethod
    def read(cls, t: Reader, name: str, *, adds: bool = True) -> Self:
        streams, rank = map(t.count, STREAM_KEYS)
        width = streams * t.sizes.width
        parts = {f"{name}_down": rank, f"{name}_inject": streams}
        norm = t.norm(f"{name}_norm", streams)
        down = (
            t.together(f"{name}_down_inject", width, True, **parts)
            if adds
            else (t.linear("mixer_down", f"{name}_down", width, rank),)
        )
        if (both := down[0].matrix).rows > rank:
            down = (Linear(both.part(0, rank)), Linear(both.part(rank, streams)))
        return cls(
            norm,
            down,
            t.linear("mixer_up", f"{name}_up", rank, width),
            streams,
        )

    def weights(self) -> Iterator[Weight]:
        yield Weight(self.norm.weight, Use.VECTOR)
        yield from linear_weights(Use.MIXER, *self.down, self.up)

    def open(self, emit: Emitter) -> tuple[list[Operation], Compute]:
        """Gives the emitter a source and an empty sink. The second result adds that sink to the streams."""
        streams, rank = self.streams, self.up.matrix.width
        whole = self.up.matrix.rows
        width = whole // streams
        normed, low, weights, gates = map(emit.buffer, (whole, rank, streams, whole))
        emit.source, emit.sink = emit.buffer(width), emit.buffer(width)
        # Both the mean and the gates' input divide by the number of streams, so the norm does it for them.
        factors = emit.factors(self.norm.weight, width, divisor=streams)
        mixed = (Operand(emit.source, width), Operand(emit.sink, width))
        opening: list[Operation] = [
            Compute(
                Formula.NORM,
                (Operand(normed, width), Operand(emit.stream, width), factors),
                streams,
                self.norm.epsilon,
            ),
            Project("mixer", normed, tuple(map(emit.target, self.down, (low, weights))), share_rank=4),
            Project("mixer", low, emit.targets((self.up,), gates), share_rank=4, silu=True),
            Compute(Formula.MIX, (*mixed, Operand(normed, whole), Operand(gates, whole))),
        ]
        added = (Operand(emit.stream, width), Operand(emit.sink, width, shared=True), Operand(weights, 1))
        return opening, Compute(Formula.INJECT, added, streams)


@dataclass(frozen=True)
class MixedResidual:
    mixer: Mixer
    block: Block

    def weights(self) -> Iterator[Weight]:
        yield from self.mixer.weights()
        yield from self.block.weights()

    def operations(self, emit: Emitter) -> list[Operation]:
        emit.scope += 1
        opening, closing = self.mixer.open(emit)
        reading, adding = self.block.steps(emit, RmsNorm())
        return [*opening, *reading, *adding, *([closing] if adding else [])]
