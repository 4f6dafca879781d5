"""Text to token ids and back, with the vocabulary of a GGUF file."""

from __future__ import annotations

import codecs
import ctypes
import enum
import itertools
import re
import string
from array import array
from collections.abc import Iterable, Iterator

from ntx.blocks.pooling import POOLING_KEY
from ntx.errors import UsageError
from ntx.families.description import find_family
from ntx.families.ollama_files import adopt
from ntx.gguf.file import GgufFile
from ntx.gguf.metadata import Metadata, damaged
from ntx.text.bracket_markers import BracketDecoder, find_bracket_markers
from ntx.text.byte_pairs import NFC_KEY as NFC_KEY
from ntx.text.byte_pairs import BytePairEncoder, CharacterPairEncoder
from ntx.text.harmony import HarmonyDecoder, find_markers
from ntx.text.sentence_pieces import SentencePieceEncoder
from ntx.text.tokenizer_kinds import find_pre_tokenizer, tokenizer_kind
from ntx.text.unigrams import UNIGRAMS, UnigramEncoder
from ntx.text.word_pieces import WORD_PIECES, WordPieceEncoder

ADD_EOS_KEY = "tokenizer.ggml.add_eos_token"
PREPEND_SCHEME_KEY = "tokenizer.ggml.metaspace.prepend_scheme"
END_IDS_KEY = "tokenizer.ntx.end_token_ids"  # GGUF has room for three; a generation_config.json may list more
SUPPRESSED_IDS_KEY = "tokenizer.ggml.suppress_tokens"

# Files name one end token, and often not the one that their chat template ends a turn with.
_END_SPELLINGS = (
    "</s>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<EOT>",
    "<｜end▁of▁sentence｜>",
    "<|fim_pad|>",
    "<|repo_name|>",
    "<|file_sep|>",
)
# A vocabulary may mark these as control tokens, which have no text and cannot be typed. But answers are
# parsed by their tags, and users type the switch.
_MARKUP = re.compile("</?(?:think|tool_call|arg_key|arg_value)>|/nothink")
_Encoder = BytePairEncoder | SentencePieceEncoder | UnigramEncoder | WordPieceEncoder
_ENCODERS: dict[str, type[_Encoder]] = {
    "gpt2": BytePairEncoder,
    "llama": SentencePieceEncoder,
    UNIGRAMS: UnigramEncoder,
    WORD_PIECES: WordPieceEncoder,
}
# In the SentencePiece vocabulary that has this token, the added ones swallow the white space after them.
_SWALLOWING_MARK, _NEVER_SWALLOWING = "<|placeholder1|>", ("<unk>", "<s>", "<|endoftext|>")
_SHARED_PREFIX_LENGTH = 32
_SURROGATE = re.compile("[\ud800-\udfff]")


