#include "probe/kernel_rates.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <random>

#include "core/error.h"
#include "cpu/multiplier.h"
#include "probe/race.h"
#include "quant/formats.h"

namespace ntx::probe {
namespace {

// With equal weights, all lanes would look up one entry of a codebook, which is faster.
void fill_with_noise(Device& device, Memory& memory, size_t bytes) {
  std::vector<uint8_t> noise(lesser(bytes, kMiB));
  std::ranges::generate(noise, std::minstd_rand());
  const auto queue = device.create_queue();
  for (size_t at = 0; at < bytes; at += noise.size())
    queue->copy(memory.data() + at, noise.data(), lesser(noise.size(), bytes - at));
  queue->synchronize();
}

}  // namespace

std::vector<std::pair<double, double>> kernel_rates(Device* device, int threads, WeightType type, int width,
                                                    const std::vector<int>& row_counts, size_t buffer_bytes,
                                                    double seconds) {
  const BlockShape shape = block_shape(type);
  require(threads > 0 && shape.weights > 0 && width > 0 && width % shape.weights == 0 &&
              !row_counts.empty() && std::ranges::min(row_counts) > 0,
          "not a product that can be timed");
  const size_t row_bytes = shape.bytes_for(width);
  const int most_rows = std::ranges::max(row_counts);
  const int weight_rows = int(greater<size_t>(1, lesser(buffer_bytes, 128 * kMiB) / row_bytes));
  const size_t matrix_bytes = weight_rows * row_bytes,
               matrices = greater<size_t>(1, buffer_bytes / matrix_bytes);

  ThreadPool pool(threads);
  const HostMemory weights(matrices * matrix_bytes);
  // A byte that makes ordinary numbers in every format; subnormal ones would be slow.
  pool.for_each(int(matrices),
                [&](int i, int) { std::memset(weights.data() + i * matrix_bytes, 0x2c, matrix_bytes); });
  const std::vector<float> input(size_t(most_rows) * width, 1.0f);
  std::vector<float> out(size_t(most_rows) * weight_rows);
  cpu::Multiplier multiplier(width, most_rows, pool, *cpu::usable_kernels().front());

  size_t turn = 0;
  std::vector<Step> steps = {[&] {
    const Product product{weights.data() + turn++ % matrices * matrix_bytes,
                          type,
                          weight_rows,
                          nullptr,
                          out.data(),
                          weight_rows};
    multiplier.multiply({&product, 1});
    return matrix_bytes;
  }};
  std::optional<LinkLoad> link;
  if (device) steps.push_back(link.emplace(*device, buffer_bytes / 4).step());

  std::vector<std::pair<double, double>> results;
  for (const int rows : row_counts) {
    multiplier.set_input({.values = input.data(), .width = width}, rows);
    const std::vector<double> rates = race(steps, seconds);
    results.emplace_back(rates.front(), device ? rates.back() : 0);
  }
  return results;
}

double product_rate(Device& device, WeightType type, int width, int outputs, int rows, double seconds) {
  const BlockShape shape = block_shape(type);
  require(shape.weights > 0 && width > 0 && width % shape.weights == 0 && outputs > 0 && rows > 0,
          "not a product that can be timed");
  Demands demands;
  demands.max_rows = rows;
  demands.widest_input = demands.input_multiple = width;
  demands.widest_output = outputs;
  const auto weights = device.allocate(shape.bytes_for(width) * outputs + kOverread),
             input = device.allocate(sizeof(float) * rows * width),
             out = device.allocate(sizeof(float) * rows * outputs);
  if (!device.is_host()) fill_with_noise(device, *weights, shape.bytes_for(width) * outputs);
  const size_t scratch_bytes = device.pass_scratch_bytes(demands, rows);
  const auto scratch = device.allocate(scratch_bytes);
  const auto executor = device.create_executor(demands);
  executor->set_pass_scratch({scratch->data(), scratch_bytes});
  Pass pass;
  pass.rows.resize(rows);
  const Product product{weights->data(), type, outputs, nullptr, out->as<float>(), outputs};
  const int repeats = device.is_host() ? 1
                      : rows > 1       ? 8
                                       : 48;  // so that waiting for the device hardly counts
  const auto operations = [&] {
    executor->set_input({.values = input->as<float>(), .width = width, .total_outputs = outputs});
    for (int i = 0; i < repeats; ++i) executor->multiply({&product, 1});
  };
  const Step step = [&] {
    executor->run(pass, false, operations, [] {});
    return size_t(repeats) * rows * width * outputs;
  };
  step();
  return race({step}, seconds).front();
}

}  // namespace ntx::probe
