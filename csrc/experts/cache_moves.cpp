// Experts that change levels while a pass runs. That pass finds each where it was, so nothing waits for the
// link. One that displaces another therefore takes two passes: one to empty the slot, and one to fill it.
#include <algorithm>
#include <utility>

#include "experts/cache.h"

namespace ntx {

std::vector<int> ExpertCache::plan_moves(std::vector<int> experts, size_t most) {
  choose_trades(std::move(experts), most);
  // Each move keeps reads out of a slot in RAM.
  std::vector<size_t> allowed;
  for (const Pool& pool : pools_)
    allowed.push_back(std::ranges::count(pool.slots[kInRam], false, &Slot::closed) / 2);
  std::vector<int> still_in_ram;
  for (const auto& [expert, on_device] : std::exchange(trades_, {})) {
    Pool& pool = *entries_[expert].pool;
    // Its slot may just have become another's refuge.
    if (tier(expert) != kInRam || allowed[&pool - pools_.data()] == 0) continue;
    --allowed[&pool - pools_.data()];
    Slot* in_ram = entries_[expert].slots[kInRam];
    entries_[expert].held[kInRam] = true;
    Slot* refuge = refuge_for(*on_device, pool);
    entries_[expert].held[kInRam] = false;
    const Move move = refuge ? Move{on_device, refuge, kInRam} : Move{in_ram, on_device, kOnDevice};
    if (refuge) still_in_ram.push_back(expert);
    assign(move.tier, *move.to, kNobody);
    move.from->closed = move.to->closed = true;
    moves_.push_back(move);
  }
  return still_in_ram;
}

size_t ExpertCache::send_moves() {
  size_t sent = 0;
  for (const Move& move : moves_) {
    const size_t bytes = entries_[move.from->expert].pool->slot_bytes;
    link_.copy(move.tier == kInRam ? "demotion" : "promotion", move.to->data, move.from->data, bytes);
    sent += bytes;
  }
  return sent;
}

void ExpertCache::finish_moves() {
  if (moves_.empty()) return;
  link_.queue().synchronize();
  for (const Move& move : moves_) {
    assign(move.tier, *move.to, move.from->expert);
    if (move.tier == kInRam) assign(kOnDevice, *move.from, kNobody);
  }
  cancel_moves();
}

void ExpertCache::cancel_moves() {
  for (const Move& move : std::exchange(moves_, {})) move.from->closed = move.to->closed = false;
  drop_shortlists();
}

}  // namespace ntx