class TokenType(enum.IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the spellings at the leftmost place; with none, it matches nowhere."""
    return re.compile(_alternatives(sorted(filter(None, spellings)), _SHARED_PREFIX_LENGTH) or "(?!)")


def _alternatives(spellings: list[str], depth: int) -> str:
    """Shares prefixes, or each `[` of a text would be tried against Mistral's hundreds of control tokens."""
    if depth == 0 or len(spellings) == 1:
        return "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
    branches = [
        f"{re.escape(initial)}(?:{_alternatives([spelling[1:] for spelling in group], depth - 1)})"
        for initial, group in itertools.groupby(spellings, key=lambda spelling: spelling[:1])
    ]
    return "|".join(reversed(branches))  # a spelling that has ended sorts first, and must be tried last


class Tokenizer:
    def __init__(self, metadata: Metadata) -> None:
        kind = tokenizer_kind(metadata)
        encoder_class = _ENCODERS.get(kind, CharacterPairEncoder)
        spellings = list(metadata.strings("tokenizer.ggml.tokens"))
        self.vocab_size = len(spellings)
        self.harmony = find_markers(spellings)
        family = find_pre_tokenizer(metadata) if kind not in ("llama", UNIGRAMS, WORD_PIECES) else None
        self._next_speakers = family.next_speakers if family else ()
        self._has_tags = bool(family and family.tags)
        self._control_ids: dict[str, int] = {}
        self._user_defined_ids: dict[str, int] = {}
        self._encoder = encoder_class(metadata, self._index(metadata, spellings, encoder_class))
        self.brackets = find_bracket_markers(self._control_ids)

        sentence_piece = kind == "llama"
        self.bos_id = self._named_id(metadata, "bos", 1 if sentence_piece else None)
        self.eos_id = self._named_id(metadata, "eos", 2 if sentence_piece else None)
        self.adds_bos = bool(metadata.get("tokenizer.ggml.add_bos_token", self._encoder.adds_bos))
        pools = metadata.get(f"{metadata.get('general.architecture')}.{POOLING_KEY}")
        self.closing_id = self.eos_id if pools and metadata.get(ADD_EOS_KEY) else None  # of an embedded text
        self.marks_between_texts = 1  # closing ones, in an encoder's pair
        if isinstance(self._encoder, UnigramEncoder | WordPieceEncoder):
            self.marks_between_texts = self._encoder.marks_between_texts
            self.adds_bos, self.bos_id, self.closing_id = (
                True,
                self._encoder.opening_id,
                self._encoder.closing_id,
            )
        self._special_ids = self._user_defined_ids | self._control_ids
        self.end_ids = self._find_end_ids(metadata)
        self.suppressed_ids = frozenset(self._listed_ids(metadata, SUPPRESSED_IDS_KEY))  # no answer has them
        if len(self.suppressed_ids) == self.vocab_size > 0:
            raise damaged(metadata.path, f"{SUPPRESSED_IDS_KEY} lists every token")
        named = {name: self._named_id(metadata, name, None) for name in ("unknown", "padding")}
        variables = {"bos": self.bos_id, "eos": self.eos_id, "unk": named["unknown"], "pad": named["padding"]}
        # What chat templates know as bos_token, eos_token and so on.
        self.named_tokens = {
            f"{name}_token": spellings[token] for name, token in variables.items() if token is not None
        }

        self._adds_space = sentence_piece and bool(metadata.get("tokenizer.ggml.add_space_prefix", True))
        self._space_after_special = metadata.text(PREPEND_SCHEME_KEY, "always") == "always"
        self._swallowing: set[int] = set()
        if sentence_piece and _SWALLOWING_MARK in self._special_ids:
            self._swallowing = {at for name, at in self._special_ids.items() if name not in _NEVER_SWALLOWING}
        self._any_special = any_of(self._special_ids)
        self._any_user_defined = any_of(self._user_defined_ids)
        self._shown: dict[int, bytes] = {}
        self._any_with_text = self._any_user_defined

    @classmethod
    def from_gguf(cls, gguf: GgufFile) -> Tokenizer:
        adopt(gguf)
        if "tokenizer.ggml.model" not in gguf.metadata:
            find_family(gguf)  # which names an adapter or a projector for what it is
        tokenizer = cls(gguf.metadata)
        _release_free_memory()
        return tokenizer

    @property
    def control_spellings(self) -> Iterable[str]:
        return self._control_ids.keys()

    def show(self, spellings: Iterable[str]) -> None:
        """Gives these control tokens their text, for answers that are parsed by them. None can be typed."""
        tokens = {self._control_ids[spelling]: spelling.encode() for spelling in spellings}
        self._shown |= {token: text for token, text in tokens.items() if token not in self.end_ids}
        self._any_with_text = any_of([*self._user_defined_ids, *map(bytes.decode, self._shown.values())])

    def encode_answer(self, text: str, *, parse_special: bool = False) -> list[int]:
        """As the model would write it within an answer: with the shown tokens, and with no space added."""
        fragments = self._split(text, self._any_special if parse_special else self._any_with_text)
        return [
            token for at in fragments for token in ([at] if isinstance(at, int) else self._encode_text(at))
        ]

    def encode(self, text: str, *, add_bos: bool = False, parse_special: bool = False) -> list[int]:
        """With `parse_special`, the spelling of a control token becomes that token; otherwise it is text."""
        ids: list[int] = []
        for fragment in self.split(text, parse_special=parse_special):
            if isinstance(fragment, int):
                ids.append(fragment)
            elif fragment := self._after(ids, fragment):
                ids += self._encode_text(" " + fragment if self._adds_space else fragment)
        return self._with_bos(ids) if add_bos else ids

    def encode_chat(self, fragments: Iterable[str | int]) -> list[int]:
        """Like `encode`, but spaces follow transformers, for which chat templates are written."""
        ids: list[int] = []
        for fragment in fragments:
            if isinstance(fragment, int):
                ids.append(fragment)
            elif (fragment := self._after(ids, fragment)) or not self._swallowing:
                spaced = self._adds_space and (self._space_after_special or not ids)
                ids += self._encode_text(" " + fragment.removeprefix(" ") if spaced else fragment)
        return self._with_bos(ids)

    def split(self, text: str, *, parse_special: bool) -> Iterator[str | int]:
        """The ids of the tokens that are matched whole, and the text between them."""
        return self._split(text, self._any_special if parse_special else self._any_user_defined)

    def _split(self, text: str, whole: re.Pattern[str]) -> Iterator[str | int]:
        start = 0
        for match in whole.finditer(text):
            if match.start() > start:
                yield text[start : match.start()]
            yield self._special_ids[match[0]]
            start = match.end()
        if start < len(text):
            yield text[start:]

    def token_bytes(self, token: int) -> bytes:
        """Empty for a control token that is not shown. Not always whole characters."""
        if not 0 <= token < self.vocab_size:
            raise UsageError(
                f"There is no token {token}: this model's ids go from 0 to {self.vocab_size - 1}."
            )
        return self._bytes[self._offsets[token] : self._offsets[token + 1]] or self._shown.get(token, b"")

    def decode(self, ids: Iterable[int]) -> str:
        """The text as a continuation: SentencePiece's leading space is kept."""
        return b"".join(map(self.token_bytes, ids)).decode(errors="replace")

    def stream_decoder(self) -> StreamDecoder | HarmonyDecoder | BracketDecoder:
        if self.brackets:
            return BracketDecoder(self.brackets, StreamDecoder(self))
        return HarmonyDecoder(self.harmony, StreamDecoder(self)) if self.harmony else StreamDecoder(self)

    def _index(self, metadata: Metadata, spellings: list[str], encoder: type[_Encoder]) -> dict[str, int]:
        """Sorts the tokens by type and packs their bytes. Returns those that merging may produce."""
        types: Iterable[int] = [TokenType.NORMAL] * len(spellings)
        if "tokenizer.ggml.token_type" in metadata:
            types = metadata.numbers("tokenizer.ggml.token_type", len(spellings))
        ordinary_ids = {}
        packed = bytearray()
        self._offsets = array("I", [0])
        control_types = (TokenType.CONTROL, TokenType.UNKNOWN)
        for token, (spelling, token_type) in enumerate(zip(spellings, types, strict=True)):
            # Some converters leave end tokens unmarked. An unmarked </s> is the HTML tag.
            unmarked = (spelling in _END_SPELLINGS and spelling != "</s>") or token in (self.harmony or ())
            markup = token_type == TokenType.CONTROL and self._has_tags and _MARKUP.fullmatch(spelling)
            if (token_type in control_types and not markup) or unmarked:
                self._control_ids[spelling] = token
            elif token_type == TokenType.USER_DEFINED or markup:
                self._user_defined_ids[spelling] = token
                packed += spelling.encode()
            elif token_type != TokenType.UNUSED:
                ordinary_ids[spelling] = token
                packed += encoder.spelling_bytes(spelling)
            self._offsets.append(len(packed))
        self._bytes = bytes(packed)
        return ordinary_ids

    def _named_id(self, metadata: Metadata, name: str, default: int | None) -> int | None:
        token = metadata.get(f"tokenizer.ggml.{name}_token_id", default)
        # Files say "none" with -1, signed or not.
        return token if type(token) is int and 0 <= token < self.vocab_size else None

    def _listed_ids(self, metadata: Metadata, key: str) -> list[int]:
        listed = metadata.get(key, array("i"))
        if not isinstance(listed, array) or listed.typecode != "i":
            raise damaged(metadata.path, f"{key} is not a list of token ids")
        return [token for token in listed if 0 <= token < self.vocab_size]

    def _find_end_ids(self, metadata: Metadata) -> frozenset[int]:
        named = [self.eos_id, self._named_id(metadata, "eot", None), self._named_id(metadata, "eom", None)]
        spelled = [
            *map(self._control_ids.get, _END_SPELLINGS),
            *map(self._special_ids.get, self._next_speakers),
        ]
        stated = self._listed_ids(metadata, END_IDS_KEY)
        found = frozenset(token for token in (*stated, *named, *spelled) if token is not None)
        ids = self._control_ids
        if {"<|calls|>", "<|flush|>", "<|end|>"} <= ids.keys():  # the last ends only a message
            return found - {ids["<|end|>"]} | {ids["<|calls|>"], ids["<|flush|>"]}
        return (
            found - {self.harmony.end} | {self.harmony.call, self.harmony.return_} if self.harmony else found
        )

    def _after(self, ids: list[int], text: str) -> str:
        return text.lstrip(string.whitespace) if ids and ids[-1] in self._swallowing else text

    def _encode_text(self, text: str) -> list[int]:
        return self._encoder.encode(_SURROGATE.sub("\ufffd", text))

    def _with_bos(self, ids: list[int]) -> list[int]:
        if self.adds_bos and self.bos_id is not None and ids[:1] != [self.bos_id]:
            return [self.bos_id, *ids]
        return ids


class StreamDecoder:
    """Holds back the first bytes of a character until the token with its last ones arrives."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token: int) -> str:
        return self._utf8.decode(self._tokenizer.token_bytes(token))

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)


def _release_free_memory() -> None:
    """Building a large vocabulary frees tens of megabytes that glibc would keep, inside the RAM budget."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim is not None:
        trim(0)
