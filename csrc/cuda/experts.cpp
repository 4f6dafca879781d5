#include "cuda/experts.h"

#include <algorithm>

#include "cuda/few_rows.h"
#include "quant/formats.h"

namespace ntx::cuda {
namespace {

// An expert with few rows is read again for each, which costs less than launches of its own.
constexpr size_t kMostRereadBytes = 16 * kMiB;

// Takes the first jobs, as long as their places adjoin and are no more than `most`.
RowRange take_run(std::span<const ExpertJob>& jobs, int most) {
  RowRange run{jobs[0].places.first, 0};
  do {
    run.count += jobs[0].places.count;
    jobs = jobs.subspan(1);
  } while (!jobs.empty() && jobs[0].places.first == run.first + run.count &&
           run.count + jobs[0].places.count <= most);
  return run;
}

// Other activations are applied while the down matrices' input is loaded.
bool gates_apart(const ExpertWork& work) { return work.activation.is_gated() && !work.activation.is_fused(); }

}  // namespace

// Gate and up, or down.
struct CudaExperts::Stage {
  InputView input;  // one row of it
  ExpertProducts products;

  static Stage expanding(const ExpertWork& work) {
    return {{work.values, work.norm, nullptr, nullptr, 1, work.width, work.norm_epsilon, false},
            {kGate,
             work.activation.is_gated() ? 2 : 1,
             work.ffn_width,
             {work.types[kGate], work.types[kUp]},
             {work.outputs[kGate], work.outputs[kUp]}}};
  }
  static Stage contracting(const ExpertWork& work) {
    const float* up = work.activation.is_fused() ? work.outputs[kUp] : nullptr;
    return {{work.outputs[kGate], nullptr, up, nullptr, 1, work.ffn_width, 0, work.clamped, false,
             !work.activation.is_gated()},
            {kDown, 1, work.width, {work.types[kDown]}, {work.outputs[kDown]}}};
  }

