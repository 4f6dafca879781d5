"""Sampling settings, and the draws they become. The picking itself is native, but for a few samplers."""

import math
import random
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ntx.decode.errors import RequestError
from ntx.plan.sampling import SAMPLING_NAMES, fault_in
from ntx.runtime.passes import Draw, MaskSource

MAX_BIAS = 100
_COLDEST = 1e-5  # dividing logits by much less would overflow
_FILE_KEYS = {  # after "general.sampling."
    "temperature": "temp",
    "repeat_penalty": "penalty_repeat",
    "repeat_last_n": "penalty_last_n",
    **{name: name for name in ("top_k", "top_p", "min_p", "xtc_probability", "xtc_threshold")},
}


def recommended_sampling(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of SamplingSettings that a GGUF file gives, less any that are out of range."""
    given = {name: metadata.get(f"general.sampling.{key}") for name, key in _FILE_KEYS.items()}
    return {
        name: usable for name, value in given.items() if (usable := usable_value(name, value)) is not None
    }


def usable_value(name: str, value: object) -> float | None:
    """A number from a model's files as that field of SamplingSettings takes it, or None."""
    default = getattr(SamplingSettings, name)
    if not isinstance(value, int | float) or isinstance(default, tuple) or fault_in(name, value):
        return None
    return value if isinstance(default, float) else int(value) if value % 1 == 0 else None


@dataclass(frozen=True)
class SamplingSettings:
    """The defaults sample from the model's own distribution."""

    temperature: float = 1.0  # 0 picks the likeliest token
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    repeat_penalty: float = 1.0
    repeat_last_n: int = 64  # tokens of prompt and answer that repeat_penalty looks back over; -1 is all
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    typical_p: float = 1.0
    top_n_sigma: float = -1.0  # off unless above 0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1  # off above 0.5
    dry_multiplier: float = 0.0
    dry_base: float = 1.75  # off below 1
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = 64  # -1 is all
    dry_sequence_breakers: Sequence[str] = ("\n", ":", '"', "*")

    def __post_init__(self) -> None:
        for name in SAMPLING_NAMES:
            if complaint := fault_in(name, getattr(self, name)):
                raise RequestError(complaint, name)
        if not all(abs(bias) <= MAX_BIAS for bias in self.logit_bias.values()):
            raise RequestError(f"logit_bias values must be between -{MAX_BIAS} and {MAX_BIAS}.", "logit_bias")

    @property
    def uses_dry(self) -> bool:
        return self.dry_multiplier > 0 and self.dry_base >= 1 and self.dry_penalty_last_n != 0

    @property
    def uses_xtc(self) -> bool:
        return self.xtc_probability > 0 and self.xtc_threshold <= 0.5

    @property
    def needs_chain(self) -> bool:
        """Whether it has a sampler that the back ends lack."""
        return self.typical_p < 1 or self.top_n_sigma > 0 or self.uses_xtc or self.uses_dry


class Sampler:
    """Uses one random number per token, so a seed gives the same text however the passes are arranged."""

    def __init__(self, settings: SamplingSettings, suppressed: Collection[int] = ()) -> None:
        self._settings = settings
        self._bias = {**settings.logit_bias, **dict.fromkeys(suppressed, -math.inf)}
        # A mask may allow nothing else, and a draw without candidates would fail the whole pass.
        self._masked_bias = {**settings.logit_bias, **dict.fromkeys(suppressed, -MAX_BIAS)}
        greedy = settings.temperature < _COLDEST or settings.top_p == 0
        self.temperature = 0.0 if greedy else settings.temperature
        # Random() drops a seed's sign.
        self._random = random.Random(None if settings.seed is None else settings.seed % 2**64)
        self._uniforms: list[float] = []  # of the next tokens

    def skip(self) -> None:
        """Passes over a token whose draw was made ahead."""
        del self._uniforms[0]

    def draw(self, row: int, tokens: list[int], prompt_length: int, allowed: MaskSource = None) -> Draw:
        """The draw of the token that follows `tokens`."""
        draw = self.draw_ahead(row, tokens, prompt_length, 0, allowed)
        self.skip()
        return draw

    def draw_ahead(
        self, row: int, tokens: list[int], prompt_length: int, skipped: int, allowed: MaskSource = None
    ) -> Draw:
        """The same, as it will be after so many other draws."""
        settings = self._settings
        self._uniforms += (self._random.random() for _ in range(skipped + 1 - len(self._uniforms)))
        # Histories are copied and cross into native code, so they are left out where no penalty reads them.
        window = 0 if settings.repeat_penalty == 1 else settings.repeat_last_n
        window = len(tokens) if window < 0 else window
        counts_tokens = settings.presence_penalty or settings.frequency_penalty
        return Draw(
            row,
            temperature=self.temperature,
            top_k=settings.top_k,
            top_p=settings.top_p or 1.0,
            min_p=settings.min_p,
            uniform=self._uniforms[skipped],
            repeat_penalty=settings.repeat_penalty,
            repeat_history=tokens[-window:] if window else (),
            presence_penalty=settings.presence_penalty,
            frequency_penalty=settings.frequency_penalty,
            generated=tokens[prompt_length:] if counts_tokens else (),
            bias=self._bias if allowed is None else self._masked_bias,
            allowed=allowed,
        )
