#include "experts/cache.h"

#include <algorithm>
#include <cstdio>
#include <ranges>
#include <utility>

namespace ntx {
namespace {

// A promotion costs two copies, which a lasting difference in chance of this much repays within an answer.
constexpr float kPromotionMargin = 0.02f;
constexpr float kNeededInThisPass = 1024;  // more than any other expert is worth
constexpr size_t kShortlisted = 96;
constexpr int kChoicesFromShortlist = 48;

}  // namespace

ExpertCache::ExpertCache(Device& device, Source& source, const ExpertLayout& layout, const ExpertUsage& usage,
                         Link& link, const LoansByBorrower& loans, Loader& loader, Trace& trace)
    : source_(source),
      layout_(layout),
      usage_(usage),
      link_(link),
      pools_(layout.options.pools.size()),
      entries_(layout.layers.size() * layout.experts) {
  size_t bytes[2] = {};
  for (size_t i = 0; i < pools_.size(); ++i) {
    const ExpertPool& plan = layout.options.pools[i];
    Pool& pool = pools_[i];
    pool.slot_bytes = slot_bytes(layout, plan);
    int lendable = 0;
    for (const SlotLoan& loan : layout.loans) lendable += size_t(loan.pool) == i ? loan.slots : 0;
    // The Loans have the memory of each level's last slots.
    pool.slots[kOnDevice].resize(plan.device_slots - lendable);
    pool.slots[kInRam].resize(plan.host_slots);
    for (const ExpertTier tier : {kOnDevice, kInRam}) {
      bytes[tier] += pool.slots[tier].size() * pool.slot_bytes;
      pool.slots[tier].reserve(pool.slots[tier].size() + lendable);
    }
  }
  device_memory_ = device.allocate(bytes[kOnDevice] + kOverread);
  host_memory_ =
      std::make_unique<HostMemory>(device, bytes[kInRam] + kOverread, HostMemory::Pages::kReservedFirst);

  uint8_t *next[] = {device_memory_->data(), host_memory_->data()}, *unpinned = next[kInRam];
  for (size_t i = 0; i < pools_.size(); ++i) {
    for (const ExpertTier tier : {kOnDevice, kInRam}) {
      for (Slot& slot : pools_[i].slots[tier]) {
        slot.data = std::exchange(next[tier], next[tier] + pools_[i].slot_bytes);
        slot.adjoins = tier == kInRam && slot.data != unpinned;
        const size_t waiting = next[kInRam] - unpinned;
        if (waiting >= Loader::kPinBytes || (waiting > 0 && &slot == &pools_[i].slots[tier].back())) {
          loader.pin(std::exchange(unpinned, next[kInRam]), waiting, pins_.emplace_back());
        }
      }
    }
  }
  for (const SlotLoan& loan : layout.loans) {
    Pool& pool = pools_[loan.pool];
    const Loans& own = loans[loan.borrower];
    for (int i = 0; i < loan.slots; ++i) {
      const size_t offset = own.boundary(loan.loan) + i * pool.slot_bytes;
      Twins& twins = twins_.emplace_back(
          Twins{loan.borrower, loan.loan, &pool, &pool.slots[kOnDevice].emplace_back(), nullptr});
      twins.on_device->data = own.on_device(offset);
      if (!own.keeps_weights()) continue;
      twins.in_ram = &pool.slots[kInRam].emplace_back();
      twins.in_ram->data = own.in_ram(offset);
      twins.in_ram->closed = true;
    }
  }
  for (size_t i = 0; i < pools_.size(); ++i) fill(layout.options.pools[i], pools_[i], loader);
  for (const ExpertPool& plan : layout.options.pools) {
    reads_drive_ |= size_t(plan.device_slots + plan.host_slots) < plan.layers.size() * layout.experts;
  }
  reads_drive_ |= std::ranges::count(twins_, nullptr, &Twins::in_ram) > 0;
  if (reads_drive_) reader_.emplace(source, layout, trace);
}

void ExpertCache::fill(const ExpertPool& plan, Pool& pool, Loader& loader) {
  std::vector<int> experts;  // among equals, every layer gets its turn
  for (int index = 0; index < layout_.experts; ++index) {
    for (const int layer : plan.layers) experts.push_back(layer * layout_.experts + index);
  }
  for (const int expert : experts) entries_[expert].pool = &pool;
  std::ranges::stable_sort(experts, std::greater(), [&](int expert) { return usage_.chance(expert); });
  std::span<int> left(experts);
  for (const ExpertTier tier : {kOnDevice, kInRam}) {
    const std::span<int> taken =
        left.first(lesser<size_t>(left.size(), tier == kOnDevice ? plan.device_slots : plan.host_slots));
    left = left.subspan(taken.size());
    std::ranges::sort(taken);
    for (size_t i = 0; i < taken.size(); ++i) {
      Slot& slot = pool.slots[tier][i];
      assign(tier, slot, taken[i]);
      const ExpertShape shape(layout_, taken[i]);
      for (int part = 0; part < kExpertParts; ++part) {
        if (tier == kOnDevice) {
          loader.to_device(shape.range(part), slot.data + shape.offset(part));
        } else {
          loader.to_host(shape.range(part), slot.data + shape.start(part) + shape.range(part).skew());
        }
      }
    }
  }
}

void ExpertCache::finish_loading() {
  for (Pool& pool : pools_) {
    for (const Slot& slot : pool.slots[kInRam]) {
      if (slot.expert != kNobody) ExpertShape(layout_, slot.expert).align(slot.data);
    }
  }
  for (Twins& twins : twins_) twins.mirrored = twins.on_device->expert;
  if (!reads_drive_ || source_.writes_device_memory()) return;
  try {
    attachment_ = source_.attach(*host_memory_);
  } catch (const Error& refusal) {
    // The memlock limit may allow a ring and not a whole cache.
    std::fprintf(stderr, "ntx: experts are read through a buffer, which costs a copy. %s\n", refusal.what());
  }
}

void ExpertCache::assign(ExpertTier tier, Slot& slot, int expert) {
  if (tier == kOnDevice) on_device_ += (expert != kNobody) - (slot.expert != kNobody);
  note_move(slot.expert), note_move(expert);
  if (slot.expert != kNobody) {
    Entry& leaving = entries_[slot.expert];
    leaving.slots[tier] = nullptr;
    if (expert == kNobody) shortlist(tier, *leaving.pool, slot);
  }
  slot.expert = expert;
  slot.read = nullptr;
  if (expert != kNobody) entries_[expert].slots[tier] = &slot;
}

// One that has just lost its worth.
void ExpertCache::shortlist(ExpertTier tier, Pool& pool, Slot& slot) {
  std::vector<Slot*>& slots = pool.shortlists[tier].slots;
  if (pool.shortlists[tier].choices_left > 0 && std::ranges::count(slots, &slot) == 0) slots.push_back(&slot);
}

void ExpertCache::drop_shortlists() {
  for (Pool& pool : pools_) std::ranges::fill(pool.shortlists, Shortlist{});
}

void ExpertCache::note_move(int expert) {
  if (expert != kNobody && !std::exchange(entries_[expert].moved, true)) moved_.push_back(expert);
}

std::vector<int> ExpertCache::take_moved() {
  for (const int expert : moved_) entries_[expert].moved = false;
  return std::exchange(moved_, {});
}

void ExpertCache::release_all() {
  for (const int expert : held_) std::ranges::fill(entries_[expert].held, false);
}

void ExpertCache::end_pass() {
  release_all();
  prospect_ = {};
  drop_shortlists();
}

void ExpertCache::hand_over(ExpertTier from, Slot* closing, Slot* opening) {
  if (opening) opening->closed = false;
  if (!closing) return;
  if (closing->read && !reader_->cancel(closing->read)) reader_->wait(closing->read);
  const bool whole = !closing->read || (closing->read->done && !closing->read->error);
  const int expert = closing->expert;
  const ExpertTier to = from == kOnDevice ? kInRam : kOnDevice;
  assign(from, *closing, kNobody);
  if (opening && expert != kNobody && whole && !entries_[expert].slots[to]) assign(to, *opening, expert);
  closing->closed = true;
}

void ExpertCache::lend(Executor& executor, Borrower borrower, int loans) {
  const auto runs = [&](const Slot& slot) {
    return slot.expert == kNobody ? 0 : layout_.runs[slot.expert / layout_.experts];
  };
  end_pass();
  for (auto& [lent_to, loan, pool, on_device, in_ram, mirrored] : twins_) {
    if (lent_to != borrower) continue;
    if (loan >= loans && on_device->closed) {
      hand_over(kInRam, in_ram, on_device);
      mirrored = on_device->expert;
    }
    if (loan >= loans || on_device->closed) continue;
    // A long pass needs nearly all experts, and those that RAM keeps come straight back. So any will do that
    // it needs only once.
    const bool mirrors = borrower == kLongPass && in_ram;
    Slot* weakest_slot = mirrors && runs(*on_device) <= 1 ? on_device : weakest(kOnDevice, *pool);
    if (mirrors ? runs(*weakest_slot) < runs(*on_device)
                : worth(kOnDevice, *weakest_slot) < worth(kOnDevice, *on_device)) {
      executor.exchange({weakest_slot->data, on_device->data, pool->slot_bytes});
      std::swap(weakest_slot->expert, on_device->expert);
      for (Slot* slot : {weakest_slot, on_device}) {
        if (slot->expert != kNobody) entries_[slot->expert].slots[kOnDevice] = slot;
        note_move(slot->expert);
      }
    }
    if (mirrors && on_device->expert != mirrored)
      executor.queue().copy(in_ram->data, on_device->data, pool->slot_bytes);
    hand_over(kOnDevice, on_device, in_ram);
  }
  drop_shortlists();
}

void ExpertCache::hold(std::span<const int> experts, Prospect prospect) {
  release_all();
  const bool same_layer = std::exchange(prospect_, prospect).repeats;
  const int layer = experts[0] / layout_.experts;
  if (std::exchange(layer_, layer) >= layer) drop_shortlists();
  held_.assign(experts.begin(), experts.end());
  for (const int expert : held_) entries_[expert].held[tier(expert) == kOnDevice ? kOnDevice : kInRam] = true;
  std::erase_if(reading_, [&](Slot* slot) { return !slot->read || !review_read(*slot, same_layer); });
}

// When a layer has chosen. Returns whether the slot still has its read.
bool ExpertCache::review_read(Slot& slot, bool same_layer) {
  const bool done = slot.read->done, held = entries_[slot.expert].held[kInRam];
  // A guess may well be the least likely in RAM, and its read keeps it from eviction until its layer's turn.
  const bool wanted = held || (!prospect_.sweeps && slot.expert / layout_.experts > layer_);
  const bool goes_on = same_layer || (wanted && slot.read->bytes_read > 0);
  if (done ? slot.read->error != nullptr : !goes_on && reader_->cancel(slot.read)) {
    bytes_read_ -= slot.read->shape.bytes() - slot.read->bytes_read;
    assign(kInRam, slot, kNobody);
  } else if (done && !wanted) {
    slot.read = nullptr;
  } else if (!done && !same_layer) {
    reader_->set_urgency(slot.read, held ? Urgency::kNeeded : Urgency::kParked);
  }
  return slot.read != nullptr;
}

void ExpertCache::release(int expert, Link::Ticket last_copy) {
  Entry& entry = entries_[expert];
  entry.held[kInRam] = false;
  entry.slots[kInRam]->copied = greater(entry.slots[kInRam]->copied, last_copy);
}

ExpertTier ExpertCache::tier(int expert) const {
  const Entry& entry = entries_[expert];
  if (entry.slots[kOnDevice]) return kOnDevice;
  return entry.slots[kInRam] && !entry.slots[kInRam]->read ? kInRam : kOnDrive;
}

const uint8_t* ExpertCache::on_device(int expert, Queue& queue) {
  const Slot& slot = *entries_[expert].slots[kOnDevice];
  link_.order(queue, slot.filled);
  return slot.data;
}

const uint8_t* ExpertCache::in_ram(int expert, bool for_cpu) {
  Slot& slot = *entries_[expert].slots[kInRam];
  if (slot.read) {
    reader_->wait(slot.read);
    if (slot.read->error) std::rethrow_exception(slot.read->error);
    slot.read = nullptr;
  }
  if (for_cpu) link_.wait_on_host(std::exchange(slot.filled, 0));
  return slot.data;
}

// Every read evicts one, so it pays to count the wait for its layer's turn. This is uses for each pass
// waited.
float ExpertCache::worth_in_ram(int expert) const {
  const float chance = usage_.chance(expert);
  const int layers = layout_.layer_count(), ahead = expert / layout_.experts - layer_;
  if (prospect_.repeats && ahead == 0) return 2 * kNeededInThisPass + chance;
  if (prospect_.sweeps && ahead > 0) return kNeededInThisPass + chance;
  return chance / (1 - chance + chance * float(ahead > 0 ? ahead : ahead + layers) / float(layers));
}

float ExpertCache::worth(ExpertTier tier, const Slot& slot) const {
  if (slot.expert == kNobody) return -2;
  if (tier == kOnDevice) {
    const bool is_yet_needed = prospect_.sweeps && slot.expert / layout_.experts > layer_;
    return usage_.outlook(slot.expert) + (is_yet_needed ? kNeededInThisPass : 0);
  }
  return entries_[slot.expert].slots[kOnDevice] ? -1 : worth_in_ram(slot.expert);
}

bool ExpertCache::would_keep(int expert) {
  const Slot* slot = weakest(kInRam, *entries_[expert].pool);
  return slot && worth(kInRam, *slot) < worth_in_ram(expert);
}

std::vector<ExpertCache::Slot*> ExpertCache::ranking(ExpertTier tier, Pool& pool, size_t most) const {
  std::vector<std::pair<float, Slot*>> ranked;
  for (Slot& slot : pool.slots[tier]) {
    if (!slot.closed) ranked.emplace_back(worth(tier, slot), &slot);
  }
  const auto end = ranked.begin() + lesser(most, ranked.size());
  std::ranges::partial_sort(ranked, end);
  const auto slots = std::ranges::subrange(ranked.begin(), end) | std::views::values;
  return {slots.begin(), slots.end()};
}

template <class Slots>
ExpertCache::Slot* ExpertCache::weakest_of(ExpertTier tier, Slots&& slots) const {
  Slot* found = nullptr;
  float least = INFINITY;
  for (Slot* slot : slots) {
    if (slot->closed || slot->read) continue;
    if (slot->expert == kNobody) return slot;
    const float own = worth(tier, *slot);
    if (own < least && !entries_[slot->expert].held[tier]) found = slot, least = own;
  }
  return found;
}

ExpertCache::Slot* ExpertCache::weakest(ExpertTier tier, Pool& pool) {
  // In a long pass, an expert loses all its worth once it has been used.
  if (!prospect_.sweeps && !prospect_.repeats) {
    Shortlist& list = pool.shortlists[tier];
    if (list.choices_left-- == 0) list = {ranking(tier, pool, kShortlisted), kChoicesFromShortlist};
    if (Slot* slot = weakest_of(tier, list.slots)) return slot;
  }
  return weakest_of(tier, pool.slots[tier] | std::views::transform([](Slot& slot) { return &slot; }));
}

size_t ExpertCache::held_in_ram() const {
  size_t bytes = 0;
  for (const int expert : held_) {
    const Entry& entry = entries_[expert];
    if (entry.held[kInRam] && entry.slots[kInRam]) bytes += entry.pool->slot_bytes;
  }
  return bytes;
}

bool ExpertCache::start_read(int expert, Urgency urgency) {
  const bool needed = urgency == Urgency::kNeeded;
  const Entry& entry = entries_[expert];
  if (const Slot* own = entry.slots[kInRam]) {
    // Layers may share their experts, so a guess may be one that is needed now.
    if (own->read && (needed || !entry.held[kInRam])) reader_->set_urgency(own->read, urgency);
    return true;
  }
  Slot* slot = weakest(kInRam, *entry.pool);
  // A small pool may be full of wrong predictions, or of what an abandoned pass was reading.
  for (size_t i = 0; needed && !slot && i < reading_.size(); ++i) {
    Slot& other = *reading_[i];
    if (!other.read || entries_[other.expert].held[kInRam] || entries_[other.expert].pool != entry.pool)
      continue;
    reader_->wait(other.read);
    slot = &other;
  }
  if (!slot) return false;
  // Evicting one that the pass has yet to use costs a read, so this layer's take turns in a few slots.
  if (worth(kInRam, *slot) >= kNeededInThisPass && (!needed || held_in_ram() >= layout_.stream.slot_bytes))
    return false;
  link_.wait_on_host(greater(std::exchange(slot->filled, 0), std::exchange(slot->copied, 0)));
  const ExpertShape shape(layout_, expert);
  assign(kInRam, *slot, expert);
  slot->read = reader_->start(shape, slot->data, urgency);
  reading_.push_back(slot);
  bytes_read_ += shape.bytes();
  return true;
}

bool ExpertCache::has_arrived(int expert) const {
  const Slot* slot = entries_[expert].slots[kInRam];
  return slot && (!slot->read || slot->read->done);
}

bool ExpertCache::has_room_on_device() const {
  return std::ranges::any_of(pools_, [](const Pool& pool) {
    return std::ranges::any_of(pool.slots[kOnDevice],
                               [](const Slot& slot) { return !slot.closed && slot.expert == kNobody; });
  });
}

bool ExpertCache::outranks(int expert, const Slot& on_device) const {
  return worth(kOnDevice, on_device) + kPromotionMargin <= usage_.outlook(expert);
}

void ExpertCache::choose_trades(std::vector<int> experts, size_t most) {
  end_pass();
  trades_.clear();
  std::erase_if(experts, [&](int expert) { return tier(expert) != kInRam; });
  std::ranges::sort(experts, {}, [&](int expert) { return std::pair(-usage_.outlook(expert), expert); });
  experts.erase(std::ranges::unique(experts).begin(), experts.end());  // layers may share their experts
  std::vector<std::optional<std::vector<Slot*>>> weakest_by_pool(pools_.size());
  for (const int expert : std::span(experts).first(lesser(most, experts.size()))) {
    Pool& pool = *entries_[expert].pool;
    auto& slots = weakest_by_pool[&pool - pools_.data()];
    if (!slots) std::ranges::reverse(slots.emplace(ranking(kOnDevice, pool, most)));
    if (slots->empty() || !outranks(expert, *slots->back())) return;
    trades_.emplace_back(expert, slots->back());
    slots->pop_back();
  }
}

size_t ExpertCache::trade(Executor& executor) {
  if (trades_.empty()) return 0;
  const auto [expert, to] = trades_.front();
  trades_.pop_front();
  Slot* from = entries_[expert].slots[kInRam];
  const int other = to->expert;
  const size_t bytes = entries_[expert].pool->slot_bytes;
  link_.order(executor.queue(), std::max({from->filled, from->copied, to->filled}));
  executor.exchange({to->data, from->data, bytes});
  if (other != kNobody && entries_[other].slots[kInRam])
    assign(kInRam, *entries_[other].slots[kInRam], kNobody);
  assign(kOnDevice, *to, expert);
  assign(kInRam, *from, other);
  return 2 * bytes;
}

size_t ExpertCache::promote(int expert) {
  if (tier(expert) != kInRam) return 0;
  Entry& entry = entries_[expert];
  Slot *from = entry.slots[kInRam], *to = weakest(kOnDevice, *entry.pool), *refuge = nullptr;
  if (!to || !outranks(expert, *to)) return 0;

  const size_t bytes = entry.pool->slot_bytes;
  entry.held[kInRam] = entry.held[kOnDevice] = true;
  if (to->expert != kNobody && !entries_[to->expert].slots[kInRam]) {
    refuge = weakest(kInRam, *entry.pool);
    if (refuge && worth(kInRam, *refuge) >= usage_.chance(to->expert)) refuge = nullptr;
    // Where RAM has room for all the rest, nothing is ever left to the drive.
    if (!reads_drive_ && (!refuge || worth(kInRam, *refuge) >= 0)) return 0;
  }
  if (refuge) {
    link_.copy("demotion", refuge->data, to->data, bytes);
    assign(kInRam, *refuge, to->expert);
    refuge->filled = link_.mark();
  }
  link_.copy("promotion", to->data, from->data, bytes);
  assign(kOnDevice, *to, expert);
  to->filled = from->copied = link_.mark();
  shortlist(kInRam, *entry.pool, *from);
  return refuge ? 2 * bytes : bytes;
}

}  // namespace ntx
