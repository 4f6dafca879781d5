"""Small random transformers models of each architecture, saved as real checkpoints are."""

import functools
import io
import json
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from tests.support.cache import cached_path, content_digest, converted, digest
from tests.support.role_tag_tokenizers import train_role_tag_tokenizer
from tests.support.texts import evaluation_text

VOCAB_SIZE = 768  # a little more than the tokenizers have, as in Qwen

_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
}
# A short original context, so that the scaling shows within a few dozen positions.
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_YARN_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 512}
_LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 10000.0, "factor": 4.0}
_MILLION_ROPE = {"rope_type": "default", "rope_theta": 1e6}
_GRANITE_SCALES = {
    "attention_multiplier": 0.08,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "logits_scaling": 1.5,
}

# name: model type, tokenizer, stored dtype, and what differs from _COMMON
FAMILIES = {
    "llama2": ("llama", "spm", "float16", {"num_key_value_heads": 4}),
    "llama2-linear-bias": (
        "llama",
        "spm",
        "float32",
        {"rope_parameters": _LINEAR_ROPE, "attention_bias": True},
    ),
    "llama3": (
        "llama",
        "llama3",
        "bfloat16",
        {"rope_parameters": _LLAMA3_ROPE, "hidden_size": 512, "num_key_value_heads": 1},
    ),
    "llama3.2": (
        "llama",
        "llama3",
        "bfloat16",
        {"rope_parameters": _LLAMA3_ROPE, "tie_word_embeddings": True},
    ),
    "mistral": ("mistral", "spm", "bfloat16", {"head_dim": 128, "sliding_window": 1024}),
    "qwen2": ("qwen2", "qwen2", "bfloat16", {"rope_parameters": _MILLION_ROPE, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", "qwen2", "bfloat16", {"rope_parameters": _MILLION_ROPE, "head_dim": 128}),
    "qwen3-yarn": ("qwen3", "qwen2", "bfloat16", {"rope_parameters": _YARN_ROPE, "head_dim": 64}),
    "mixtral": (
        "mixtral",
        "spm",
        "bfloat16",
        {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 256},
    ),
    "qwen3-moe": (
        "qwen3_moe",
        "qwen2",
        "bfloat16",
        {
            "num_experts": 12,
            "num_experts_per_tok": 4,
            "moe_intermediate_size": 128,
            "norm_topk_prob": True,
            "head_dim": 64,
        },
    ),
    "granite-moe": (
        "granitemoe",
        "llama3",
        "bfloat16",
        {
            "num_local_experts": 6,
            "num_experts_per_tok": 3,
            "intermediate_size": 128,
            "tie_word_embeddings": True,
            **_GRANITE_SCALES,
        },
    ),
    "gpt-oss": (
        "gpt_oss",
        "llama3",
        "bfloat16",
        {
            "num_local_experts": 6,
            "num_experts_per_tok": 3,
            "intermediate_size": 160,
            "head_dim": 64,
            "sliding_window": 24,
            "rope_parameters": _YARN_ROPE | {"truncate": False},
        },
    ),
}

_TEMPLATES = {
    "spm": "{{ bos_token }}{% for m in messages %}"
    "{{ '[INST] ' + m.content + ' [/INST]' if m.role != 'assistant' else ' ' + m.content + eos_token }}"
    "{% endfor %}",
    "llama3": "{{ bos_token }}{% for m in messages %}"
    "<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content | trim }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}",
    "qwen2": "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
    "smollm3": "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n{% endif %}{% endif %}",
    "glm4": "[gMASK]<sop>{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}",
    "flint": "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}",
}


@dataclass(frozen=True)
class TinyModel:
    family: str
    folder: Path

    def gguf(self, quant="f16"):
        """The model as ntx converts it. F16 holds its weights exactly."""
        return converted(self.folder, f"tiny-{self.family}", quant)

    @functools.cached_property
    def reference(self):
        import torch
        import transformers

        return transformers.AutoModelForCausalLM.from_pretrained(self.folder, dtype=torch.float32).eval()

    @functools.cached_property
    def reference_tokenizer(self):
        import transformers

        return transformers.AutoTokenizer.from_pretrained(self.folder)

    def logits(self, tokens):
        """transformers' float32 logits, as an array of (position, token). Their spread is about 2."""
        import torch

        with torch.no_grad():
            return self.reference(torch.tensor([list(tokens)])).logits[0].numpy()


@functools.cache
def tiny_model(family):
    build = functools.partial(save_checkpoint, *FAMILIES[family])
    return TinyModel(family, cached_path(f"tiny/{family}", checkpoint_digest(), build))


def checkpoint_digest():
    sources = (Path(__file__), Path(__file__).with_name("role_tag_tokenizers.py"))
    return digest(*map(content_digest, sources), version("transformers"), evaluation_text())


def save_checkpoint(model_type, tokenizer_kind, dtype, settings, folder):
    import torch
    import transformers

    folder.mkdir()
    tokenizer = (
        _train_sentence_piece(folder) if tokenizer_kind == "spm" else _train_byte_level(tokenizer_kind)
    )
    tokenizer.chat_template = _TEMPLATES[tokenizer_kind]
    tokenizer.save_pretrained(folder)

    named_ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.AutoConfig.for_model(
        model_type, **json.loads(json.dumps(_COMMON | named_ids | settings))
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    # transformers starts with zero biases, norms of one and flat attention, which would hide mistakes.
    random = torch.Generator().manual_seed(0)
    router_biases = [(name, buffer) for name, buffer in model.named_buffers() if "bias" in name]
    for name, weight in [*model.named_parameters(), *router_biases]:
        noise = torch.randn(weight.shape, generator=random)
        if "sinks" in name:
            value = 2 + noise
        elif "gate_up_proj_bias" in name:
            value = noise + 7 * (noise.abs() > 2) * noise.sign()  # a few reach gpt-oss's limit
        elif weight.ndim == 1 or "bias" in name:
            value = 0.3 * noise + ("norm" in name)
        else:
            gain = 2 if "embed" in name or "lm_head" in name else 1.3
            value = noise * gain / weight.shape[1 if model_type == "gpt_oss" else -1] ** 0.5
        weight.data.copy_(value.bfloat16().half().bfloat16())  # exact in both
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size="8MB")


def train_pieces(**options):
    """A SentencePiece model's bytes, and the vocabulary and merges that transformers makes of it."""
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(evaluation_text().splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=VOCAB_SIZE,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
        **options,
    )
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    vocab = {pieces.id_to_piece(token): token for token in range(VOCAB_SIZE)}
    halves = ((piece[:cut], piece[cut:]) for piece in vocab for cut in range(1, len(piece)))
    merges = [(left, right) for left, right in halves if left in vocab and right in vocab]
    return model.getvalue(), vocab, merges


def _train_sentence_piece(folder):
    import transformers

    model, vocab, merges = train_pieces(split_digits=True)
    (folder / "tokenizer.model").write_bytes(model)
    return transformers.LlamaTokenizer(vocab=vocab, merges=merges, add_bos_token=True)


def _train_byte_level(kind):
    import tokenizers
    import transformers
    from transformers.convert_slow_tokenizer import TikTokenConverter

    if kind in ("glm4", "flint"):
        return train_role_tag_tokenizer(kind, VOCAB_SIZE)

    steps = tokenizers.pre_tokenizers
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=kind != "qwen2"))
    llama3_split = steps.Split(tokenizers.Regex(TikTokenConverter().pattern), "isolated")
    backend.pre_tokenizer = steps.Sequence(
        [llama3_split, steps.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE - 16, initial_alphabet=steps.ByteLevel.alphabet(), show_progress=False
    )
    backend.train_from_iterator([evaluation_text()], trainer)
    if kind == "qwen2":
        trained = json.loads(backend.to_str())["model"]
        tokenizer = transformers.Qwen2Tokenizer(
            vocab=trained["vocab"], merges=list(map(tuple, trained["merges"]))
        )
        tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>"]})
        tokenizer.add_tokens(["<think>", "</think>"])
        return tokenizer
    if kind == "smollm3":
        backend.add_special_tokens(["<|finetune_right_pad_id|>", "<|im_start|>", "<|im_end|>"])
        backend.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
        return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>")
    backend.add_special_tokens(
        ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
    )
    bos = ("<|begin_of_text|>", backend.token_to_id("<|begin_of_text|>"))
    backend.post_processor = tokenizers.processors.TemplateProcessing(f"{bos[0]} $A", special_tokens=[bos])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=bos[0], eos_token="<|eot_id|>"
    )
