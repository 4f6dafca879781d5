#pragma once

#include "cuda/kernels.h"

namespace ntx::cuda {

constexpr int kWidestHead = 512;
void launch_by_head(Stream& stream, const Card& card, const InputView& input, const ByHead& by_head,
                    const Product& product);

}  // namespace ntx::cuda
