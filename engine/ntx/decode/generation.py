"""One answer in the making: its tokens, their text, and when it ends."""

from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple, Protocol

from ntx.decode.chain import Chain
from ntx.decode.logprobs import Logprobs, logprobs_of
from ntx.decode.pages import PageTable
from ntx.decode.repetition import breakers_of
from ntx.decode.request import Request
from ntx.decode.sampling import Sampler, SamplingSettings
from ntx.decode.scores import PromptScores
from ntx.runtime.passes import Draw, PassRunner

FinishReason = Literal["stop", "length"]


class TextDecoder(Protocol):
    def push(self, token: int, /) -> str: ...

    def flush(self) -> str: ...


class Vocabulary(Protocol):
    """What the decode loop needs of a tokenizer. It may also have `suppressed_ids`."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def end_ids(self) -> Collection[int]: ...

    def stream_decoder(self) -> TextDecoder: ...


class Update(NamedTuple):
    """A new token. Its text may be held back until a character is whole or a stop string is ruled out."""

    generation: "Generation"
    token: int
    text: str
    logprobs: Logprobs | None
    finish_reason: FinishReason | None


class Generation:
    def __init__(self, request: Request, vocabulary: Vocabulary, context: int) -> None:
        request.check(context, vocabulary.vocab_size)
        settings = request.settings
        self.tokens = list(request.prompt)  # the prompt, then the answer
        self.prompt_length = len(self.tokens)
        self.max_length = min(context, self.prompt_length + (settings.max_tokens or context))
        self.cached_tokens = 0  # of the prompt, found in the KV cache
        self.drafted_tokens = 0  # guesses that a pass has checked
        self.accepted_tokens = 0  # of those; the token that a pass yields anyway is not one
        self.top_logprobs = settings.top_logprobs
        self.sampler = Sampler(settings.sampling, getattr(vocabulary, "suppressed_ids", ()))
        self._chain = _chain_for(settings.sampling, vocabulary)
        self._chain_draw: Draw | None = None
        self.constraint = settings.constraint() if settings.constraint else None
        self.drawn: int | None = None  # the next token, where a pass has drawn it and it is not yet appended
        self.drawn_ahead: dict[int, int] = {}  # by row of the last pass: the tokens of `draws_after`
        self.table = PageTable()
        self.scores = PromptScores(request.prompt, self.top_logprobs or 0) if settings.scores_prompt else None
        self.has_begun = False  # the prompt has been read
        self._prompt_only = settings.prompt_only
        self._end_ids = {*settings.end_tokens, *(() if settings.ignore_eos else vocabulary.end_ids)}
        self._decoder = vocabulary.stream_decoder()
        self._stops = settings.stop_filter(settings.stop)

    @property
    def stop_string(self) -> str | None:
        """The one that ended the answer."""
        return self._stops.matched

    @property
    def ended_itself(self) -> bool:
        """With an end token."""
        return len(self.tokens) > self.prompt_length and self.tokens[-1] in self._end_ids

    def next_draw(self, row: int) -> Draw:
        allowed = self.constraint.allowed if self.constraint else None
        draw = self.sampler.draw(row, self.tokens, self.prompt_length, allowed)
        if self._chain is None:
            return draw
        self._chain_draw = draw
        return Draw(row)  # the cheapest, since its token will be set aside

    def draws_after(self, guesses: Sequence[tuple[int, int]]) -> list[Draw]:
        """Those that follow `next_draw` if each guess, a row and its token, comes true.

        There are none where a draw needs the one before it, or costs nothing later.
        """
        if self.constraint or self._chain or not self.sampler.temperature:
            return []
        draws, length = [], len(self.tokens)
        for skipped, (row, token) in enumerate(guesses):
            self.tokens.append(token)  # a copy of a long text would cost more than is saved
            draws.append(self.sampler.draw_ahead(row, self.tokens, self.prompt_length, skipped))
        del self.tokens[length:]
        return draws

    def token_from(self, runner: PassRunner, row: int) -> int:
        """The next token, which that row of the last pass gives."""
        if self.drawn is not None:
            return self.drawn
        if row not in self.drawn_ahead:
            return runner.draw(self.next_draw(row))
        self.sampler.skip()
        return self.drawn_ahead.pop(row)

    def append_drawn(self, token: int, runner: PassRunner, row: int) -> Update:
        """Appends the token for `next_draw`, which was drawn from that row of the last pass."""
        if self._prompt_only:
            self.has_begun = True
            return Update(self, token, "", None, "length")
        if self._chain and self._chain_draw:
            token = self._chain.pick(runner.logits(row), self._chain_draw, self.tokens)
        update = self.append(token, None)
        # Those who score a prompt count the entries from the end, so for them an end token has one too.
        if self.top_logprobs is None or (update.token in self._end_ids and not self.scores):
            return update
        return update._replace(logprobs=logprobs_of(runner.logits(row), update.token, self.top_logprobs))

    def append(self, token: int, logprobs: Logprobs | None) -> Update:
        if self.constraint and (replacement := self.constraint.accept(token)) is not None:
            token = replacement
        self.tokens.append(token)
        self.drawn, self.has_begun = None, True
        stops = self._stops
        reason: FinishReason | None
        if token in self._end_ids:
            text, logprobs, reason = "", None, "stop"
        else:
            text = stops.push(self._decoder.push(token))
            reason = "length" if len(self.tokens) == self.max_length else None
        if reason and not stops.stopped:
            text += stops.push(self._decoder.flush()) + stops.flush()
        return Update(self, token, text, logprobs, "stop" if stops.stopped else reason)


def _chain_for(sampling: SamplingSettings, vocabulary: Vocabulary) -> Chain | None:
    if not sampling.needs_chain:
        return None
    return Chain(
        sampling, breakers_of(vocabulary, sampling.dry_sequence_breakers) if sampling.uses_dry else None
    )
