// Compiled twice for each instruction set: see kExact.
#include "cpu/simd_attention.h"
#include "cpu/simd_floating.h"
#include "cpu/simd_gates.h"
#include "cpu/simd_quantized.h"

namespace ntx::cpu {
namespace {

void multiply(const Product& product, RowRange weight_rows, const Activations& input, Scratch scratch,
              const uint8_t* next) {
  with_format(product.type, [&]<class F>(F) {
    if constexpr (F::kQuantized) {
      multiply_quantized<F>(product, weight_rows, input, scratch, next);
    } else {
      multiply_floating<F>(product, weight_rows, input);
    }
  });
}

}  // namespace

const Kernels NTX_KERNELS = {
    kLanes == 16 ? "avx512-vnni" : "avx2", gate, narrow, quantize, multiply, attend, update_matrix};

}  // namespace ntx::cpu
