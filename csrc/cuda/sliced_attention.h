// Attention for the heads that attention.cu does not take: those too large for one warp, those of 96
// values, small encoders' of 32, and those with a bias by distance or a list of keys.
#pragma once

#include "cuda/kernels.h"

namespace ntx::cuda {

inline bool is_sliced(const KvShape& shape) {
  if (shape.both_ways && shape.head_size == 32) return true;
  if (shape.sparse || shape.is_index) return false;
  if (shape.biased) return !shape.latent && shape.head_size == 128;
  return shape.head_size == 512 || (!shape.listed && shape.head_size == (shape.latent ? 576 : 96));
}

// Fills in all but the addresses, and returns the tiles.
std::vector<RowRange> plan_sliced_attention(const KvShape& shape, const Pass& pass, AttentionPlan& plan);
// Normalises and rotates heads of any size, and stores the keys and values unless the layer only reads.
void launch_prepare_heads(Stream& stream, const PassView& pass, const AttentionPlan& plan,
                          const Attention& attention);
// `entry_rows` are those of the group of a listing's entries.
void launch_sliced_attention(Stream& stream, int multiprocessors, const PassView& pass,
                             const AttentionPlan& plan, const RowView* entry_rows, const Attention& attention,
                             float* parts);

}  // namespace ntx::cuda
