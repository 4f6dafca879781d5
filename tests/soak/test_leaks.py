"""A server opens a model anew when its file changes, and opens stored ones in turn. The old must go."""

import ctypes
import gc
import random
import string
import weakref

import pytest

from ntx.chat.custom_tools import as_function
from ntx.chat.dialect import Chat, Dialect
from ntx.decode.prompts import PromptEncoder
from ntx.gguf.file import GgufFile
from ntx.sizes import KIB
from ntx.text.byte_pairs import BYTE_ALPHABET
from ntx.text.sentence_pieces import SPACE
from ntx.text.tokenizer import Tokenizer
from ntx.text.unigrams import UNIGRAMS
from ntx.text.word_pieces import WORD_PIECES
from tests.support.small_gguf import TOKENS
from tests.support.synthetic import small_chat_model
from tests.support.vocabularies import vocabulary_gguf

LETTERS = [*TOKENS, SPACE, *string.ascii_lowercase]
VOCABULARIES = {
    "gpt2": {"tokens": list(BYTE_ALPHABET), "merges": ["a b"], "pre": "gpt-2"},
    "gemma4": {"tokens": LETTERS, "merges": ["a b"]},
    "llama": {"tokens": LETTERS},
    UNIGRAMS: {"tokens": LETTERS},
    WORD_PIECES: {"tokens": ["[CLS]", "[SEP]", "[UNK]", *LETTERS]},
}


def allocated_bytes():
    """By malloc, which the libraries in Rust use too. Unlike the resident size, it counts nothing freed."""
    mallinfo = ctypes.CDLL(None).mallinfo
    mallinfo.restype = type("Info", (ctypes.Structure,), {"_fields_": [("counts", ctypes.c_uint * 10)]})
    gc.collect()
    _, _, _, _, mapped, _, _, in_use, _, _ = mallinfo().counts
    return mapped + in_use


@pytest.mark.parametrize("kind", VOCABULARIES)
def test_a_tokenizer_leaves_none_of_its_words_behind(kind):
    keys = VOCABULARIES[kind] | {"model": kind, "token_type": None}
    keys["tokens"] = [*keys["tokens"], "ab"]
    keys["scores"] = [0.0] * len(keys["tokens"])
    metadata = vocabulary_gguf({f"tokenizer.ggml.{key}": value for key, value in keys.items()}).metadata
    dice = random.Random(0)
    text = "\n".join("".join(dice.choices(string.ascii_lowercase, k=8)) for _ in range(2000))
    assert len(Tokenizer(metadata).encode(text)) >= 2000
    before = allocated_bytes()
    for _ in range(3):
        Tokenizer(metadata).encode(text)
    assert allocated_bytes() - before < 200 * KIB


def test_no_grammar_keeps_its_tokenizer_alive(tmp_path):
    """Python's collector cannot see a cycle that leads through llguidance."""
    prompts = PromptEncoder(GgufFile.open(small_chat_model(tmp_path)))
    tools = [{"type": "function", "function": as_function("say", "", None)}]
    chat = Chat([{"role": "user", "content": "Hi"}], tools, tools, input_grammars={"say": ("regex", "a+")})
    dialect = Dialect(prompts)
    assert type(dialect.constraint(chat, dialect.prompt(chat, 1024))()).__name__ == "InputGate"
    tokenizer = weakref.ref(prompts.tokenizer)
    prompts.close()
    del prompts, dialect
    gc.collect()
    assert tokenizer() is None
