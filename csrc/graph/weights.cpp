#include "graph/weights.h"

namespace ntx {

Weights::Weights(Device& device, const ModelLayout& layout, const LoansByBorrower& loans, Loader& loader)
    : places_(layout.matrices.size()) {
  constexpr size_t kAlignment = 256;
  std::vector<size_t> pin_ends;  // none cuts a matrix
  size_t a_bytes = 0, b_bytes = 0;
  for (const std::vector<float>& values : layout.vectors) {
    vector_places_.push_back(a_bytes);
    a_bytes += round_up(values.size() * sizeof(float), kAlignment);
  }
  const size_t vector_bytes = a_bytes;
  for (const Borrower borrower : {kContext, kLongPass, kWindow}) {
    for (int loan = 0; loan < loans[borrower].count(); ++loan) {
      const int matrix = layout.loans[borrower][loan].matrix;
      if (matrix != kAbsent) places_[matrix].loans = &loans[borrower], places_[matrix].loan = loan;
    }
  }
  for (size_t i = 0; i < layout.matrices.size(); ++i) {
    const MatrixLayout& matrix = layout.matrices[i];
    // Tier B keeps each matrix's place within a block, so that the drive can write straight into it.
    const FileRange b_range = matrix.range(matrix.rows_a, matrix.rows_b);
    places_[i].a = a_bytes, places_[i].b = b_bytes + b_range.skew();
    if (!places_[i].loans) a_bytes += round_up(matrix.range(0, matrix.rows_a).bytes, kAlignment);
    if (matrix.rows_b == 0) continue;
    b_bytes += b_range.padded_bytes();
    if (pin_ends.empty() || pin_ends.back() / Loader::kPinBytes != b_bytes / Loader::kPinBytes)
      pin_ends.emplace_back();
    pin_ends.back() = b_bytes;
  }
  device_memory_ = device.allocate(a_bytes + kOverread);
  host_memory_ = std::make_unique<HostMemory>(device, b_bytes + kOverread, HostMemory::Pages::kReservedFirst);

  std::vector<float> vectors(vector_bytes / sizeof(float));
  for (size_t i = 0; i < layout.vectors.size(); ++i) {
    std::copy(layout.vectors[i].begin(), layout.vectors[i].end(),
              &vectors[vector_places_[i] / sizeof(float)]);
  }
  const std::unique_ptr<Queue> queue = device.create_queue();
  queue->copy(device_memory_->data(), vectors.data(), vector_bytes);
  queue->synchronize();

  for (size_t i = 0; i < layout.matrices.size(); ++i) {
    const MatrixLayout& matrix = layout.matrices[i];
    loader.to_device(matrix.range(0, matrix.rows_a), tier_a(int(i)));
    loader.to_host(matrix.range(matrix.rows_a, matrix.rows_b), host_memory_->data() + places_[i].b);
  }
  pins_.resize(pin_ends.size());
  for (size_t i = 0, start = 0; i < pins_.size(); start = pin_ends[i++]) {
    loader.pin(host_memory_->data() + start, pin_ends[i] - start, pins_[i]);
  }
}

uint8_t* Weights::tier_a(int matrix) const {
  const Place& place = places_[matrix];
  return place.loans ? place.loans->weights(place.loan) : device_memory_->data() + place.a;
}

const float* Weights::vector(int index) const {
  if (index == kAbsent) return nullptr;
  return reinterpret_cast<const float*>(device_memory_->data() + vector_places_.at(index));
}

}  // namespace ntx
