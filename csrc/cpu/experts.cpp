#include "cpu/experts.h"

namespace ntx::cpu {
namespace {

// `row_of(place)` is the row of the input that a place multiplies.
template <class RowOf>
void multiply_jobs(Multiplier& multiplier, const Input& input, RowOf row_of, const ExpertWork& work,
                   std::span<const ExpertJob> jobs, std::span<const ExpertPart> parts, int outputs) {
  std::vector<int> chosen;
  std::vector<Product> products;
  std::vector<RowRange> inputs;
  const auto flush = [&] {
    multiplier.set_input(input, int(chosen.size()), chosen.data(), work.activation);
    multiplier.multiply(products, inputs.data());
    chosen.clear(), products.clear(), inputs.clear();
  };
  for (const ExpertJob& job : jobs) {
    const auto [first, count] = job.places;
    if (int(chosen.size()) + count > multiplier.max_rows()) flush();
    const bool same_row = count == 1 && !chosen.empty() && chosen.back() == row_of(first);
    for (int i = 0; i < count && !same_row; ++i) chosen.push_back(row_of(first + i));
    for (const ExpertPart part : parts) {
      products.push_back({job.weights[part], work.types[part], outputs, job.biases[part],
                          work.outputs[part] + size_t(first) * outputs, outputs, false, job.scales[part]});
      inputs.push_back({int(chosen.size()) - count, count});
    }
  }
  if (!products.empty()) flush();
}

}  // namespace

Input expanding_input(const ExpertWork& work) {
  return {.values = work.values, .width = work.width, .norm = work.norm, .norm_epsilon = work.norm_epsilon};
}

Input contracting_input(const ExpertWork& work) {
  return {.values = work.outputs[kGate],
          .width = work.ffn_width,
          .up = work.activation.is_gated() ? work.outputs[kUp] : nullptr,
          .clamped = work.clamped,
          .squared_relu = !work.activation.is_gated()};
}

void expand(Multiplier& multiplier, const ExpertWork& work, std::span<const ExpertJob> jobs) {
  static constexpr ExpertPart kBoth[] = {kGate, kUp};
  const auto row_of = [&](int place) { return work.host_rows[place]; };
  multiply_jobs(multiplier, expanding_input(work), row_of, work, jobs,
                std::span(kBoth, 1 + work.activation.is_gated()), work.ffn_width);
}

void contract(Multiplier& multiplier, const ExpertWork& work, std::span<const ExpertJob> jobs) {
  multiply_jobs(
      multiplier, contracting_input(work), [](int place) { return place; }, work, jobs, {{kDown}},
      work.width);
}

}  // namespace ntx::cpu
