"""Compares a model with transformers at every position, though rounding turns a router's near-ties.

One turned choice changes its position by far more than rounding does, and later ones through the KV cache.
So transformers is made to follow ntx's choices, and tells how far each was from its own.
"""

import contextlib
import itertools
import sys
from unittest import mock

import numpy as np

from ntx.blocks.operations import ABSENT
from ntx.families.description import read_network
from ntx.gguf.file import GgufFile
from tests.engine.backends import guessed_logits, prefill_then_decode


def beside_transformers(runner, model, tokens, singles, near_tie):
    """Our logits and theirs. `near_tie` is a share of the range of a router's scores."""
    if not runner.network.experts:
        return prefill_then_decode(runner, tokens, singles), model.logits(tokens)
    passes, blocks, forward = [], [], runner.forward
    is_sparse = any(shape.sparse or shape.budget for shape in runner.network.states)

    def recorded(*arguments):
        forward(*arguments)
        passes.append(runner.routes())
        blocks.extend(map(runner.chosen_blocks, range(len(arguments[0]) * is_sparse)))

    runner.forward = recorded
    ours = prefill_then_decode(runner, tokens, singles)
    del runner.forward
    layers = _by_routers(runner.network, passes)
    with (
        _following(layers, runner.network.experts, near_tie),
        _following_blocks(model.reference, blocks, near_tie),
    ):
        theirs = model.logits(tokens)
    assert not layers
    return ours, theirs


def head_beside_transformers(path, backend, model, tokens, known, near_tie):
    """The same for a drafting head. Only the model's own layers follow, for the `known` tokens."""
    passes = []
    ours = guessed_logits(path, backend, tokens, known, lambda runner: passes.append(runner.routes()))
    network = read_network(GgufFile.open(path))
    layers = _by_routers(network, passes)
    with _following(layers, network.experts, near_tie, then_free=True):
        theirs = model.draft_logits(tokens, known)
    assert not layers
    return ours, theirs


def _by_routers(network, passes):
    by_router = [layer.token_experts == ABSENT for layer in network.program.routed]
    return list(itertools.compress(np.concatenate(passes, axis=1), by_router))


def _range(scores):
    """Experts of the groups that lost may be scored minus infinity."""
    return scores.amax(-1) - scores.nan_to_num(neginf=scores.max()).amin(-1)


def _following_blocks(model, blocks, near_tie):
    """The same for the blocks that the one indexer chose for each row."""
    import torch

    def select(scores, count):
        chosen = torch.full((*scores.shape[:2], count), -1)
        for row, (own, bits) in enumerate(zip(scores[0], blocks, strict=True)):
            whole = own[own.isfinite()]
            ours = torch.from_numpy(np.flatnonzero(bits[: len(whole)]))
            assert len(ours) == min(count, len(whole))
            assert not len(ours) or whole.sort().values[-len(ours)] - whole[ours].min() <= near_tie * _range(
                whole
            )
            chosen[0, row, : len(ours)] = ours
        return chosen

    module = sys.modules[type(model).__module__]
    return mock.patch.object(module, "select_topk_indices", select) if blocks else contextlib.nullcontext()


def _following(layers, experts, near_tie, then_free=False):
    """A router beyond those of `layers` is an error, unless `then_free`."""
    import torch

    class Following(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **(options or {}))
            if function not in (torch.topk, torch.Tensor.topk) or (then_free and not layers):
                return result
            scores = arguments[0]
            if scores.dim() == 3:  # it rates groups of experts, and chooses among them next
                self.range = _range(scores.flatten(1))
                return result
            if scores.shape[1] == experts:
                chosen, self.range = torch.from_numpy(layers.pop(0)).long(), _range(scores)
            else:
                used = torch.from_numpy(layers[0]).long() // (experts // scores.shape[1])
                chosen = scores.scatter(-1, used, torch.inf).topk(result.indices.shape[1]).indices
            values = scores.gather(-1, chosen)
            behind = (result.values.sort().values - values.sort().values).amax(-1) / self.range
            assert behind.max() < near_tie
            return type(result)((values, chosen))

    return Following()
