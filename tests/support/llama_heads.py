"""The logits of llama.cpp's graph for a drafting head, which none of its programs prints.

This calls libllama.so 1.0.0 as its llama.h declares it. It is a script, since llama.cpp may abort.
"""

import ctypes
import json
import sys
from ctypes import POINTER, byref, c_bool, c_char_p, c_float, c_int32, c_size_t, c_void_p

import numpy as np

_DECODE = _MTP_CONTEXT = 1


class _ModelSettings(ctypes.Structure):
    _fields_ = (("earlier", c_void_p * 9), ("earlier_flags", c_bool * 5), ("load_mtp", c_bool))


class _ContextSettings(ctypes.Structure):
    _fields_ = (
        ("tokens", c_int32),
        ("batches", c_int32 * 6),
        ("threads", c_int32 * 2),
        ("kind", c_int32),
        ("later", c_void_p * 64),  # with room to spare
    )


class _Rows(ctypes.Structure):
    _fields_ = (("data", POINTER(c_float)), ("count", c_size_t), ("width", c_size_t))


def draft_logits(library, model_path, head_path, tokens, known):
    """As its own drafter feeds the head: each token with the hidden state of the one before, first zeros."""

    def call(name, result, *arguments):
        function = getattr(library, f"llama_{name}")
        function.restype = result
        value = function(*arguments)
        assert result is not c_void_p or value, f"llama_{name} failed"
        return c_void_p(value) if result is c_void_p else value

    def open_context(path, kind):
        loading = call("model_default_params", _ModelSettings)
        settings = call("context_default_params", _ContextSettings)
        loading.load_mtp, settings.tokens, settings.threads[:], settings.kind = True, 256, (1, 1), kind
        model = call("model_load_from_file", c_void_p, c_char_p(path.encode()), loading)
        context = call("init_from_model", c_void_p, model, settings)
        call("set_embeddings_nextn", None, context, True, bool(kind))
        return model, context

    def run(context, position, before=None):
        """The token's hidden state."""
        batch = call("batch_ext_init", c_void_p, context)
        assert call("batch_ext_add_token", c_int32, batch, 0, tokens[position]) == 0
        assert call("batch_ext_set_pos", c_bool, batch, 0, byref(c_int32(position)))
        assert call("batch_ext_set_output_logits", c_bool, batch, 0, True)
        if before is not None:
            rows = _Rows(before.ctypes.data_as(POINTER(c_float)), 1, width)
            assert call("batch_ext_set_embd_state", c_bool, batch, 0, rows)
        assert call("process", c_int32, context, _DECODE, batch) == 0
        call("batch_ext_free", None, batch)
        return first_row("get_embeddings_nextn_ith", context, width)

    def first_row(name, context, size):
        return np.array(call(name, POINTER(c_float), context, 0)[:size], np.float32)

    call("backend_init", None)
    (_, trunk), (model, head) = open_context(model_path, 0), open_context(head_path, _MTP_CONTEXT)
    width = call("model_n_embd_out", c_int32, model)
    vocab_size = call("vocab_n_tokens", c_int32, call("model_get_vocab", c_void_p, model))
    hidden, logits = np.zeros(width, np.float32), []
    for position in range(len(tokens)):
        own = run(head, position, hidden)
        logits.append(first_row("get_logits_ith", head, vocab_size))
        hidden = run(trunk, position) if position < known else own
    return np.array(logits[known:])


if __name__ == "__main__":
    library, *arguments = json.loads(sys.argv[1])
    print(json.dumps(draft_logits(ctypes.CDLL(library), *arguments).tolist()))
