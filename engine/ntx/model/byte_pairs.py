"""Byte-level BPE, as GPT-2 introduced it, with each model family's way of splitting text first."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import tokenizers
from tokenizers import pre_tokenizers

from ntx.errors import ModelError
from ntx.model.metadata import Metadata, damaged

NFC_KEY = "tokenizer.ggml.normalizer.nfc"

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
DIGIT_PATTERN = r"\p{N}"
GPT2_PATTERN = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)|\s+"
_LLAMA3_PATTERN = rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_QWEN2_PATTERN = rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_GPT4O_WORD = rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTIONS}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTIONS}?"
_GPT4O_PATTERN = rf"{_GPT4O_WORD}|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n/]*|{_SPACES}"
_TEKKEN_PATTERN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_SPACES}"


@dataclass(frozen=True)
class PreTokenizer:
    names: tuple[str, ...]  # values of tokenizer.ggml.pre; the converter writes the first
    patterns: tuple[str, ...]  # each splits the pieces that the one before it left
    whole_words: bool = False  # a piece that is a token is taken without merging
    adds_bos: bool = False  # unless the file says otherwise


PRE_TOKENIZERS = (
    PreTokenizer(("llama-bpe", "llama3", "llama-v3"), (_LLAMA3_PATTERN,), whole_words=True, adds_bos=True),
    PreTokenizer(("smaug-bpe", "dbrx"), (_LLAMA3_PATTERN,)),
    PreTokenizer(("qwen2", "deepseek-r1-qwen"), (_QWEN2_PATTERN,)),
    PreTokenizer(("smollm", "starcoder", "refact"), (DIGIT_PATTERN, GPT2_PATTERN)),
    PreTokenizer(("tekken",), (_TEKKEN_PATTERN,), whole_words=True, adds_bos=True),
    PreTokenizer(("gpt-4o",), (_GPT4O_PATTERN,)),
    PreTokenizer(("gpt-2",), (GPT2_PATTERN,)),
)


def _byte_alphabet() -> str:
    """Bytes that print as themselves in Latin-1 keep their code; the others follow from U+0100."""
    stand_ins = iter(range(256, 512))
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    return "".join(chr(byte if byte in printable else next(stand_ins)) for byte in range(256))


BYTE_ALPHABET = _byte_alphabet()
_BYTE_OF = {letter: bytes([byte]) for byte, letter in enumerate(BYTE_ALPHABET)}

# The library needs some hundred bytes for each character, and its regex engine gives up on huge runs.
# A run that is cut is cut after whole tokens: three digits, or a power of two of letters or spaces.
_SLICE_LENGTH = 3 << 16
_UP_TO_LAST_WORD_END = re.compile(r".*[^\W_](?=[ \n,.，。])", re.DOTALL)


class BytePairEncoder:
    def __init__(self, metadata: Metadata, ids: dict[str, int]) -> None:
        family = _find_pre_tokenizer(metadata)
        self.adds_bos = family.adds_bos
        model = tokenizers.models.BPE(ids, _usable_merges(metadata, ids), ignore_merges=family.whole_words)
        self._tokenizer = tokenizers.Tokenizer(model)
        if metadata.get(NFC_KEY):  # not by unicodedata, which takes quadratic time over a run of accents
            self._tokenizer.normalizer = tokenizers.normalizers.NFC()
        splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in family.patterns]
        self._tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
        )

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for piece in _slices(text):
            ids += self._tokenizer.encode(piece, add_special_tokens=False).ids
        return ids

    @staticmethod
    def spelling_bytes(spelling: str) -> bytes:
        return b"".join([_BYTE_OF.get(letter) or letter.encode() for letter in spelling])


def _usable_merges(metadata: Metadata, ids: dict[str, int]) -> list[tuple[str, str]]:
    """A merge that makes no token can never be used, and the library refuses it."""
    listed = metadata.strings("tokenizer.ggml.merges")
    shared = {spelling: spelling for spelling in ids}  # half a million copies would raise the peak by 40 MB
    usable = [
        (shared[left], shared[right])
        for left, _, right in (merge.partition(" ") for merge in listed)
        if left in shared and right in shared and left + right in shared
    ]
    if listed and not usable:
        raise damaged(metadata.path, "its merges do not fit its vocabulary")
    return usable


def _find_pre_tokenizer(metadata: Metadata) -> PreTokenizer:
    name = metadata.text("tokenizer.ggml.pre", "default")
    for family in PRE_TOKENIZERS:
        if name in family.names:
            return family
    if name == "default":
        raise ModelError(
            f"{metadata.path} does not name its pre-tokenizer, so text would be split wrongly. "
            "Download a newer conversion of the model, or convert its safetensors with `ntx convert`."
        )
    known = ", ".join(family.names[0] for family in PRE_TOKENIZERS)
    raise ModelError(
        f"{metadata.path} has the unknown pre-tokenizer {name!r:.60}. Use a model with one of these: {known}."
    )


def _slices(text: str) -> Iterator[str]:
    """Cuts where every pre-tokenizer would, unless a whole slice has no such place."""
    start = 0
    while len(text) - start > _SLICE_LENGTH:
        words = _UP_TO_LAST_WORD_END.match(text, start, start + _SLICE_LENGTH)
        end = words.end() if words else start + _SLICE_LENGTH
        yield text[start:end]
        start = end
    yield text[start:]
