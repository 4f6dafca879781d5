"""Four residual streams that also flow into one another, by weights whose rows and columns sum to one."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from ntx.blocks.emitter import Block, Emitter, Linear, Norm
from ntx.blocks.operations import Compute, Formula, Operand, Operation, Project
from ntx.blocks.reader import MAYBE, Reader
from ntx.blocks.weights import Use, Weight, used_as
from ntx.gguf.tensor import TensorInfo

STREAMS = 4
BALANCED_KEYS = _COUNT, _ROUNDS, _FLOOR = tuple(
    f"hyper_connection.{key}" for key in ("count", "sinkhorn_iterations", "epsilon")
)
_MOST_ROUNDS = 1000


@dataclass(frozen=True)
class StreamWeights:
    """A row's weights for reading the streams and, unless it only reads, for adding to and between them."""

    logits: Linear
    gains: TensorInfo
    biases: TensorInfo
    epsilon: float
    floor: float
    rounds: int

    @classmethod
    def read(cls, t: Reader, name: str, *, only_reads: bool = False) -> Self:
        return cls._around(t.tensor("stream_gains", f"{name}_scale.weight", 1 if only_reads else 3), t, name)

    @classmethod
    def read_if_there(cls, t: Reader, name: str) -> Self | None:
        """Of the kind that only reads."""
        gains = t.maybe(MAYBE, "stream_gains", f"{name}_scale.weight", 1)
        return cls._around(gains, t, name) if gains else None

    @classmethod
    def _around(cls, gains: TensorInfo, t: Reader, name: str) -> Self:
        t.support(t.count(_COUNT) == STREAMS, f"{t.count(_COUNT)} residual streams")
        t.support(t.count(_ROUNDS) <= _MOST_ROUNDS, f"{t.count(_ROUNDS)} rounds of balancing its streams")
        count = STREAMS if gains.width == 1 else (2 + STREAMS) * STREAMS
        return cls(
            Linear(t.floats("stream_logits", f"{name}_fn.weight", STREAMS * t.sizes.width, count)),
            gains,
            t.tensor("stream_bias", f"{name}_base.weight", count),
            t.epsilon,
            t.positive(_FLOOR),
            t.count(_ROUNDS),
        )

    def weights(self) -> Iterator[Weight]:
        yield Weight(self.logits.matrix, Use.MIXER)
        yield from used_as(Use.VECTOR, self.gains, self.biases)

    def operations(self, emit: Emitter, out: int) -> list[Operation]:
        operands = (
            *(Operand(out, self.biases.width), Operand(emit.stream, self.logits.matrix.width)),
            *(emit.factors(vector, vector.width) for vector in (self.gains, self.biases)),
        )
        return [
            Project("mixer", emit.stream, (emit.target(self.logits, out),), share_rank=4),
            Compute(Formula.STREAM_WEIGHTS, operands, 1, self.epsilon, constants=(self.floor, self.rounds)),
        ]


@dataclass(frozen=True)
class BalancedResidual:
    weighing: StreamWeights
    norm: Norm
    block: Block

    @classmethod
    def read(cls, t: Reader, name: str, block: Block) -> Self:
        return cls(StreamWeights.read(t, f"hc_{name}"), t.norm(f"{name}_norm"), block)

    def weights(self) -> Iterator[Weight]:
        yield from self.weighing.weights()
        yield Weight(self.norm.weight, Use.VECTOR)
        yield from self.block.weights()

    def operations(self, emit: Emitter) -> list[Operation]:
        emit.scope += 1
        width, count = self.norm.weight.width, self.weighing.biases.width
        weights, emit.source, emit.sink = map(emit.buffer, (count, width, width))
        streams, sink = Operand(emit.stream, STREAMS * width), Operand(emit.sink, width)
        gathering = Compute(
            Formula.GATHER, (Operand(emit.source, width), streams, Operand(weights, STREAMS), sink)
        )
        reading, adding = self.block.steps(emit, emit.stream_norm(self.norm))
        spreading = Compute(Formula.SPREAD, (streams, sink, Operand(weights, count)))
        opening = [*self.weighing.operations(emit, weights), gathering]
        return [*opening, *reading, *adding, *([spreading] if adding else [])]


@dataclass(frozen=True)
class Gathered:
    """The streams as one, after the last layer."""

    weighing: StreamWeights | None = None  # None: their mean
    streams: int = STREAMS

    def weights(self) -> Iterator[Weight]:
        return self.weighing.weights() if self.weighing else iter(())

    def operations(self, emit: Emitter, out: int) -> list[Operation]:
        width = emit.program.buffers[out].width
        operands = Operand(out, width), Operand(emit.stream, STREAMS * width)
        if not self.weighing:
            return [Compute(Formula.GATHER, operands)]
        weights = emit.buffer(STREAMS)
        return [
            *self.weighing.operations(emit, weights),
            Compute(Formula.GATHER, (*operands, Operand(weights, STREAMS))),
        ]
