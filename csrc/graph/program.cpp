#include "graph/program.h"

namespace ntx {

ActivationLayout::ActivationLayout(const Dimensions& dims) {
  const auto floats = [](int rows, int width) { return round_up(size_t(rows) * width, 64); };
  logits = residual + floats(dims.max_rows, dims.width);
  staging = logits + floats(dims.max_logit_rows, dims.vocab_size);
  qkv = gate = staging + (KvStore{dims}.plain() ? 0 : dims.cache_halves());
  attended = qkv + floats(dims.max_rows, dims.qkv_width());
  const int places = dims.max_rows * dims.active_experts, hidden_rows = greater(places, dims.max_rows);
  up = gate + floats(hidden_rows, dims.ffn_width);
  expert_outputs =
      greater(attended + floats(dims.max_rows, dims.query_width()), up + floats(hidden_rows, dims.ffn_width));
  router_logits = expert_outputs + floats(places, dims.width);
  routes = router_logits + kMaxRouters * floats(dims.max_rows, dims.experts);
  end = routes + floats(places, (sizeof(Choice) + sizeof(int)) / sizeof(float));
}

Program::Program(const ModelLayout& layout, const Weights& weights, float* activations,
                 const KvStore& kv_store, float cpu_share) {
  const Dimensions& dims = layout.dims;
  const ActivationLayout offsets(dims);
  float *residual = activations + offsets.residual, *attended = activations + offsets.attended;
  float *query = activations + offsets.qkv, *key = query + dims.query_width(), *value = key + dims.kv_width();
  float *gate = activations + offsets.gate, *up = activations + offsets.up;
  const Input stream{.values = residual, .width = dims.width};

  uint16_t* kv_cache = reinterpret_cast<uint16_t*>(
      kv_store.plain() ? kv_store.device : reinterpret_cast<uint8_t*>(activations + offsets.staging));

  Schedule schedule(layout, weights, cpu_share);
  for (const LayerLayout& at : layout.layers) {
    Layer& layer = layers.emplace_back();
    layer.qkv = schedule.add("query, key, value", stream, at.attention_norm,
                             {{at.query, query, dims.qkv_width(), at.query_bias},
                              {at.key, key, dims.qkv_width(), at.key_bias},
                              {at.value, value, dims.qkv_width(), at.value_bias}});
    layer.attention = {.qkv = query,
                       .query_norm = weights.vector(at.query_norm),
                       .key_norm = weights.vector(at.key_norm),
                       .keys = kv_cache,
                       .values = kv_cache + dims.cache_halves(),
                       .out = attended,
                       .sinks = weights.vector(at.sinks),
                       .windowed = at.windowed};
    layer.attention_output =
        schedule.add("attention output", {.values = attended, .width = dims.query_width()}, kAbsent,
                     {{at.attention_output, residual, dims.width, at.output_bias, true}});
    if (kv_store.plain()) kv_cache += 2 * dims.cache_halves();
    if (dims.experts > 0) continue;
    layer.gate_up = schedule.add("gate, up", stream, at.ffn_norm,
                                 {{at.gate, gate, dims.ffn_width}, {at.up, up, dims.ffn_width}});
    layer.down = schedule.add("down", {.values = gate, .width = dims.ffn_width, .up = up}, kAbsent,
                              {{at.down, residual, dims.width, kAbsent, true}});
  }
  head = schedule.add("head", stream, layout.output_norm,
                      {{layout.output, activations + offsets.logits, dims.vocab_size}});
  head.input.logit_rows_only = true;
  round = schedule.round();
}

}  // namespace ntx
