"""A Hugging Face tokenizer and its chat template, translated to GGUF's keys."""

import base64
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gguf import GGUFValue, GGUFValueType

from ntx.blocks.encoder import SEGMENTS_KEY
from ntx.convert.checkpoint_files import read_json
from ntx.convert.gguf_writer import Keys
from ntx.errors import ModelError
from ntx.files import read_text
from ntx.gguf.metadata import damaged
from ntx.text.chat_template import TEMPLATE_KEY
from ntx.text.sentence_pieces import BYTE_TOKEN, SPACE
from ntx.text.tokenizer import (
    ADD_EOS_KEY,
    END_IDS_KEY,
    NFC_KEY,
    PREPEND_SCHEME_KEY,
    SUPPRESSED_IDS_KEY,
    TokenType,
)
from ntx.text.tokenizer_kinds import (
    CHARACTER_PAIRS,
    DIGIT_PATTERN,
    GPT2_PATTERN,
    PRE_TOKENIZERS,
    PreTokenizer,
)
from ntx.text.unigrams import CHARACTER_MAP_KEY, UNIGRAMS
from ntx.text.word_pieces import CONTINUES, LOWERCASE_KEY, STRIP_ACCENTS_KEY, WORD_PIECES

# Checkpoints often leave such tokens unmarked, though their templates use them to delimit turns.
_LOOKS_LIKE_CONTROL = re.compile(r"<\|.+\|>|<｜.+｜>")
# Marked as special, though answers are parsed by their text. llama.cpp's converter unmarks the same.
_PARSED_MARKUP = (
    '<|"|>',
    *(f"<|{name}>" for name in ("channel", "tool_call", "tool_response")),
    *(f"<{name}|>" for name in ("channel", "tool_call", "tool_response")),
)

Json = dict[str, Any]


@dataclass
class _Vocabulary:
    keys: Keys
    tokens: dict[int, tuple[str, TokenType]]
    scores: dict[int, float] = field(default_factory=dict)


def vocabulary_keys(folder: Path, vocab_size: int, *, closes_texts: bool = False) -> Keys:
    """With `closes_texts`, they say which token the tokenizer puts after a text."""
    try:
        return _translate(folder, vocab_size, closes_texts)
    except (LookupError, TypeError, ValueError, AttributeError, StopIteration) as error:
        raise damaged(folder, f"its tokenizer files are not laid out as expected ({error!r:.80})") from error


def _translate(folder: Path, vocab_size: int, closes_texts: bool) -> Keys:
    definition = read_json(folder / "tokenizer.json")
    settings = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
    if _steps(definition.get("pre_tokenizer"), "ByteLevel"):
        vocabulary = _byte_level(folder, definition)
    elif _steps(definition.get("pre_tokenizer"), "BertPreTokenizer"):
        vocabulary = _word_pieces(definition, settings)
    elif definition.get("model", {}).get("type") == "Unigram":
        vocabulary = _unigrams(definition)
    elif _adds_no_space(definition) and not (folder / "tokenizer.model").exists():
        vocabulary = _character_pairs(definition["model"])
    else:
        vocabulary = _sentence_piece(folder, definition, settings)

    added = {int(token): entry for token, entry in settings.get("added_tokens_decoder", {}).items()}
    added |= {entry["id"]: entry for entry in definition.get("added_tokens", [])}
    for token, entry in added.items():
        if vocabulary.tokens.get(token, ("", None))[1] != TokenType.UNKNOWN:
            control = entry.get("special") or _LOOKS_LIKE_CONTROL.fullmatch(entry["content"])
            # Runs of spaces may be added tokens, and these are matched against the text as it is typed.
            spaces = _adds_no_space(definition) and not entry["content"].strip(SPACE)
            vocabulary.tokens[token] = (
                entry["content"].replace(SPACE, " ") if spaces else entry["content"],
                TokenType.CONTROL
                if control and entry["content"] not in _PARSED_MARKUP
                else TokenType.USER_DEFINED,
            )
    # The embedding may have rows that no token uses. A token without a row cannot be used.
    tokens = [
        vocabulary.tokens.get(token, (f"[PAD{token}]", TokenType.UNUSED)) for token in range(vocab_size)
    ]
    spellings = [spelling for spelling, _ in tokens]
    "".join(spellings).encode()  # raises unless every token is text
    keys = vocabulary.keys | {
        "tokenizer.ggml.tokens": spellings,
        "tokenizer.ggml.token_type": [int(token_type) for _, token_type in tokens],
        "tokenizer.ggml.add_bos_token": _adds_bos(definition, settings),
    }
    if vocabulary.scores:
        keys["tokenizer.ggml.scores"] = [vocabulary.scores.get(token, -1e9) for token in range(vocab_size)]
    keys |= _named_ids(folder, settings, spellings) | _chat_templates(folder, settings)
    return keys | _closing_keys(definition, spellings) if closes_texts else keys


