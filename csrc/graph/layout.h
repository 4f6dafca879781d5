// A model as the planner has placed it.
#pragma once

#include <vector>

#include "quant/formats.h"
#include "stream/streamer.h"

namespace ntx {

// The first rows are in tier A, the next ones in tier B and the rest in tier C.
struct MatrixLayout {
  WeightType type = WeightType::F32;
  int width = 0, rows = 0;
  int file = 0;
  uint64_t offset = 0;
  int rows_a = 0, rows_b = 0;

  int rows_c() const { return rows - rows_a - rows_b; }
  size_t row_bytes() const { return block_shape(type).bytes_for(width); }
  FileRange range(int first_row, int count) const {
    return {file, offset + first_row * row_bytes(), count * row_bytes()};
  }
};

constexpr int kAbsent = -1;

// Indices into ModelLayout::matrices, then into ModelLayout::vectors.
struct LayerLayout {
  int query = 0, key = 0, value = 0, attention_output = 0, gate = 0, up = 0, down = 0;
  int attention_norm = 0, ffn_norm = 0;
  int query_bias = kAbsent, key_bias = kAbsent, value_bias = kAbsent, output_bias = kAbsent;
  int query_norm = kAbsent, key_norm = kAbsent;
  int sinks = kAbsent;
  // In a mixture, gate, up and down have the rows of all experts in turn, and are in no tier of their own.
  int router = kAbsent, router_bias = kAbsent;
  int gate_bias = kAbsent, up_bias = kAbsent, down_bias = kAbsent;
  bool windowed = false;
};

// Layers whose experts compete for the same slots.
struct ExpertPool {
  std::vector<int> layers;
  int device_slots = 0, host_slots = 0;
};

// Bytes of weights per second, while the CPU multiplies them by so many rows and the link copies others.
struct SharedRates {
  int rows = 0;
  double cpu = 0, link = 0;
};

struct ExpertOptions {
  std::vector<ExpertPool> pools;
  // On the device, for experts that pass through it. With none, a CPU computes on those in RAM in place.
  size_t transit_bytes = 0;
  std::vector<SharedRates> rates;  // by rising rows; with none, the CPU does not help a device
  int predicted = 0;               // how many of the next layer's experts are read ahead
  std::vector<float> usage;        // the part of earlier rows that chose each expert, if any are known
  int64_t usage_rows = 0;
};

struct ModelLayout {
  Dimensions dims;
  std::vector<float> rope_frequencies;
  float rope_magnitude = 1;

  std::vector<MatrixLayout> matrices;
  std::vector<std::vector<float>> vectors;  // small enough to be in tier A always
  std::vector<LayerLayout> layers;
  int embedding = 0, output = 0;  // matrices, perhaps the same one
  int output_norm = 0;

  StreamOptions stream;
  ExpertOptions experts;
  int helper_threads = 0;  // for computing on tier B beside the device
};

// Returns its argument, once it is sure that no kernel would reach outside a buffer.
ModelLayout checked_layout(ModelLayout layout, const Device& device);

}  // namespace ntx
