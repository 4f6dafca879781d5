#pragma once

namespace ntx::cpu {

// A team in the sense of core/rowwise.h.
struct LoneThread {
  template <class Visit>
  void each(int count, Visit visit) const {
    for (int i = 0; i < count; ++i) visit(i);
  }

  template <class Value>
  void set(float* out, int count, Value value) const {
    for (int i = 0; i < count; ++i) out[i] = value(i);
  }

  template <class Term>
  float sum(int count, Term term) const {
    constexpr int kChains = 16;  // independent sums, which the compiler may turn into vector code
    float sums[kChains] = {}, total = 0;
    int i = 0;
    for (; i + kChains <= count; i += kChains) {
      for (int chain = 0; chain < kChains; ++chain) sums[chain] += term(i + chain);
    }
    for (; i < count; ++i) total += term(i);
    for (const float sum : sums) total += sum;
    return total;
  }

  void wait() const {}
};

}  // namespace ntx::cpu