def _steps(stage: Json | None, of_type: str | None = None) -> list[Json]:
    """The steps of one stage of tokenizer.json, whether it is a single step or a Sequence."""
    if stage is None:
        return []
    if stage["type"] != "Sequence":
        return [stage] if of_type in (None, stage["type"]) else []
    inner = next(value for value in stage.values() if isinstance(value, list))
    return [step for part in inner for step in _steps(part, of_type)]


def _byte_level(folder: Path, definition: Json) -> _Vocabulary:
    model = definition["model"]
    patterns = []
    for step in _steps(definition["pre_tokenizer"]):
        if step["type"] == "Split" and step["behavior"] == ("Removed" if step.get("invert") else "Isolated"):
            patterns.append(step["pattern"].get("Regex", "").replace("\r", r"\r").replace("\n", r"\n"))
        elif step["type"] == "Digits" and step["individual_digits"]:
            patterns.append(DIGIT_PATTERN)
        elif step["type"] == "ByteLevel" and not step["add_prefix_space"]:
            patterns += [GPT2_PATTERN] if step.get("use_regex", True) else []
        else:
            patterns.append(step["type"])
    normalizers = [step["type"] for step in _steps(definition.get("normalizer"))]
    families = [family for family in PRE_TOKENIZERS if list(family.patterns) == patterns]
    if not families or normalizers not in ([], ["NFC"]):
        known = ", ".join(family.names[0] for family in PRE_TOKENIZERS)
        raise ModelError(
            f"{folder / 'tokenizer.json'} has an unknown pre-tokenizer, so ntx would split text wrongly. "
            f"Use a model with one of these: {known}."
        )
    added = {entry["content"]: entry["id"] for entry in definition.get("added_tokens", [])}

    def fit(family: PreTokenizer) -> tuple[bool, ...]:
        has_speakers = bool(family.next_speakers) and all(name in added for name in family.next_speakers)
        merges_alike = family.takes_whole_words(added) == model.get("ignore_merges", False)
        return has_speakers or not family.next_speakers, merges_alike, has_speakers

    family = max(families, key=fit)
    keys: Keys = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": family.names[0],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in _merges(model)],
    }
    for name, speaker in zip(("eot", "eom"), family.next_speakers, strict=False):
        if speaker in added:  # llama.cpp knows these ends only by such keys
            keys[f"tokenizer.ggml.{name}_token_id"] = added[speaker]
    if normalizers:
        keys[NFC_KEY] = True
    return _Vocabulary(
        keys, {token: (spelling, TokenType.NORMAL) for spelling, token in model["vocab"].items()}
    )


