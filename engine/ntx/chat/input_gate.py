"""Holds a custom tool's input to the tool's own grammar, within a call of any format.

That grammar cannot be a part of the call's: llguidance's lexer never goes back, so a rule for the rest of a
line would take the first byte of an escaped line break, or of the closing tag, and then refuse the second.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import llguidance
import numpy as np
from numpy.typing import NDArray

from ntx.chat.answer_parser import AnswerParser
from ntx.decode.errors import RequestError
from ntx.decode.request import Constraint
from ntx.text.tokenizer import Tokenizer

Flags = NDArray[np.bool_]  # one for each token

_OPENINGS = ('{"input": "', '{"input":"')  # as a parser gives them
_ESCAPES = {letter.encode(): json.loads(f'"\\{letter}"').encode() for letter in '"\\bfnrt'}
_NOT_IN_JSON = frozenset(b'"\\' + bytes(range(32)))
_BYTES_OF_UTF8 = frozenset(range(0xF5)) - {0xC0, 0xC1}
_END = 256  # of the small vocabulary, which has the bytes before it and the escaped tokens after


def _unescaped(spelling: bytes) -> tuple[bytes, bool] | None:
    """Its text in a JSON string, and whether it ends within an escape. None if it cannot be there."""
    text, rest = b"", iter(spelling)
    for byte in rest:
        if byte not in _NOT_IN_JSON:
            text += bytes([byte])
        elif byte == ord("\\") and (letter := next(rest, None)) is None:
            return text, True
        elif byte == ord("\\") and (escaped := _ESCAPES.get(bytes([letter or 0]))):
            text += escaped
        else:
            return None
    return text, False


def _meanings(spelling: bytes) -> list[bytes]:
    """One for each way to finish an escape that it has begun."""
    if not (read := _unescaped(spelling)):
        return []
    return [read[0] + character for character in _ESCAPES.values()] if read[1] else [read[0]]


@dataclass(frozen=True)
class _SmallVocabulary:
    """As llguidance wants it. That holds it unseen by Python's collector, so it must not lead back there."""

    tokens: list[bytes]
    bos_token_id, eos_token_id, special_token_ids = None, _END, (_END,)

    def __call__(self, text: bytes | str) -> list[int]:
        return list(text.encode() if isinstance(text, str) else text)


class InputTokens:
    """What a model's tokens mean inside a string. Those with escapes are a small vocabulary of their own."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.of_byte: dict[int, int] = {}
        self.plain, self.closing = np.zeros((2, tokenizer.vocab_size), np.bool_)
        escaped: list[tuple[int, bool, bytes]] = []  # a token, whether it follows a backslash, and its text
        for token in range(tokenizer.vocab_size):
            spelling = tokenizer.token_bytes(token)
            if len(spelling) == 1:
                self.of_byte[spelling[0]] = token
            self.plain[token] = bool(spelling) and _NOT_IN_JSON.isdisjoint(spelling)
            self.closing[token] = spelling.startswith(b'"')
            if b"\\" in spelling:
                escaped += [(token, False, text) for text in _meanings(spelling)]
            if spelling[:1] in _ESCAPES:
                escaped += [(token, True, text) for text in _meanings(b"\\" + spelling)]
        self.has_every_byte = self.of_byte.keys() >= _BYTES_OF_UTF8
        self.escaped = np.array([token for token, _, _ in escaped], np.intp)
        self.in_escape = np.array([in_escape for _, in_escape, _ in escaped], np.bool_)
        self.tokens = [*(bytes([byte]) for byte in range(_END)), b"<end>", *(text for _, _, text in escaped)]
        self.vocabulary = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_SmallVocabulary(self.tokens)))


def input_lark(rule: str) -> str:
    """Without forcing, since the text that the grammar forces may have to be spelled with escapes."""
    return f'%llguidance {{"no_forcing": true}}\nstart: {rule}'


@dataclass(frozen=True)
class CompiledInput:
    lark: str
    matcher: Callable[[], Constraint]  # over the model's vocabulary


@dataclass(frozen=True)
class InputRules:
    calls: Callable[[], Constraint]
    parser: Callable[[], AnswerParser]
    grammars: Mapping[str, CompiledInput]  # by the tool's name
    tokens: InputTokens
    string_end: str  # the tag after a string without escapes, or nothing in JSON


def _flags(mask: NDArray[np.uint32] | bytes | None, count: int) -> Flags:
    if mask is None:
        return np.ones(count, np.bool_)
    return np.unpackbits(np.frombuffer(mask, np.uint8), count=count, bitorder="little").astype(np.bool_)


class _Input:
    """One input. Two matchers follow its text: one knows the model's tokens, and one those with escapes."""

    def __init__(self, grammar: CompiledInput, tokens: InputTokens) -> None:
        self._tokens = tokens
        self._plain = grammar.matcher()
        self._escaped = llguidance.LLMatcher(tokens.vocabulary, grammar.lark, log_level=0)
        self.ended = self.broken = False

    def _text_flags(self) -> Flags:
        flags = _flags(self._plain.allowed(), self._tokens.tokenizer.vocab_size)
        flags[list(self._tokens.tokenizer.end_ids)] = False
        return flags

    def _write(self, text: bytes) -> None:
        self._escaped.consume_tokens(list(text))
        for byte in text:
            self._plain.accept(self._tokens.of_byte[byte])


