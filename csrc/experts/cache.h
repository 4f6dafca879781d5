#pragma once

#include "core/host_memory.h"
#include "experts/counts.h"
#include "experts/link.h"
#include "experts/reader.h"
#include "experts/usage.h"
#include "state/loans.h"

namespace ntx {

// Slots on the device, over slots in RAM, over the drive. Each level keeps the likeliest experts that the one
// above does not have. One thread at a time calls it.
class ExpertCache {
 public:
  // The likeliest experts are there once the loader has run, and finish_loading() has.
  ExpertCache(Device& device, Source& source, const ExpertLayout& layout, const ExpertUsage& usage,
              Link& link, const LoansByBorrower& loans, Loader& loader, Trace& trace);
  void finish_loading();

  // What the rest of a pass needs is the last to be evicted.
  struct Prospect {
    bool sweeps = false;   // nearly all experts of the later layers
    bool repeats = false;  // this layer's again, for another slice
  };
  // Starts a layer or a slice of it: the experts keep their slots until they are released, or the next one
  // starts. A new layer drops the reads that it can do without. The device and the CPU must have finished
  // with the one before.
  void hold(std::span<const int> experts, Prospect prospect);
  void release(int expert, Link::Ticket last_copy);

  // One that was predicted counts as on the drive, until it has been awaited.
  ExpertTier tier(int expert) const;
  // The slot, which `queue` may then read.
  const uint8_t* on_device(int expert, Queue& queue);
  // The slot, for the link to copy from or, with `for_cpu`, for the CPU to read. Waits for the drive.
  const uint8_t* in_ram(int expert, bool for_cpu);
  // Of one in RAM. In this order, many slots follow the one before them so that a single copy can take both.
  const uint8_t* address_in_ram(int expert) const { return entries_[expert].slots[kInRam]->data; }
  bool adjoins_previous(int expert) const { return entries_[expert].slots[kInRam]->adjoins; }

  // One that is on its way goes on, and one in RAM is left alone. False if there is no slot to spare.
  bool start_read(int expert, Urgency urgency);
  // Whether one on the drive is worth the slot in RAM that reading it would take from another.
  bool would_keep(int expert);
  bool has_slot_in_ram(int expert) const { return entries_[expert].slots[kInRam]; }
  bool has_arrived(int expert) const;
  const Source& source() const { return source_; }

  // Moves an expert from RAM to the device, if it is clearly likelier than one there. Returns the bytes that
  // this puts on the link.
  size_t promote(int expert);
  // The same between passes. Choosing moves nothing, so a pass may still be ending. It takes the likeliest of
  // `experts` that are in RAM, up to `most`.
  void choose_trades(std::vector<int> experts, size_t most);
  // The next two that were chosen trade places on the executor's queue. Returns 0 if none are left.
  size_t trade(Executor& executor);
  // Between passes, and just before the Loans move: the least likely experts go with the slots that are lent.
  void lend(Executor& executor, Borrower borrower, int loans);
  bool all_on_device() const { return on_device_ == int(entries_.size()); }
  bool has_room_on_device() const;
  // The experts that have come to a slot or left one since the last call.
  std::vector<int> take_moved();
  bool reads_drive() const { return reads_drive_; }
  size_t bytes_read() const { return bytes_read_; }

 private:
  static constexpr int kNobody = -1;
  struct Slot {
    uint8_t* data = nullptr;
    int expert = kNobody;
    Link::Ticket filled = 0, copied = 0;        // the last copies into it and out of it
    std::shared_ptr<ExpertReader::Order> read;  // not yet awaited
    bool closed = false;                        // its memory is a borrower's
    bool adjoins = false;                       // the slot before it, within one pinned range
  };
  // The weakest of a level's slots, as they were a few choices ago. Going through all of them for each read
  // would take as long as computing a layer.
  struct Shortlist {
    std::vector<Slot*> slots;
    int choices_left = 0;
  };
  struct Pool {
    size_t slot_bytes = 0;
    std::vector<Slot> slots[2];  // on the device and in RAM
    Shortlist shortlists[2];
  };
  struct Entry {
    Pool* pool = nullptr;
    Slot* slots[2] = {};
    bool held[2] = {}, moved = false;
  };

  // The two places of a slot that can be lent. One is always closed. If weights are dropped, `in_ram` is
  // null.
  struct Twins {
    Borrower borrower;
    int loan;
    Pool* pool;
    Slot *on_device, *in_ram;
    int mirrored = kNobody;  // for a long pass: the expert whose weights `in_ram` has while it is closed
  };

  void hand_over(ExpertTier from, Slot* closing, Slot* opening);
  bool review_read(Slot& slot, bool same_layer);
  void release_all();
  void end_pass();
  void fill(const ExpertPool& plan, Pool& pool, Loader& loader);
  void assign(ExpertTier tier, Slot& slot, int expert);
  void note_move(int expert);
  bool outranks(int expert, const Slot& on_device) const;
  size_t held_in_ram() const;  // bytes
  float worth_in_ram(int expert) const;
  float worth(ExpertTier tier, const Slot& slot) const;
  // The weakest first, whether they are in use or not.
  std::vector<Slot*> ranking(ExpertTier tier, Pool& pool, size_t most) const;
  template <class Slots>
  Slot* weakest_of(ExpertTier tier, Slots&& slots) const;
  // Of those that can be taken.
  Slot* weakest(ExpertTier tier, Pool& pool);
  void shortlist(ExpertTier tier, Pool& pool, Slot& slot);
  void drop_shortlists();

  Source& source_;
  const ExpertLayout& layout_;
  const ExpertUsage& usage_;
  Link& link_;
  std::unique_ptr<Memory> device_memory_;
  std::unique_ptr<HostMemory> host_memory_;
  std::deque<std::unique_ptr<Memory>> pins_;
  std::unique_ptr<Memory> attachment_;
  std::vector<Pool> pools_;
  std::vector<Entry> entries_;
  std::vector<Twins> twins_;
  int layer_ = 0, on_device_ = 0;
  std::vector<int> held_, moved_;
  std::vector<Slot*> reading_;
  std::deque<std::pair<int, Slot*>> trades_;  // an expert in RAM, and the slot that it is to take
  size_t bytes_read_ = 0;
  bool reads_drive_ = false;
  Prospect prospect_;
  std::optional<ExpertReader> reader_;
};

}  // namespace ntx