def _word_pieces(definition: Json, settings: Json) -> _Vocabulary:
    model, (normalizer,) = definition["model"], _steps(definition["normalizer"], "BertNormalizer")
    if model["continuing_subword_prefix"] != CONTINUES or not normalizer["handle_chinese_chars"]:
        raise ValueError("it is an unusual WordPiece")
    lowercase = bool(settings.get("do_lower_case", normalizer["lowercase"]))
    strips = settings.get("strip_accents", normalizer["strip_accents"])
    keys: Keys = {
        "tokenizer.ggml.model": WORD_PIECES,
        "tokenizer.ggml.seperator_token_id": model["vocab"]["[SEP]"],  # as GGUF spells it
        "tokenizer.ggml.bos_token_id": model["vocab"]["[CLS]"],
        SEGMENTS_KEY: 2,
        LOWERCASE_KEY: lowercase,
        STRIP_ACCENTS_KEY: lowercase if strips is None else bool(strips),
    }
    tokens = {
        token: (
            piece.removeprefix(CONTINUES) if piece.startswith(CONTINUES) else SPACE + piece,
            TokenType.NORMAL,
        )
        for piece, token in model["vocab"].items()
    }
    return _Vocabulary(keys, tokens)


def _unigrams(definition: Json) -> _Vocabulary:
    model = definition["model"]
    if model.get("byte_fallback") or not _steps(definition["pre_tokenizer"], "Metaspace"):
        raise ValueError("it is an unusual unigram model")
    keys: Keys = {"tokenizer.ggml.model": UNIGRAMS, "tokenizer.ggml.add_space_prefix": True, SEGMENTS_KEY: 2}
    keys["tokenizer.ggml.remove_extra_whitespaces"] = True
    for step in _steps(definition["normalizer"]):
        if step["type"] == "Precompiled":
            stored = list(base64.b64decode(step["precompiled_charsmap"]))
            keys[CHARACTER_MAP_KEY] = GGUFValue(stored, GGUFValueType.ARRAY, GGUFValueType.UINT8)
        elif step["type"] not in ("Replace", "Strip"):  # which tidy spaces
            raise ValueError(f"it has the normalizer {step['type']}")
    pieces = dict(enumerate(model["vocab"]))
    return _Vocabulary(
        keys,
        {token: (piece, TokenType.NORMAL) for token, (piece, _) in pieces.items()},
        {token: float(score) for token, (_, score) in pieces.items()},
    )


def _closing_keys(definition: Json, spellings: list[str]) -> Keys:
    for step in _steps(definition.get("post_processor"), "TemplateProcessing"):
        if last := step["single"][-1].get("SpecialToken"):
            return {ADD_EOS_KEY: True, "tokenizer.ggml.eos_token_id": spellings.index(last["id"])}
    return {}


def _merges(model: Json) -> list[list[str]]:
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]


def _adds_no_space(definition: Json) -> bool:
    """Whether spaces only become SentencePiece's sign for them, with none put before the text."""
    steps = [*_steps(definition.get("normalizer")), *_steps(definition.get("pre_tokenizer"))]
    return [step["type"] for step in steps] in (["Replace"], ["Replace", "Split"])


def _character_pairs(model: Json) -> _Vocabulary:
    if not model["byte_fallback"]:
        raise ValueError("it has no tokens for bytes")
    keys: Keys = {
        "tokenizer.ggml.model": CHARACTER_PAIRS.names[0],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in _merges(model)],
        "tokenizer.ggml.add_space_prefix": False,
    }
    kinds = {True: TokenType.BYTE, False: TokenType.NORMAL}
    tokens = {
        token: (name, kinds[bool(BYTE_TOKEN.fullmatch(name))]) for name, token in model["vocab"].items()
    }
    return _Vocabulary(keys, tokens)


