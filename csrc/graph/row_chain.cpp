#include "graph/row_chain.h"

#include <algorithm>

namespace ntx {
namespace {

// An operand with all its parts.
struct Reach {
  const Slice& slice;
  int parts;

  const float* end_of_row(int row) const {
    return slice.data + size_t(row) * slice.row_stride + (parts - 1) * slice.part_stride + slice.count;
  }
  bool is_a_buffer() const { return slice.data && slice.row_stride > 0; }
};

// Buffers of different scopes share memory, so this goes by addresses.
bool meet_only_within_parts(const Reach& one, const Reach& other, int rows) {
  if (!one.is_a_buffer() || !other.is_a_buffer()) return true;
  const auto are_apart = [&](int last_row) {
    return one.end_of_row(last_row) <= other.slice.data || other.end_of_row(last_row) <= one.slice.data;
  };
  if (are_apart(rows - 1)) return true;
  const auto columns =
      greater(one.end_of_row(0), other.end_of_row(0)) - lesser(one.slice.data, other.slice.data);
  if (one.slice.row_stride != other.slice.row_stride || columns > one.slice.row_stride) return false;
  if (are_apart(0) || (one.parts == 1 && other.parts == 1)) return true;
  return one.slice.data == other.slice.data && one.slice.part_stride == other.slice.part_stride &&
         greater(one.slice.count, other.slice.count) <= one.slice.part_stride;
}

}  // namespace

bool RowChain::can_take(const RowWork& work, int rows) const {
  return std::ranges::all_of(links_, [&](const RowWork& link) {
    for (const Slice& earlier : link.operands) {
      for (const Slice& later : work.operands) {
        if (!meet_only_within_parts({earlier, link.parts}, {later, work.parts}, rows)) return false;
      }
    }
    return link.logit_rows_only == work.logit_rows_only;
  });
}

}  // namespace ntx
