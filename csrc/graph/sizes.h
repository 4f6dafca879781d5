// What a network needs, given the limits of its passes.
#pragma once

#include "graph/network.h"
#include "state/recurrent_store.h"
#include "state/store.h"

namespace ntx {

// See Limits in ntx/plan/plan.py.
struct Limits {
  int context = 0, kv_pages = 0, spilled_pages = 0, staged_pages = 0;
  bool kv_quantized = false;
  std::vector<int> window_frames;  // StateGroup::frames for each group
  int spilled_frames = 0;
  int max_rows = 0, max_logit_rows = 0;
  int own_rows = 0;        // a longer pass borrows memory for its activations. With 0, none does
  int slice_rows = 0;      // a longer pass takes each layer in slices of so many. With 0, none does
  int helper_threads = 0;  // for computing on RAM beside the device
  int shared_rows = 0;     // of the longest pass in which those threads take experts
  int device_states = 0, host_states = 0, guesses = 0;
  bool exact = false, drops_for_context = false;

  int rows_at_once() const { return slice_rows > 0 ? slice_rows : max_rows; }
};

// Offsets in bytes into the activations, for passes of up to so many rows, of which a slice has `at_once`.
struct BufferPlaces {
  BufferPlaces(const Network& network, const Limits& limits, const StateLayout& state, const Demands& demands,
               const Device& device, int rows, int slice_rows, bool stages);

  int rows, at_once, staged_pages = 0;
  bool stages;  // has room for all of Limits::staged_pages
  std::vector<size_t> buffers;
  size_t log_totals = 0, selection = 0, staging = 0, scratch = 0, end = 0;
};

struct Sizes {
  Sizes(const Network& network, const Limits& limits, const Device& device);

  StateLayout state;
  Demands demands;
  BufferPlaces own, longest;
  RecurrentLayout recurrent;
  // Offsets in bytes for each track: of its ring and its delta rule's matrices in a state, and in a journal's
  // entry.
  struct TrackPlace {
    size_t ring, matrices, entry;
  };
  std::vector<TrackPlace> tracks;
};

}  // namespace ntx
