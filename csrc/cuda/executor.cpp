#include "cuda/executor.h"

#include <algorithm>
#include <utility>

#include "cuda/by_head.h"
#include "cuda/draw.h"
#include "cuda/few_rows.h"
#include "cuda/pooling.h"
#include "cuda/sliced_attention.h"
#include "quant/formats.h"

namespace ntx::cuda {
namespace {

// Launches cost the host less than longer passes take the GPU.
constexpr int kMostRecordedRows = 64;
// Enough for every pass of up to eight rows. Each holds a few megabytes of VRAM.
constexpr size_t kMostGraphs = 12;
// Lists that vary with the shape of a tree grow by so many, so that trees share graphs.
constexpr size_t kListStep = 32;

// Experts are narrow, so the room for fragments holds several of their rows for each of the pass's.
int scale_count(const Demands& demands) { return 8 * round_up(demands.max_rows, 128); }

// So few rows of floats are a tile or two of a GEMM, which would leave the card idle.
bool is_like_a_router(const InputView& input, int total_outputs, const Product& product) {
  constexpr int kMostOutputs = 64;
  const bool is_plain = !input.up && !input.silu && !input.squared_relu && !input.chosen;
  return product.type == WeightType::F32 && total_outputs <= kMostOutputs && is_plain &&
         !product.accumulate && product.scale == 1;
}

size_t description_bytes(const Demands& demands) {
  const size_t row = demands.rotations * sizeof(Rotation) + (1 + demands.table_rows) * sizeof(void*) +
                     sizeof(int) + sizeof(float) + kMaskWords * sizeof(uint32_t);
  const size_t pages = size_t(lesser(kMaxSequences, demands.max_rows)) * ceil_div(demands.context, kPageSize);
  const size_t group = demands.max_rows * (sizeof(RowView) + sizeof(RowRange)) + pages * sizeof(PageAddress) +
                       demands.staged_pages * sizeof(void*) + 64;
  // A row may be saved twice, and a guess may need all the others replayed.
  const size_t recurrence =
      (demands.max_rows + demands.guesses + kListStep) * (sizeof(Node) + 2 * sizeof(Save) + sizeof(Chain)) +
      (2 * demands.max_rows + size_t(demands.guesses) * demands.guesses + kListStep) * sizeof(DeltaStep);
  return demands.max_rows * row + demands.groups.size() * group + (demands.has_tracks ? recurrence : 0) + 336;
}

}  // namespace

struct CudaExecutor::Offsets {
  size_t end = 0, description, image, scales, parts, counters, index_scores;

