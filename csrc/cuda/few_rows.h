// A few rows of input times quantised weights, at little more than the cost of one.
#pragma once

#include "cuda/kernels.h"

namespace ntx::cuda {

constexpr int kFewRows = 16;  // the GEMM is faster for more

size_t few_rows_image_bytes(int width);
void launch_image_for_few_rows(Stream& stream, const InputView& input, uint8_t* image);
// `total_outputs` are of the whole matrices, so that no bit depends on how those are cut.
void launch_few_rows(Stream& stream, const Card& card, const InputView& input, const uint8_t* image,
                     int total_outputs, std::span<const Product> products);
void load_few_rows_kernels();

}  // namespace ntx::cuda