def _sentence_piece(folder: Path, definition: Json, settings: Json) -> _Vocabulary:
    metaspace = _steps(definition.get("pre_tokenizer"), "Metaspace")
    if metaspace:
        scheme = metaspace[0].get("prepend_scheme", "always")
        if scheme not in ("always", "first", "never"):
            raise ValueError(f"prepend_scheme is {scheme!r}")
    elif settings.get("add_prefix_space") is False or _adds_no_space(definition):
        scheme = "never"
    else:
        scheme = "first" if settings.get("legacy") is False else "always"
    keys: Keys = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.pre": "default",
        "tokenizer.ggml.add_space_prefix": scheme != "never",
        PREPEND_SCHEME_KEY: scheme,
    }
    vocabulary = _Vocabulary(keys, {})
    model = definition.get("model", {})
    if (folder / "tokenizer.model").exists():
        _load_sentence_piece_model(folder / "tokenizer.model", vocabulary)
    elif model.get("byte_fallback") and "merges" in model:
        for spelling, token in model["vocab"].items():
            token_type = TokenType.BYTE if BYTE_TOKEN.fullmatch(spelling) else TokenType.NORMAL
            vocabulary.tokens[token] = (
                spelling,
                TokenType.UNKNOWN if spelling == model["unk_token"] else token_type,
            )
        # The merges are listed best first, which gives back the order of the scores.
        for rank, pair in enumerate(_merges(model)):
            vocabulary.scores.setdefault(model["vocab"]["".join(pair)], -float(rank))
    else:
        raise ModelError(
            f"{folder} has no BPE tokenizer. Download the model's tokenizer.json or tokenizer.model into it."
        )
    return vocabulary


def _load_sentence_piece_model(path: Path, vocabulary: _Vocabulary) -> None:
    import sentencepiece

    try:
        pieces = sentencepiece.SentencePieceProcessor(model_file=str(path))
    except (RuntimeError, OSError) as error:
        raise damaged(path, "it is not a SentencePiece model (a Git LFS pointer, perhaps)") from error
    tests = {
        TokenType.UNKNOWN: pieces.is_unknown,
        TokenType.CONTROL: pieces.is_control,
        TokenType.UNUSED: pieces.is_unused,
        TokenType.BYTE: pieces.is_byte,
    }
    for token in range(pieces.get_piece_size()):
        token_type = next((kind for kind, test in tests.items() if test(token)), TokenType.NORMAL)
        vocabulary.tokens[token] = pieces.id_to_piece(token), token_type
        vocabulary.scores[token] = pieces.get_score(token)


def _adds_bos(definition: Json, settings: Json) -> bool:
    for step in _steps(definition.get("post_processor"), "TemplateProcessing"):
        return "SpecialToken" in step["single"][0]
    return bool(settings.get("add_bos_token", not definition))


def _named_ids(folder: Path, settings: Json, spellings: list[str]) -> Keys:
    config, generation = read_json(folder / "config.json"), read_json(folder / "generation_config.json")
    if isinstance(inner := config.get("text_config"), dict):
        config = inner | config

    def valid_ids(stated: object) -> list[int]:
        listed = stated if isinstance(stated, list) else [stated]
        return [token for token in listed if type(token) is int and 0 <= token < len(spellings)]

    keys: Keys = {}
    for name, gguf_name in (("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")):
        stated = settings.get(f"{name}_token")
        spelling = stated["content"] if isinstance(stated, dict) else stated
        found = (
            [spellings.index(spelling)]
            if spelling in spellings
            else valid_ids(config.get(f"{name}_token_id"))
        )
        if found:
            keys[f"tokenizer.ggml.{gguf_name}_token_id"] = found[0]
    if end_ids := valid_ids(generation.get("eos_token_id", config.get("eos_token_id"))):
        keys[END_IDS_KEY] = end_ids
    if suppressed := valid_ids(generation.get("suppress_tokens")):
        keys[SUPPRESSED_IDS_KEY] = suppressed
    return keys


def _chat_templates(folder: Path, settings: Json) -> Keys:
    if (folder / "chat_template.jinja").exists():
        return {TEMPLATE_KEY: read_text(folder / "chat_template.jinja")}
    stated = settings.get("chat_template") or []
    if isinstance(stated, str):
        return {TEMPLATE_KEY: stated}
    key_of = {"default": TEMPLATE_KEY, "tool_use": f"{TEMPLATE_KEY}.tool_use"}
    return {key_of[entry["name"]]: str(entry["template"]) for entry in stated if entry["name"] in key_of}
