#include "graph/head_start.h"

#include <utility>

#include "core/thread_pool.h"

namespace ntx {
namespace {

constexpr int kNoLayer = -2;
constexpr double kNewestWeight = 0.25;
constexpr double kOverrunSeconds = 10e-6;  // by which a copy may outlast the idle time, and still pay

bool lists(uint32_t (&words)[Promises::kMost], int index) {
  return std::ranges::any_of(words, [&](uint32_t& word) {
    return std::atomic_ref(word).load(std::memory_order_relaxed) == Promises::word(index);
  });
}

}  // namespace

size_t HeadStart::host_bytes(size_t layers) { return layers * sizeof(Words); }

HeadStart::HeadStart(Device& device, const ExpertLayout& layout, size_t layers, const Memory& transit,
                     uint32_t* arrived, Link& link, double link_rate)
    : options_(layout.stream),
      link_(link),
      link_rate_(link_rate),
      host_(device, host_bytes(layers)),
      arrived_(arrived),
      idle_seconds_(layers) {
  for (const ExpertPool& pool : layout.options.pools) stride_ = greater(stride_, slot_bytes(layout, pool));
  // Half of the transit area is left to the pulls.
  if (link_rate > 0) most_ = int(lesser<size_t>(Promises::kMost, layout.options.transit_bytes / 4 / stride_));
  places_ = transit.data() + layout.options.transit_bytes - taken_bytes();
}

Promises HeadStart::promises(int layer) const {
  return {words(layer).made, words(layer).seen, arrived_, places_ + layer % 2 * most_ * stride_, stride_};
}

void HeadStart::begin_pass() {
  std::fill_n(host_.as<Words>(), idle_seconds_.size(), Words{});
  posted_layer_ = kNoLayer, sent_bytes_ = 0;
}

void HeadStart::note_post(int layer, size_t pulled_bytes) {
  const double now = host_stamp()();
  if (std::exchange(posted_layer_, layer) == layer - 1) {
    const double idle = lesser(now - pulled_at_, double(most_ * stride_) / link_rate_);
    idle_seconds_[layer] += kNewestWeight * (idle - idle_seconds_[layer]);
  }
  free_at_ = pulled_at_ = greater(now, free_at_) + double(pulled_bytes) / link_rate_;
}

void HeadStart::send(int layer, uint32_t ticket, std::span<const Candidate> likeliest) {
  const long affordable = long((idle_seconds_[layer] + kOverrunSeconds) * link_rate_ / double(stride_));
  likeliest = likeliest.first(lesser<size_t>(likeliest.size(), std::clamp<long>(affordable, 0, most_)));
  if (likeliest.empty()) return;
  Words& own = words(layer);
  for (size_t i = 0; i < likeliest.size(); ++i)
    std::atomic_ref(own.made[i]).store(Promises::word(likeliest[i].index), std::memory_order_relaxed);
  // Any sooner, and they would hold up the pull.
  for (Spinner spinner; host_stamp()() < pulled_at_;) spinner.pause();
  options_.stumble(&link_.queue());
  for (size_t i = 0; i < likeliest.size(); ++i) {
    const std::span bytes = likeliest[i].bytes;
    link_.copy("likely expert", promises(layer).place(int(i), bytes.data()), bytes.data(), bytes.size());
    sent_bytes_ += bytes.size();
    free_at_ += double(bytes.size()) / link_rate_;
  }
  own.ticket = ticket;
  link_.queue().copy(arrived_, &own.ticket, sizeof ticket);
}

size_t HeadStart::end_pass() {
  if (sent_bytes_ > 0) link_.queue().synchronize();
  return sent_bytes_;
}

bool HeadStart::is_promised(int layer, int index) const { return lists(words(layer).made, index); }

bool HeadStart::was_seen(int layer, int index) const { return lists(words(layer).seen, index); }

}  // namespace ntx
