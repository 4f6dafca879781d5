// Routing on a device: it picks each row's experts itself, and can run those that it holds without the host.
#pragma once

#include <span>

#include "core/experts.h"

namespace ntx {

// How a router's logits become choices and their weights.
struct Routing {
  bool sigmoid = false;    // scores are each logit's sigmoid, not their softmax
  bool normalised = true;  // a row's weights are divided by their sum
  float scale = 1;
  // The experts are cut into so many groups. A row chooses from those whose best two score highest.
  int groups = 1, kept_groups = 1;
  bool softplus =
      false;  // scores are the root of each logit's softplus, which has been taken before the choice

  bool can_choose(int count, int experts) const {
    return kept_groups > 0 && kept_groups <= groups && experts % groups == 0 &&
           count <= experts / groups * kept_groups;
  }
  // A softmax keeps the order, and normalising undoes its denominator.
  NTX_INLINE bool logits_suffice(const float* bias) const {
    return !sigmoid && !softplus && normalised && !bias && kept_groups == groups;
  }
};

struct alignas(8) Pick {
  int expert;  // within its layer
  float weight;
};

struct Picking {
  Routing routing;
  const float* logits;  // [row][expert]
  const float* bias;    // if set, added to the scores for choosing but not for weighing
  int experts, active;
  Pick* picks;  // [row][active], best first
};

// An expert as the device finds it. It computes so many of each part's first rows.
struct alignas(16) ListedExpert {
  const uint8_t* weights[kExpertParts];
  const float* biases[kExpertParts];
  float scales[kExpertParts];
  int rows[kExpertParts];
  bool in_ram;
};

// In the device's memory. A pick's place is its own index.
struct PickedExperts {
  const ListedExpert* experts;  // all of the layer's or, without `picks`, each place's
  const Pick* picks;
  int active, count;  // of the layer's experts, if they are listed
};

constexpr int kMostPickedRows = 16, kMostPickedPlaces = 512;
// From one layer's picks to the next one's, so that each can be a Transfer.
constexpr int pick_stride(int rows, int active) { return round_up(rows * active, 2); }

// A miss is a pick whose expert is in RAM. The link brings a share of its rows to the device, and the CPU
// computes the others. The down matrix is the first to go, since the CPU would need a second loop for it.
struct MissCut {
  static constexpr int kThird = 64, kWhole = 3 * kThird;

  // How many of a part's rows the device computes.
  static NTX_INLINE int rows(int part, int all, int share) {
    const int taken = part == kDown ? 2 * lesser(share, +kThird) : greater(0, share - kThird);
    return all / 4 * taken / (2 * kThird) * 4;
  }
};

// What the host settles anew for each pass.
struct alignas(16) MissTerms {
  static constexpr int kMostCounted = 16;

  uint32_t first_ticket;     // a layer's is so many later as its number
  int shares[kMostCounted];  // for layers with one miss, two, and so on

  static NTX_INLINE int bucket(int misses) { return greater(1, lesser(misses, +kMostCounted)) - 1; }
};

// Of one expert, for the link to bring over.
struct Pull {
  static constexpr size_t kLine = 128;  // the link is fastest when reads are aligned to this

  const uint8_t* from[kExpertParts];
  uint8_t* to[kExpertParts];  // as far into a line as `from` is
};

// Of experts that the host is copying whole, ahead of their layer's picks. See HeadStart.
struct Promises {
  static constexpr int kMost = 4, kMostPicks = 32;

  // Zero is none.
  static NTX_INLINE uint32_t word(int expert) { return uint32_t(expert) + 1; }
  // Of the first matrix, which lies at `in_ram`. The others follow it as they do there.
  NTX_INLINE uint8_t* place(int promise, const uint8_t* in_ram) const {
    return places + promise * stride + reinterpret_cast<uintptr_t>(in_ram) % Pull::kLine;
  }

  uint32_t *made, *seen;    // in pinned memory; null if none can be made
  const uint32_t* arrived;  // becomes the layer's ticket
  uint8_t* places;
  size_t stride;
};

// What the device works out for a layer.
struct alignas(16) Deal {
  uint32_t ticket;
  int share, pulls, first_miss;
  uint32_t bytes[kExpertParts];  // of each Pull
  uint32_t promised_places;      // a bit for each
};

// One layer's misses.
struct MissWork {
  int layer, active;
  uint32_t row_bytes[kExpertParts];
  // In the device's memory.
  const MissTerms* terms;
  const ListedExpert* experts;
  Deal* deal;
  Pull* pulls;
  ListedExpert* dealt;  // for each place
  uint8_t* transit;     // what has no room here is read where it lies
  size_t transit_bytes;
  float link_pace;
  const Pick* picks;
  Promises promises;
  // In pinned memory. All are null if the CPU does not help.
  uint32_t *posted, *served;
  uint32_t* late;  // set if the device had to wait
  const float* cpu_outputs[kExpertParts];
};

class DeviceRouting {
 public:
  virtual ~DeviceRouting() = default;
  virtual void pick(const Picking& picking) = 0;
  // The longest pass for which the others can be called. They give the bits that jobs would.
  virtual int most_picked_rows(const ExpertWork& work) const = 0;
  virtual void run_picked(const ExpertWork& work, const PickedExperts& picked) = 0;
  // In place of pick(). It makes the transfers, of which the first is of the picks, and raises `posted`.
  virtual void deal(const Picking& picking, const MissWork& misses, std::span<const Transfer> transfers) = 0;
  // In place of run_picked().
  virtual void run_dealt(const ExpertWork& work, const MissWork& misses) = 0;
  virtual void combine_picked(const Combination& combination, const Pick* picks) = 0;
};

}  // namespace ntx
