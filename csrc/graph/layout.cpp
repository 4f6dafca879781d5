#include "graph/layout.h"

#include <algorithm>

namespace ntx {
namespace {

void check_experts(const ModelLayout& layout, const Device& device) {
  const Dimensions& dims = layout.dims;
  const ExpertOptions& options = layout.experts;
  require(dims.active_experts > 0 && dims.active_experts <= dims.experts,
          "a row chooses some of the experts");
  require(options.usage.empty() || options.usage.size() == size_t(dims.layers) * dims.experts,
          "usage covers every expert");
  require(options.predicted >= 0 && options.predicted <= dims.experts,
          "no more experts are predicted than there are");
  require(options.rates.empty() || layout.helper_threads > 0, "the CPU needs threads to help");
  std::vector<int> pooled(dims.layers);
  for (const ExpertPool& pool : options.pools) {
    for (const int layer : pool.layers) ++pooled.at(layer);
    require(!pool.layers.empty() && pool.device_slots >= 0 && pool.host_slots >= 0,
            "a pool has layers and slots");
    if (size_t(pool.device_slots) >= pool.layers.size() * dims.experts) continue;
    require(pool.host_slots > 0, "experts outside the device need a slot in RAM");
    require(device.is_host() || options.transit_bytes > 0, "a GPU needs room for experts to pass through");
  }
  require(std::ranges::count(pooled, 1) == dims.layers, "each layer is in one pool");
}

}  // namespace

ModelLayout checked_layout(ModelLayout layout, const Device& device) {
  const Dimensions& dims = layout.dims;
  require(dims.layers > 0 && size_t(dims.layers) == layout.layers.size(), "each layer needs a layout");
  require(dims.kv_heads > 0 && dims.heads > 0 && dims.heads % dims.kv_heads == 0,
          "heads share KV heads evenly");
  require(layout.rope_frequencies.size() * 2 == size_t(dims.head_size), "RoPE covers the whole head");
  require(dims.context > 0 && dims.kv_pages > 0 && dims.max_rows > 0 && dims.max_logit_rows > 0,
          "limits are positive");
  require(layout.stream.slot_bytes % kBlock == 0 && layout.stream.slot_bytes > 2 * kBlock,
          "slots are whole blocks");

  require(dims.attention_scale > 0 && dims.window >= 0, "attention has a scale and a window");
  if (dims.experts > 0) check_experts(layout, device);
  require(dims.spilled_pages >= 0 && dims.spilled_pages < dims.kv_pages, "some KV pages stay on the device");
  require(KvStore{dims}.plain() || dims.head_size % KvStore::kGroup == 0,
          "such a KV cache needs whole groups");

  const auto matrix = [&](int index, int width, int rows) {
    const MatrixLayout& found = layout.matrices.at(index);
    const BlockShape block = block_shape(found.type);
    require(block.weights > 0 && width > 0 && width % block.weights == 0,
            "a row is whole blocks of a known type");
    require(found.width == width && found.rows == rows, "a matrix has the wrong shape");
    require(found.rows_a >= 0 && found.rows_b >= 0 && found.rows_c() >= 0, "tiers share out a matrix's rows");
    return found;
  };
  const auto multiplied = [&](int index, int width, int rows) {
    const bool resident = matrix(index, width, rows).rows_a == rows;
    require(resident || device.is_host() || layout.stream.copy_slots > 0,
            "a GPU needs a ring to stream into");
  };
  const auto vector = [&](int index, int size) {
    require(index == kAbsent || layout.vectors.at(index).size() == size_t(size),
            "a vector has the wrong size");
  };
  matrix(layout.embedding, dims.width, dims.vocab_size);
  multiplied(layout.output, dims.width, dims.vocab_size);
  vector(layout.output_norm, dims.width);
  for (const LayerLayout& layer : layout.layers) {
    multiplied(layer.query, dims.width, dims.query_width());
    multiplied(layer.attention_output, dims.query_width(), dims.width);
    for (const int index : {layer.key, layer.value}) multiplied(index, dims.width, dims.kv_width());
    for (const int index : {layer.attention_norm, layer.ffn_norm, layer.output_bias})
      vector(index, dims.width);
    for (const int index : {layer.key_bias, layer.value_bias}) vector(index, dims.kv_width());
    for (const int index : {layer.query_norm, layer.key_norm}) vector(index, dims.head_size);
    vector(layer.query_bias, dims.query_width());
    vector(layer.sinks, dims.heads);
    require(!layer.windowed || dims.window > 0, "a sliding window has a size");
    if (dims.experts == 0) {
      for (const int index : {layer.gate, layer.up}) multiplied(index, dims.width, dims.ffn_width);
      multiplied(layer.down, dims.ffn_width, dims.width);
      continue;
    }
    for (const int index : {layer.gate, layer.up}) matrix(index, dims.width, dims.experts * dims.ffn_width);
    matrix(layer.down, dims.ffn_width, dims.experts * dims.width);
    require(layer.router != kAbsent, "a mixture's layer has a router");
    vector(layer.router, dims.experts * dims.width);
    vector(layer.router_bias, dims.experts);
    for (const int index : {layer.gate_bias, layer.up_bias}) vector(index, dims.experts * dims.ffn_width);
    vector(layer.down_bias, dims.experts * dims.width);
  }
  return layout;
}

}  // namespace ntx
