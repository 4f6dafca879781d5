"""Small random models that embed or rerank, with what transformers makes of a few texts."""

import functools
import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tests.support.cache import cached_path, content_digest, converted, digest
from tests.support.llama_converter import converted_by_llama_cpp
from tests.support.texts import evaluation_text
from tests.support.tiny_models import VOCAB_SIZE, checkpoint_digest, save_checkpoint

CONTEXT = 128
_WORDS = evaluation_text().split()
# The first three begin alike, for longer than a page of the KV cache.
TEXTS = [*(" ".join(_WORDS[:count]) for count in (30, 24, 36)), "The", "Crème BRÛLÉE, 你好!"]
QUERY = "What is {document} for?"

_ENCODER = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "max_position_embeddings": CONTEXT,
}
# What llama.cpp's converter reads of the first published form of nomic-embed-text's config.
_NOMIC = {
    "n_positions": 8192,
    "activation_function": "swiglu",
    "rotary_emb_fraction": 1.0,
    "rotary_emb_scale_base": None,
    **dict.fromkeys(
        ("causal", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "prenorm", "rotary_emb_interleaved"),
        False,
    ),
}
# name: class, what differs from _ENCODER, and the pooling
_ENCODERS = {
    "bert": ("BertModel", {"num_attention_heads": 4}, "mean_tokens"),
    "bert-cased": ("BertModel", {"num_attention_heads": 2}, "cls_token"),
    "bert-reranker": ("BertForSequenceClassification", {"num_attention_heads": 4, "num_labels": 1}, None),
    "nomic-bert": ("NomicBertModel", {"num_attention_heads": 2}, "mean_tokens"),
}


@dataclass(frozen=True)
class PoolingModel:
    name: str
    folder: Path

    def gguf(self, converter="ntx"):
        if converter == "ntx":
            return converted(self.folder, f"tiny-{self.name}", "f16")
        return converted_by_llama_cpp(self.folder, "qwen2" if "qwen" in self.name else "bert-bge")

    @property
    def expected(self):
        """For each of TEXTS, its vector as it is pooled, or its logit as an answer to QUERY."""
        return np.array(json.loads((self.folder / "expected.json").read_text()), np.float32)


@functools.cache
def pooling_model(name):
    build = _save_encoder if name in _ENCODERS else _save_decoder
    key = digest(content_digest(Path(__file__)), checkpoint_digest())
    return PoolingModel(name, cached_path(f"tiny/{name}", key, functools.partial(build, name)))


def _word_pieces(lowercase):
    """Every letter, then the commonest words and endings. A trainer would number them anew in each run."""
    import tokenizers

    text = tokenizers.normalizers.BertNormalizer(lowercase=lowercase).normalize_str(
        " ".join([*_WORDS, *TEXTS])
    )
    words = [word for word, _ in tokenizers.pre_tokenizers.BertPreTokenizer().pre_tokenize_str(text)]
    letters = [mark + letter for letter in sorted(set("".join(words))) for mark in ("", "##")]
    counts = Counter(piece for word in words for piece in (word[:6], "##" + word[6:]) if piece != "##")
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *dict(counts.most_common())]
    return dict(zip(dict.fromkeys(pieces), range(VOCAB_SIZE), strict=False))


def _save_encoder(name, folder):
    import torch
    import transformers

    kind, settings, pooling = _ENCODERS[name]
    lowercase = "cased" not in name
    tokenizer = transformers.BertTokenizer(vocab=_word_pieces(lowercase), do_lower_case=lowercase)
    model_class = getattr(transformers, kind)
    model = model_class(model_class.config_class(**_ENCODER | settings)).eval()
    # transformers starts with zero biases, norms of one and flat attention, which would hide mistakes.
    random = torch.Generator().manual_seed(0)
    for title, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=random)
        is_factor = "norm.weight" in title.lower()
        weight.data.copy_(
            (0.3 * noise + is_factor if weight.ndim == 1 else noise / weight.shape[1] ** 0.5).half()
        )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if name == "nomic-bert":
        edit_json(folder / "config.json", **_NOMIC)

    def result(text):
        output = model(**tokenizer(*[QUERY] * (not pooling), text, return_tensors="pt"))
        rows = output.last_hidden_state[0] if pooling else output.logits[0]
        return (rows.mean(0) if pooling == "mean_tokens" else rows[0]).tolist()

    _finish(folder, result, pooling, normalises="cased" not in name)


def _save_decoder(name, folder):
    import gguf
    import tokenizers
    import torch
    import transformers

    save_checkpoint("qwen3", "qwen2", "float32", {"head_dim": 64, "num_hidden_layers": 2}, folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).eval()
    if name == "qwen3-reranker":
        tokenizer.add_tokens(["yes", "no"])
        tokenizer.save_pretrained(folder)
        (folder / "README.md").write_text("# Qwen3-Reranker")  # by which llama.cpp's converter knows one
        fields = gguf.GGUFReader(converted_by_llama_cpp(folder, "qwen2")).fields
        template = fields["tokenizer.chat_template.rerank"].contents()
        yes, no = tokenizer.convert_tokens_to_ids(["yes", "no"])

        def score(text):
            prompt = template.format(query=QUERY, document=text)
            logits = model(**tokenizer(prompt, return_tensors="pt")).logits[0, -1]
            return (logits[yes] - logits[no]).item()

        return _finish(folder, score, None)

    # As in Qwen3-Embedding: no head, and another token after each text than the one that ends a turn.
    for shard in folder.glob("model*.safetensors*"):
        shard.unlink()
    model.model.save_pretrained(folder)
    edit_json(folder / "config.json", architectures=["Qwen3ForCausalLM"])
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    end = "<|endoftext|>", backend.token_to_id("<|endoftext|>")
    backend.post_processor = tokenizers.processors.TemplateProcessing(f"$A {end[0]}", special_tokens=[end])
    backend.save(str(folder / "tokenizer.json"))

    def vector(text):
        return model.model(torch.tensor([backend.encode(text).ids])).last_hidden_state[0, -1].tolist()

    return _finish(folder, vector, "lasttoken")


def _finish(folder, result, pooling, normalises=True):
    (folder / "expected.json").write_text(json.dumps(list(map(result, TEXTS))))
    if pooling:
        modules = [
            ("Transformer", ""),
            ("Pooling", "1_Pooling"),
            *[("Normalize", "2_Normalize")] * normalises,
        ]
        listed = [{"type": f"sentence_transformers.models.{kind}", "path": at} for kind, at in modules]
        (folder / "modules.json").write_text(json.dumps(listed))
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling/config.json").write_text(json.dumps({f"pooling_mode_{pooling}": True}))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))