class _JsonInput(_Input):
    _in_escape = False

    def allowed(self) -> Flags:
        tokens, small = self._tokens, _flags(self._escaped.compute_bitmask(), len(self._tokens.tokens))
        flags = np.zeros_like(tokens.plain) if self._in_escape else self._text_flags() & tokens.plain
        flags[tokens.escaped[small[_END + 1 :] & (tokens.in_escape == self._in_escape)]] = True
        return flags | tokens.closing if small[_END] and not self._in_escape else flags

    def accept(self, spelling: bytes) -> None:
        if read := _unescaped(b"\\" + spelling if self._in_escape else spelling):
            self._write(read[0])
            self._in_escape = read[1]
        self.ended = not read


class _BareInput(_Input):
    """The start of the closing tag may be text too, until more has come."""

    def __init__(self, grammar: CompiledInput, tokens: InputTokens, end: bytes) -> None:
        super().__init__(grammar, tokens)
        self._end = end
        self._is_text = True
        self._tail = b""
        self._rests: list[bytes] = []  # of the tag, for each place where it may rightly have begun

    def allowed(self) -> Flags:
        flags = self._text_flags() if self._is_text else np.zeros_like(self._tokens.plain)
        for size in range(len(self._end)):
            if self._tail.endswith(self._end[:size]) and len(last := self._encode(self._end[size:])) == 1:
                flags[last] = False  # it would end the string early
        for rest in self._endings():
            flags[self._encode(rest)[:1]] = True
        return flags

    def accept(self, spelling: bytes) -> None:
        self._rests = [rest[len(spelling) :] for rest in self._endings() if rest.startswith(spelling)]
        self._is_text = self._is_text and self._escaped.validate_tokens(list(spelling)) == len(spelling)
        if self._is_text:
            self._write(spelling)
        self.ended = self._end in self._tail + spelling
        self.broken = self.ended and b"" not in self._rests
        self._tail = (self._tail + spelling)[1 - len(self._end) :]

    def _endings(self) -> list[bytes]:
        return [*self._rests, self._end] if self._is_text and self._escaped.is_accepting() else self._rests

    def _encode(self, text: bytes) -> list[int]:
        return self._tokens.tokenizer.encode_answer(text.decode(errors="ignore"))


class InputGate:
    """Implements Constraint."""

    def __init__(self, rules: InputRules) -> None:
        self._rules, self._tokenizer = rules, rules.tokens.tokenizer
        self._calls, self._parser, self._decoder = (
            rules.calls(),
            rules.parser(),
            self._tokenizer.stream_decoder(),
        )
        self._grammar: CompiledInput | None = None  # of the present call, until its input begins
        self._arguments = ""
        self._input: _JsonInput | _BareInput | None = None
        self._forced: list[int] = []
        self._broken = False

    def allowed(self) -> NDArray[np.uint32] | None:
        if not (self._input or self._forced):
            return self._calls.allowed()
        flags = np.zeros(-(-self._tokenizer.vocab_size // 32) * 32, np.bool_)
        flags[self._forced[:1]] = True
        if self._input and not self._forced:
            own = self._input.allowed()
            flags[: len(own)] = own & _flags(self._calls.allowed(), len(own))
        if not flags.any():
            self._input, self._broken = None, True
            return self._calls.allowed()
        return np.packbits(flags, bitorder="little").view(np.uint32)

    def accept(self, token: int) -> int | None:
        if not self._forced:
            self._follow(token)
        taken = self._forced.pop(0) if self._forced else token
        self._calls.accept(taken)
        return None if taken == token else taken

    @property
    def failure(self) -> RequestError | None:
        message = "A custom tool's input could not be held to its grammar in this model's format for calls."
        return RequestError(message, "tools") if self._broken else self._calls.failure

    def _follow(self, token: int) -> None:
        spelling = self._tokenizer.token_bytes(token)
        if self._input:
            self._input.accept(spelling)
            self._broken |= self._input.broken
            self._input = None if self._input.ended else self._input
        text = self._decoder.push(token)
        for length, character in enumerate(text, 1):
            for kind, piece in self._parser.push(character):
                if kind == "call":
                    self._grammar, self._arguments = self._rules.grammars.get(piece), ""
                elif kind == "arguments" and self._grammar:
                    self._arguments += piece
            if self._grammar and self._arguments in _OPENINGS:
                self._begin(self._grammar)
                if text[:length].encode() != spelling:  # the token runs on, where nothing has held it
                    self._forced = self._tokenizer.encode_answer(text[:length])
                return

    def _begin(self, grammar: CompiledInput) -> None:
        tokens, end = self._rules.tokens, self._rules.string_end.encode()
        self._input = _BareInput(grammar, tokens, end) if end else _JsonInput(grammar, tokens)
        self._grammar = None