  bool quantized() const {
    return std::all_of(products.types, products.types + products.parts,
                       [](WeightType type) { return block_shape(type).quantized(); });
  }
  int most_rereads() const {
    if (!quantized() || !gemv_fits(input.width)) return 0;
    const size_t bytes = block_shape(products.types[0]).bytes_for(input.width) * products.outputs;
    return std::clamp(int(kMostRereadBytes / bytes), 1, kMostPickedRows);
  }
  InputView all_rows(const PassView& pass) const {
    InputView all = input;
    all.rows = pass.row_count;
    return all;
  }
  InputView input_of(const ExpertWork& work, RowRange places) const {
    InputView own = input;
    own.rows = places.count;
    if (!products.by_place()) return own.chosen = work.rows + places.first, own;
    own.values += size_t(places.first) * input.width;
    if (own.up) own.up += size_t(places.first) * input.width;
    return own;
  }
  Product product(const ExpertJob& job, int i, int place) const {
    const int part = products.first_part + i, outputs = products.outputs;
    return {job.weights[part],
            products.types[i],
            outputs,
            job.biases[part],
            products.outs[i] + size_t(place) * outputs,
            outputs,
            false,
            job.scales[part]};
  }
};

void CudaExperts::expand(const ExpertWork& work, std::span<const ExpertJob> jobs) {
  multiply(Stage::expanding(work), work, jobs);
}

void CudaExperts::contract(const ExpertWork& work, std::span<const ExpertJob> jobs) {
  for (std::span left = jobs; gates_apart(work) && !left.empty();) {
    const RowRange run = take_run(left, scratch_.scale_count);
    launch_rowwise(stream_, run.count, {{work.gating(run.first)}}, exact_);
  }
  multiply(Stage::contracting(work), work, jobs);
}

void CudaExperts::multiply(const Stage& stage, const ExpertWork& work, std::span<const ExpertJob> jobs) {
  if (exact_ || pass_.row_count > kFewRows || !stage.quantized()) return multiply_grouped(stage, work, jobs);
  const int most_rereads = stage.most_rereads();
  std::vector<RowProduct> singles;
  for (const ExpertJob& job : jobs) {
    const auto [first, count] = job.places;
    if (count > most_rereads) {
      std::vector<Product> products;
      for (int i = 0; i < stage.products.parts; ++i) products.push_back(stage.product(job, i, first));
      const InputView own = stage.input_of(work, job.places);
      launch_image_for_few_rows(stream_, own, scratch_.image);
      launch_few_rows(stream_, card_, own, scratch_.image, stage.products.parts * stage.products.outputs,
                      products);
      continue;
    }
    for (int i = 0; i < stage.products.parts; ++i) {
      for (int place = first; place < first + count; ++place) {
        const Product own = stage.product(job, i, place);
        const int row = stage.products.by_place() ? place : work.host_rows[place];
        singles.push_back({own.weights, own.bias, own.out, row, own.type, own.scale});
      }
    }
  }
  if (!singles.empty()) launch_gemv_batch(stream_, card_, stage.input, stage.products.outputs, singles);
}

void CudaExperts::multiply_grouped(const Stage& stage, const ExpertWork& work,
                                   std::span<const ExpertJob> jobs) {
  const int width = stage.input.width;
  const GemmInput prepared = gemm_input(stage);
  if (!stage.products.by_place()) {
    launch_gemm_input(stream_, stage.all_rows(pass_), prepared);
    return launch_grouped_gemm(stream_, {prepared, width, work.rows, 0}, stage.products, jobs);
  }
  for (const int most = most_prepared_rows(stage); !jobs.empty();) {
    const std::span before = jobs;
    const RowRange run = take_run(jobs, most);
    launch_gemm_input(stream_, stage.input_of(work, run), prepared);
    launch_grouped_gemm(stream_, {prepared, width, nullptr, run.first}, stage.products,
                        before.first(before.size() - jobs.size()));
  }
}

void CudaExperts::multiply_picked_exactly(const Stage& stage, const ExpertWork& work,
                                          const PickedExperts& picked) {
  const GemmInput prepared = gemm_input(stage);
  const bool by_place = stage.products.by_place();
  const int places = pass_.row_count * picked.active, most = by_place ? most_prepared_rows(stage) : places;
  for (int first = 0; first < places; first += most) {
    const RowRange run{first, lesser(most, places - first)};
    launch_gemm_input(stream_, by_place ? stage.input_of(work, run) : stage.all_rows(pass_), prepared);
    launch_picked_gemm(stream_, {prepared, stage.input.width, nullptr, first}, stage.products, picked,
                       run.count);
  }
}

GemmInput CudaExperts::gemm_input(const Stage& stage) const {
  return scratch_.gemm_input.in_bytes(card_.prefers_bytes && stage.quantized());
}

int CudaExperts::most_prepared_rows(const Stage& stage) const {
  return lesser(scratch_.scale_count, gemm_rows_within(scratch_.fragment_bytes, stage.input.width));
}

int CudaExperts::most_picked_rows(const ExpertWork& work) const {
  return lesser(Stage::expanding(work).most_rereads(), Stage::contracting(work).most_rereads());
}

void CudaExperts::run_picked(const ExpertWork& work, const PickedExperts& picked) {
  expand_picked(work, picked);
  contract_picked(work, picked);
}

void CudaExperts::run_dealt(const ExpertWork& work, const MissWork& misses) {
  require(!exact_ || !misses.served, "the CPU has no share in an exact pass");
  const PickedExperts dealt{misses.dealt, nullptr, misses.active, 0};
  launch_pull(stream_, card_, misses);
  expand_picked(work, dealt);
  if (misses.served) launch_take_served(stream_, pass_.row_count * misses.active, work, misses, patience_);
  contract_picked(work, dealt);
}

void CudaExperts::expand_picked(const ExpertWork& work, const PickedExperts& picked) {
  const Stage stage = Stage::expanding(work);
  if (exact_) return multiply_picked_exactly(stage, work, picked);
  const size_t row_bytes = block_shape(work.types[kDown]).bytes_for(work.ffn_width);
  const int places = pass_.row_count * picked.active;
  const bool fetches_down = places * row_bytes * work.width <= kMostRereadBytes;
  launch_picked_gemv(stream_, card_, stage.input, stage.products, picked, places,
                     fetches_down ? int(row_bytes) : 0);
}

void CudaExperts::contract_picked(const ExpertWork& work, const PickedExperts& picked) {
  const Stage stage = Stage::contracting(work);
  const int places = pass_.row_count * picked.active;
  if (gates_apart(work)) launch_rowwise(stream_, places, {{work.gating(0)}}, exact_);
  if (exact_) return multiply_picked_exactly(stage, work, picked);
  launch_picked_gemv(stream_, card_, stage.input, stage.products, picked, places, 0);
}

}  // namespace ntx::cuda
