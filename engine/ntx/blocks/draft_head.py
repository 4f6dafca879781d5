"""A model's own drafter, from multi-token prediction (MTP): one more layer.

Its row for a token joins that token's embedding with what the model made of the token before. So its keys and
values depend only on the text so far, and lie in the same pages as the model's.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

from ntx.blocks.attention import Attention
from ntx.blocks.balanced_streams import BalancedResidual, Gathered, StreamWeights
from ntx.blocks.compressed_attention import CompressedAttention
from ntx.blocks.emitter import Emitter, Linear, Norm, linear_weights
from ntx.blocks.head import Ending, Merged, ending_weights, head_operations
from ntx.blocks.latent_attention import LatentAttention
from ntx.blocks.operations import (
    ABSENT,
    LASTING,
    Compute,
    Convolve,
    Embed,
    Formula,
    Keep,
    Operand,
    Operation,
    Project,
)
from ntx.blocks.reader import MAYBE, Reader
from ntx.blocks.residual import Layer, Residual
from ntx.blocks.streams import MixedResidual, Mixer
from ntx.blocks.weights import Use, Weight, used_as
from ntx.gguf.head_file import JOIN_NAME
from ntx.gguf.tensor import TensorInfo

_Attending = Attention | LatentAttention | CompressedAttention
_Part = Residual | MixedResidual | BalancedResidual


@dataclass(frozen=True)
class DraftHead:
    embedding_norm: Norm
    hidden_norm: Norm
    join: Linear
    layer: Layer  # attention comes first
    ending: Norm | Mixer | None  # None: the model's
    merge: Gathered | None = None  # of balanced streams, before that. None: the model's

    @classmethod
    def read(cls, t: Reader, layer: Callable[[Reader], Layer], model_ending: Ending) -> Self | None:
        width = t.sizes.width
        join = t.maybe(MAYBE, "draft_join", JOIN_NAME, 2 * width, width)
        if not join:
            return None
        ending: Norm | Mixer | None
        if isinstance(model_ending, Mixer):
            streams, ending = model_ending.streams, Mixer.read(t, "nextn.hc_head", adds=False)
        else:
            norm = t.maybe(MAYBE, "draft_norm", "nextn.shared_head_norm.weight", width)
            streams, ending = 1, Norm(norm, t.epsilon) if norm else None
        own = layer(t)
        t.require(isinstance(_first(own).block, _Attending), "its layer for drafting does not attend")
        weighing = StreamWeights.read_if_there(t, "nextn.output_hc") if _is_balanced(own) else None
        norms = t.norm("nextn.enorm"), t.norm("nextn.hnorm", streams)
        return cls(*norms, Linear(join), own, ending, Gathered(weighing) if weighing else None)

    def weights(self) -> Iterator[Weight]:
        yield from used_as(Use.VECTOR, self.embedding_norm.weight, self.hidden_norm.weight)
        yield from linear_weights(Use.MIXER, self.join)
        for part in self.layer:
            yield from part.weights()
        if self.merge:
            yield from self.merge.weights()
        if self.ending:
            yield from ending_weights(self.ending)

    def operations(
        self, emit: Emitter, embedding: TensorInfo, model_ending: Ending, output: TensorInfo
    ) -> tuple[list[Operation], list[Operation]]:
        """What ends each of the model's passes, to store its keys and values; and a pass of its own."""
        merging: list[Operation] = []
        if isinstance(model_ending, Merged) and not _is_balanced(self.layer):  # the head has one stream
            narrow = emit.buffer(embedding.width, LASTING)
            merging, model_ending = model_ending.merge.operations(emit, narrow), model_ending.norm
            emit.stream = emit.source = emit.sink = narrow
        whole, ending = emit.program.buffers[emit.stream].width, self._ending(model_ending)
        hidden = emit.buffer(whole, LASTING)
        track = emit.track(hidden, whole, back=1)

        def remember(ending: Ending) -> Compute:
            both = (Operand(hidden, whole), Operand(emit.stream, whole))
            if isinstance(ending, Mixer | Merged):
                return Compute(Formula.COPY, both)
            assert isinstance(ending, Norm)
            return Compute(Formula.NORM, (*both, emit.factors(ending.weight, whole)), 1, ending.epsilon)

        first = _first(self.layer)
        assert isinstance(first.block, _Attending)
        storing = replace(first, block=replace(first.block, only_stores=True))
        following = [*merging, remember(model_ending), *self._joining(emit, embedding, track), Keep((track,))]
        following += storing.operations(emit)
        drafting = self._joining(emit, embedding, track)
        for part in self.layer:
            drafting += part.operations(emit)
        return following, [
            *drafting,
            remember(ending),
            Keep((track,)),
            *head_operations(emit, ending, output),
        ]

    def _ending(self, model_ending: Ending) -> Ending:
        if not isinstance(model_ending, Merged):
            return self.ending or model_ending
        norm = self.ending if isinstance(self.ending, Norm) else model_ending.norm
        return Merged(self.merge or model_ending.merge, norm)

    def _joining(self, emit: Emitter, embedding: TensorInfo, track: int) -> list[Operation]:
        emit.scope += 1
        width, whole = embedding.width, emit.program.tracks[track].width
        embedded, earlier, joined = map(emit.buffer, (width, whole, 2 * width))

        def normed(norm: Norm, source: int, first: int, column: int) -> Compute:
            factors = emit.factors(norm.weight, width)
            operands = (
                Operand(joined, width, column),
                Operand(source, width, first),
                factors._replace(column=first % norm.weight.width),  # all streams may share one norm
            )
            return Compute(Formula.NORM, operands, 1, norm.epsilon)

        operations: list[Operation] = [
            Embed(emit.matrix(embedding), embedded, 1.0),
            normed(self.embedding_norm, embedded, 0, 0),
            Convolve(track, ABSENT, earlier),
        ]
        for first in range(0, whole, width):
            target = emit.target(self.join, emit.stream, first)._replace(accumulate=False)
            operations += [
                normed(self.hidden_norm, earlier, first, width),
                Project("draft input", joined, (target,), 4),
            ]
        return operations


def _is_balanced(layer: Layer) -> bool:
    return isinstance(layer[0], BalancedResidual)


def _first(layer: Layer) -> _Part:
    assert isinstance(layer[0], _Part)
    return layer[0]
