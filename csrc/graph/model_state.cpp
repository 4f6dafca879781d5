// Copies a model's state out and back in, for prefixes that outlive it.
#include <cstring>

#include "graph/model.h"

namespace ntx {

std::span<uint8_t> Model::bytes_at(StatePlace place) {
  if (place.store == StatePlace::kPages) return state_.page_frame(place.index);
  if (place.store == StatePlace::kStates) return recurrent().bytes(place.index);
  return state_.arena_frame(place.store, place.index);
}

uint8_t* Model::address_within(StatePlace place, size_t offset, size_t bytes) {
  if (place.store == StatePlace::kPages) give_memory(place.index);
  const std::span whole = bytes_at(place);
  require(offset <= whole.size() && bytes <= whole.size() - offset, "the bytes lie outside their place");
  return whole.data() + offset;
}

bool Model::is_in_ram(StatePlace place) {
  if (device_->is_host()) return true;
  if (place.store == StatePlace::kPages) return !state_.pages().on_device(place.index);
  return place.store != StatePlace::kStates && state_.is_in_ram(place.store, place.index);
}

void Model::copy_now(StatePlace place, uint8_t* to, const uint8_t* from, size_t bytes) {
  // A frame in RAM may span two registrations, which a queue cannot copy.
  const bool in_ram = is_in_ram(place);
  if (!in_ram) executor_->queue().copy(to, from, bytes);
  executor_->queue().synchronize();
  if (in_ram) std::memcpy(to, from, bytes);
}

void Model::save(StatePlace place, size_t offset, std::span<uint8_t> to) {
  copy_now(place, to.data(), address_within(place, offset, to.size()), to.size());
}

void Model::restore(StatePlace place, size_t offset, std::span<const uint8_t> from) {
  copy_now(place, address_within(place, offset, from.size()), from.data(), from.size());
}

std::vector<std::span<uint8_t>> Model::blocks_in_ram(std::span<const StatePiece> pieces) {
  std::vector<std::span<uint8_t>> blocks;
  for (const auto& [place, offset, bytes] : pieces) {
    uint8_t* address = address_within(place, offset, bytes);
    const bool is_aligned = (reinterpret_cast<uintptr_t>(address) | bytes) % kBlock == 0;
    blocks.emplace_back(address, is_aligned && is_in_ram(place) ? bytes : 0);
  }
  executor_->queue().synchronize();
  return blocks;
}

void Model::stand_for(StatePlace place, int length, std::span<const int> tokens) {
  if (place.store == StatePlace::kStates) recurrent().set_length(place.index, length);
  if (place.store == StatePlace::kPages && table_) table_->set_tokens(place.index, tokens);
}

}  // namespace ntx
