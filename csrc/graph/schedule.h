#pragma once

#include "graph/activations.h"
#include "graph/weights.h"

namespace ntx {

// The products that share one input, sorted by how their weights reach a compute unit.
struct Projection {
  const char* name = "";
  Input input;
  const float* host_norm = nullptr;  // input.norm, for the CPU
  std::vector<Product> resident;
  std::vector<Product> streamed;  // their weights are the streamer's next pieces
  std::vector<Product> shared;    // tier B rows that the CPU computes in place

  bool is_resident() const { return streamed.empty() && shared.empty(); }
};

size_t weight_bytes(std::span<const Product> products, int width);

// Cuts matrices into products and pieces. Projections must be added in the order that a pass runs them.
class Schedule {
 public:
  // `cpu_share` is the part of the bytes in RAM that goes to the CPU instead of the link.
  Schedule(const ModelLayout& layout, const Weights& weights, const Activations& activations,
           float cpu_share);

  Projection add(const Project& project);
  const std::vector<Piece>& round() const { return round_; }

 private:
  double share_out(std::span<const Operation> operations, float cpu_share, double owed);
  Product product(const Target& target, RowRange rows, const uint8_t* weights) const;
  int pinned_rows(int matrix) const;
  void add_pinned(Projection& projection, const Target& target, RowRange rows, const uint8_t* pinned,
                  int for_cpu);
  void stream(Projection& projection, const Target& target, RowRange rows, const uint8_t* pinned);

  const ModelLayout& layout_;
  const Weights& weights_;
  const Activations& activations_;
  std::vector<int> cpu_rows_;  // of each matrix: the last ones in RAM
  std::vector<Piece> round_;
};

}  // namespace ntx
