#include "graph/guesser.h"

namespace ntx {
namespace {

// Each takes a slot from the cache, and the next layer will guess better at those beyond it.
constexpr int kMostWaitingGuesses = 4;

}  // namespace

// The surest go first. A layer further on makes a guess about as much less sure as a rank further down does.
void Guesser::read(std::span<const HostLayer> layers, const float* logits) {
  const int count = int(layers.size()), ranks = layout_.options.predicted;
  guesses_.resize(size_t(count) * ranks);
  for (int later = 0; later < count; ++later) {
    routes_.select(layers[later].routing, layers[later].selection_bias,
                   logits + later * router_stride(1, layout_.experts),
                   std::span(guesses_).subspan(later * ranks, ranks));
  }
  int waiting = 0;
  for (int doubt = 0; doubt < ranks + count - 1; ++doubt) {
    for (int later = greater(0, doubt - ranks + 1); later <= lesser(doubt, count - 1); ++later) {
      const int expert = layers[later].first_expert + guesses_[later * ranks + doubt - later];
      if (later > 0 && waiting >= kMostWaitingGuesses) break;
      if (cache_.tier(expert) == kOnDrive && !cache_.has_arrived(expert))
        waiting += cache_.start_read(expert, Urgency::kGuessed);
    }
  }
}

}  // namespace ntx
