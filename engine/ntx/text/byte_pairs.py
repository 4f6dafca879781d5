"""Byte-level BPE, as GPT-2 introduced it, and the same merging over characters."""

import re
from collections.abc import Iterator

import tokenizers
from tokenizers import pre_tokenizers

from ntx.gguf.metadata import Metadata, damaged
from ntx.text.sentence_pieces import SPACE, SentencePieceEncoder
from ntx.text.tokenizer_kinds import find_pre_tokenizer

NFC_KEY = "tokenizer.ggml.normalizer.nfc"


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
_USUAL_SLICES = 16  # so many fit in the longest, where words end often enough
_UP_TO_LAST_WORD_END = re.compile(r".*[^\W_¹²³₁₂](?=[ \n,.，。])", re.DOTALL)  # Gemma has a token "²."


class BytePairEncoder:
    def __init__(self, metadata: Metadata, ids: dict[str, int]) -> None:
        family = find_pre_tokenizer(metadata)
        self.adds_bos = family.adds_bos
        whole_words = family.takes_whole_words(metadata.strings("tokenizer.ggml.tokens"))
        self._tokenizer = _merging(metadata, ids, ignore_merges=whole_words)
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


class CharacterPairEncoder(BytePairEncoder):
    """Its tokens are spelled as SentencePiece's are. A character without a token becomes its bytes."""

    def __init__(self, metadata: Metadata, ids: dict[str, int]) -> None:
        family = find_pre_tokenizer(metadata)
        self.adds_bos = family.adds_bos
        if not all(f"<0x{byte:02X}>" in ids for byte in range(256)):
            raise damaged(metadata.path, "its vocabulary lacks a token for each byte")
        self._tokenizer = _merging(metadata, ids, byte_fallback=True)
        self._tokenizer.normalizer = tokenizers.normalizers.Replace(" ", SPACE)
        self._tokenizer.pre_tokenizer = pre_tokenizers.Split(tokenizers.Regex(*family.patterns), "isolated")

    spelling_bytes = staticmethod(SentencePieceEncoder.spelling_bytes)


def _merging(metadata: Metadata, ids: dict[str, int], **options: bool) -> tokenizers.Tokenizer:
    # The library caches words for each thread, some 4 MiB of them, and keeps those when the model is gone.
    model = tokenizers.models.BPE(ids, _usable_merges(metadata, ids), cache_capacity=0, **options)
    return tokenizers.Tokenizer(model)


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


def _slices(text: str) -> Iterator[str]:
    """Cuts where every pre-tokenizer would, unless a whole slice has no such place."""
    start = 0
    while len(text) - start > (usual := _SLICE_LENGTH // _USUAL_SLICES):
        for length in (usual, _SLICE_LENGTH):
            if words := _UP_TO_LAST_WORD_END.match(text, start, start + length):
                break
        end = words.end() if words else start + _SLICE_LENGTH
        yield text[start:end]
        start = end
    yield text[start:]