  Offsets(const Card& card, const Demands& demands) {
    const auto take = [&](size_t bytes) { return std::exchange(end, end + round_up(bytes, 256)); };
    description = take(description_bytes(demands));
    image = take(greater(gemv_image_bytes(demands.widest_input), few_rows_image_bytes(demands.widest_input)));
    scales = take(scale_count(demands) * sizeof(float));
    parts =
        take(std::max({gemm_parts_bytes(card.multiprocessors), attention_parts_bytes(card.multiprocessors),
                       chain_parts_bytes(card.multiprocessors)}));
    counters = take(kCounters * sizeof(unsigned));
    index_scores = take(index_score_bytes(demands));
  }
};

size_t CudaExecutor::scratch_bytes(const Card& card, const Demands& demands) {
  const auto refuse = [](const std::string& need) {
    return Error("The CUDA kernels need " + need + ". Use --device cpu.");
  };
  for (const KvShape& shape : demands.groups) {
    if (shape.block > 0) continue;
    if (shape.is_index && (2 * shape.head_size != kIndexHeadSize || demands.index_heads > kMaxIndexHeads))
      throw refuse("an indexer with at most 4 heads, of 128 values");
    if (is_sliced(shape)) continue;
    if (shape.latent) throw refuse("latent keys of 576 values, or of 512");
    if (shape.biased) throw refuse("heads of 128 values where scores have a bias by distance");
    if (shape.head_size != 64 && shape.head_size != 128 && shape.head_size != 256) {
      throw refuse("attention heads of 64 or 128 values, or of 96, 256 or 512, and this model's have " +
                   std::to_string(shape.head_size));
    }
    if (shape.heads_per_kv() > kMaxHeadsPerKv) throw refuse("at most 16 query heads for each KV head");
  }
  if (demands.delta_head_size > 0 && demands.delta_head_size != kDeltaHeadSize)
    throw refuse("recurrent heads of 128 values, and this model's have " +
                 std::to_string(demands.delta_head_size));
  if (demands.choosing_heads > 0 &&
      (demands.choosing_size != kIndexHeadSize || demands.choosing_heads > kMostChoosingHeads))
    throw refuse("an indexer with at most 128 heads, of 128 values");
  if (demands.widest_head > kWidestHead) throw refuse("latent heads of at most 512 values");
  if (demands.input_multiple % kGroup != 0) throw refuse("layer widths that are multiples of 32");
  return Offsets(card, demands).end;
}

CudaExecutor::CudaExecutor(Device& device, const Card& card, const Demands& demands)
    : card_(card),
      demands_(demands),
      scratch_(scratch_bytes(card, demands)),
      description_(device, description_bytes(demands)),
      lost_patience_(device, sizeof(uint32_t)),
      stream_(card.overlaps_kernels),
      patience_{UINT64_MAX, lost_patience_.as<uint32_t>()} {
  const Offsets offsets(card, demands);
  uint8_t* base = scratch_.data();
  device_description_ = base + offsets.description;
  image_ = base + offsets.image;
  gemm_input_ = {nullptr, reinterpret_cast<float*>(base + offsets.scales)};
  split_ = {reinterpret_cast<float*>(base + offsets.parts),
            reinterpret_cast<unsigned*>(base + offsets.counters)};
  index_scores_ = reinterpret_cast<float*>(base + offsets.index_scores);
  experts_.emplace(stream_, card_, pass_, patience_, demands.exact,
                   CudaExperts::Scratch{image_, gemm_input_, fragment_bytes_, scale_count(demands)});
}

void CudaExecutor::set_pass_scratch(std::span<uint8_t> memory) {
  gemm_input_.fragments = memory.data(), fragment_bytes_ = memory.size();
}

void CudaExecutor::upload(const Pass& pass) {
  size_t end = 0;
  const auto put = [&]<class T>(const std::vector<T>& items, size_t step = 1) {
    std::ranges::copy(items, reinterpret_cast<T*>(description_.data() + end));
    const size_t start = std::exchange(end, end + round_up(round_up(items.size(), step) * sizeof(T), 16));
    return reinterpret_cast<const T*>(device_description_ + start);
  };
  pass_.row_count = pass.size();
  pass_.row_rotations = demands_.rotations;
  if (!pass.rows.empty()) vocabulary_ = pass.vocabulary;
  logit_count_ = int(pass.logit_rows.size());
  pass_.rotations = put(pass.rotations);
  pass_.embeddings = put(pass.embeddings);
  pass_.tokens = put(pass.tokens);
  logit_rows_ = put(pass.logit_rows);
  pass_.masks = put(pass.masks);
  attention_plans_.resize(pass.groups.size());
  for (size_t group = 0; group < pass.groups.size(); ++group) {
    AttentionPlan& plan = attention_plans_[group];
    const KvShape& shape = demands_.groups[group];
    plan.tiles =
        put(is_sliced(shape) ? plan_sliced_attention(shape, pass, plan)
                             : plan_attention(shape, pass, card_.multiprocessors, demands_.exact, plan));
    plan.rows = put(pass.groups[group].rows);
    plan.staged = put(pass.groups[group].staged);
    plan.staged_count = int(pass.groups[group].staged.size());
  }
  recurrence_ = pass.recurrence.view(pass.size());
  recurrence_.chains = put(pass.recurrence.chains);
  recurrence_.saves = put(pass.recurrence.saves, kListStep);
  recurrence_.nodes = put(pass.recurrence.nodes, kListStep);
  recurrence_.steps = put(pass.recurrence.steps, kListStep);
  pass_.pages = put(pass.pages);  // last, since it alone grows while the shape stays the same
  collect({}, {{Transfer{device_description_, description_.data(), end}}});
  stream_.stop_overlap();
}

void CudaExecutor::run(const Pass& pass, bool repeatable, const std::function<void()>& operations,
                       const std::function<void()>& meanwhile) {
  const std::atomic_ref lost(*patience_.lost);
  lost = 0;
  if (std::exchange(is_replaying_, false)) finished_uploading_.wait_on_host();
  upload(pass);
  // Nothing on the host needs a replay's result, so it goes on while the next pass is prepared.
  if (pass.rows.empty()) {
    stream_.signal(finished_uploading_);
    is_replaying_ = true;
    return repeat(pass, [&] {
      replayed_tracks_.clear();
      operations();
      launch_keep(stream_, recurrence_, replayed_tracks_);
    });
  }
  repeatable ? repeat(pass, operations) : operations();
  meanwhile();
  if (repeatable) {
    stream_.synchronize();
  } else {
    stream_.signal(finished_);
    finished_.wait_on_host();
  }
  if (lost) {
    throw Error("The GPU waited " + std::to_string(patience_.nanoseconds / 1'000'000) +
                " ms for the CPU's share of a pass. Was ntx suspended, or is the host overloaded?");
  }
}

void CudaExecutor::repeat(const Pass& pass, const std::function<void()>& operations) {
  Shape shape{pass.rows.size(), pass.logit_rows.size(), pass.masks.size(),
              pass.drafts,      pass.serves_misses,     size_t(pass.vocabulary)};
  const auto& [nodes, steps, saves, chains, has_guesses] = pass.recurrence;
  shape.insert(shape.end(),
               {chains.size(), ceil_div(saves.size(), kListStep), ceil_div(nodes.size(), kListStep),
                ceil_div(steps.size(), kListStep), has_guesses});
  for (const AttentionPlan& plan : attention_plans_) {
    shape.insert(shape.end(),
                 {size_t(plan.tile_count), size_t(plan.staged_count), size_t(plan.split + plan.independent)});
  }
  // Drafts change their length from pass to pass, so a shape need not recur at once.
  const bool recurs = graphs_.contains(shape) || std::ranges::count(last_shapes_, shape) > 0;
  if (!recurs) last_shapes_[new_shapes_++ % last_shapes_.size()] = shape;
  if (recurs && pass.size() <= kMostRecordedRows) {
    replay(shape, operations);
  } else {
    operations();
  }
}

void CudaExecutor::replay(const Shape& shape, const std::function<void()>& operations) {
  if (graphs_.size() >= kMostGraphs && !graphs_.contains(shape))
    graphs_.erase(
        std::ranges::min_element(graphs_, {}, [](const auto& each) { return each.second.last_use; }));
  Recording& recording = graphs_.try_emplace(shape, stream_, operations).first->second;
  recording.last_use = ++replays_;
  recording.launch(stream_);
}

void CudaExecutor::embed(RowRange rows, WeightType type, int width, float scale, float* out) {
  PassView part = pass_;
  part.embeddings += rows.first, part.row_count = rows.count;
  launch_embed(stream_, part, type, width, scale, out);
}

void CudaExecutor::compute_rows(std::span<const RowWork> chain) {
  std::vector<RowWork> bound;
  for (const RowWork& work : chain)
    bound.push_back(work.in_pass(pass_.rotations, pass_.row_rotations, pass_.tokens));
  const int rows = chain[0].logit_rows_only ? logit_count_ : pass_.row_count;
  if (rows > 0) launch_rowwise(stream_, rows, bound, demands_.exact);
}

void CudaExecutor::select_blocks(const Indexing& indexing) {
  launch_select_blocks(stream_, card_.multiprocessors, pass_, attention_plans_[indexing.group].rows, indexing,
                       index_scores_);
}

void CudaExecutor::pool_blocks(const Pooling& pooling) {
  launch_pool(stream_, pass_, recurrence_, attention_plans_[pooling.entries.group].rows, pooling);
}

void CudaExecutor::choose_entries(const Choosing& choosing) {
  launch_choose(stream_, card_.multiprocessors, demands_, pass_,
                attention_plans_[choosing.entries.group].rows, choosing, index_scores_);
}

void CudaExecutor::convolve(const Convolution& convolution) {
  launch_convolve(stream_, recurrence_, convolution);
}

void CudaExecutor::apply_delta_rule(const DeltaRule& rule) { launch_delta_rule(stream_, recurrence_, rule); }

void CudaExecutor::keep(const Keeping& keeping) {
  const std::span tracks(keeping.tracks, keeping.count);
  if (!is_replaying_) return launch_keep(stream_, recurrence_, tracks);
  replayed_tracks_.insert(replayed_tracks_.end(), tracks.begin(), tracks.end());
}

void CudaExecutor::set_input(const Input& input) {
  input_ = {input.values,
            input.norm,
            input.up,
            input.logit_rows_only ? logit_rows_ : nullptr,
            input.logit_rows_only ? logit_count_ : pass_.row_count,
            input.width,
            input.norm_epsilon,
            input.clamped,
            input.silu,
            input.squared_relu};
  total_outputs_ = input.total_outputs;
  by_head_ = input.by_head;
  image_ready_ = false;
  gemm_input_in_bytes_.reset();
}

void CudaExecutor::multiply(std::span<const Product> products) {
  if (by_head_.rows > 0) {
    for (const Product& product : products) launch_by_head(stream_, card_, input_, by_head_, product);
    return;
  }
  std::vector<Product> for_integers, for_gemm[2];  // of halves, and of bytes
  for (const Product& product : products) {
    require(reinterpret_cast<uintptr_t>(product.weights) % 16 == 0, "weights on the GPU are 16-byte aligned");
    if (is_like_a_router(input_, total_outputs_, product)) {
      const Router router{input_.norm, reinterpret_cast<const float*>(product.weights), product.bias,
                          product.out, input_.norm_epsilon};
      launch_route(stream_, input_.rows, input_.values, input_.width, product.rows, product.out_stride,
                   {&router, 1});
      continue;
    }
    const bool quantized = block_shape(product.type).quantized();
    const bool integers = quantized && input_.rows <= kFewRows && !demands_.exact;
    (integers ? for_integers : for_gemm[quantized && card_.prefers_bytes]).push_back(product);
  }
  if (!for_integers.empty() && input_.rows == 1 && gemv_fits(input_.width)) {
    if (gemv_wants_image(input_) && !std::exchange(image_ready_, true))
      launch_gate_for_gemv(stream_, input_, image_);
    launch_gemv(stream_, card_, input_, image_, for_integers);
  } else if (!for_integers.empty()) {
    if (!std::exchange(image_ready_, true)) launch_image_for_few_rows(stream_, input_, image_);
    launch_few_rows(stream_, card_, input_, image_, total_outputs_, for_integers);
  }
  for (const bool bytes : {false, true}) {
    if (for_gemm[bytes].empty()) continue;
    const GemmInput prepared = gemm_input_.in_bytes(bytes);
    if (std::exchange(gemm_input_in_bytes_, bytes) != bytes) launch_gemm_input(stream_, input_, prepared);
    launch_gemm(stream_, card_, input_, prepared, total_outputs_, for_gemm[bytes], split_, demands_.exact);
  }
}

void CudaExecutor::send_input(const Mailbox& mailbox) { launch_send(stream_, input_, mailbox); }

void CudaExecutor::receive_outputs(const Mailbox& mailbox, std::span<const Product> products) {
  launch_await(stream_, {mailbox.answered, mailbox.ticket}, patience_);
  launch_receive(stream_, input_.rows, mailbox, products);
}

void CudaExecutor::post(std::span<const Transfer> transfers, Flag flag) {
  launch_post(stream_, transfers, flag);
}

void CudaExecutor::collect(Flag flag, std::span<const Transfer> transfers) {
  if (flag.word) launch_await(stream_, flag, patience_);
  launch_fetch(stream_, transfers);
}

void CudaExecutor::route(const float* values, int width, int experts, std::span<const Router> routers) {
  launch_route(stream_, pass_.row_count, values, width, experts, experts, routers);
}

void CudaExecutor::combine(const Combination& combination) {
  launch_combine(stream_, pass_.row_count, combination);
}

void CudaExecutor::attend(const Attention& attention) {
  const AttentionPlan& plan = attention_plans_[attention.group];
  if (plan.staged_count > 0 && !attention.only_stores) launch_stage_kv(stream_, plan, attention);
  if (is_sliced(attention.shape))
    return launch_sliced_attention(stream_, card_.multiprocessors, pass_, plan,
                                   attention_plans_[attention.listing.entries.group].rows, attention,
                                   split_.parts);
  launch_attention(stream_, card_.multiprocessors, pass_, plan, attention, split_);
}

void CudaExecutor::join_attention(const Attention& attention, const Mailbox& mailbox) {
  launch_await(stream_, {mailbox.answered, mailbox.ticket}, patience_);
  launch_join_attention(stream_, pass_.row_count, attention, mailbox.outputs);
}

void CudaExecutor::find_best(const float* logits, int* best) {
  launch_find_best(stream_, card_.multiprocessors, logits, logit_count_, demands_.vocab_size, vocabulary_,
                   best, split_);
}

void CudaExecutor::move_slots(const KvShape& shape, int layers, std::span<const SlotMove> moves) {
  launch_move_slots(stream_, shape, layers, moves);
}

void CudaExecutor::exchange(const Exchange& exchange) { launch_exchange(stream_, exchange); }

void CudaExecutor::draw(std::span<const DrawJob> jobs, int vocab_size) {
  launch_draws(stream_, card_.multiprocessors, jobs, vocab_size);
}

bool CudaExecutor::shortlist(std::span<Shortlist> lists) {
  launch_shortlists(stream_, lists, vocabulary_);
  stream_.synchronize();
  return true;
}

}  // namespace ntx::cuda
