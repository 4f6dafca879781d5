#pragma once

#include "core/host_memory.h"
#include "experts/link.h"
#include "experts/shape.h"

namespace ntx {

// Fills the link's idle time in a pass of one row. Between one layer's pull and the next one's picks, it
// copies whole experts that are likely to be among those, so that they count as hits.
//
// It promises them first, and the device says which promises it has seen. No kernel depends on the copies:
// one that is late is read where it lies. Only the thread that runs the pass calls the driver.
class HeadStart {
 public:
  struct Candidate {
    int index;  // within its layer
    std::span<const uint8_t> bytes;
  };

  static size_t host_bytes(size_t layers);
  // It takes the end of `transit`. With a `link_rate` of zero, it never sends anything.
  HeadStart(Device& device, const ExpertLayout& layout, size_t layers, const Memory& transit,
            uint32_t* arrived, Link& link, double link_rate);

  size_t taken_bytes() const { return 2 * most_ * stride_; }
  bool can_send() const { return most_ > 0; }
  Promises promises(int layer) const;

  void begin_pass();
  // The layer has just posted its picks, and will pull so many bytes.
  void note_post(int layer, size_t pulled_bytes);
  // Takes as many of the first as the link has time for, and returns when it has started on them.
  void send(int layer, uint32_t ticket, std::span<const Candidate> likeliest);
  // Returns the bytes that the pass has sent.
  size_t end_pass();

  // For any thread. The second is settled once the layer has posted.
  bool is_promised(int layer, int index) const;
  bool was_seen(int layer, int index) const;

 private:
  struct alignas(64) Words {
    uint32_t made[Promises::kMost], seen[Promises::kMost], ticket;
  };

  Words& words(int layer) const { return host_.as<Words>()[layer]; }

  const StreamOptions& options_;
  Link& link_;
  const double link_rate_;
  PinnedMemory host_;
  uint32_t* const arrived_;
  size_t stride_ = 0;
  int most_ = 0;
  uint8_t* places_;                   // even and odd layers take turns
  std::vector<double> idle_seconds_;  // before each layer's post, were nothing sent

  // Of the pass under way.
  int posted_layer_ = 0;
  double pulled_at_ = 0, free_at_ = 0;
  size_t sent_bytes_ = 0;
};

}  // namespace ntx
