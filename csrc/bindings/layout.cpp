#include "graph/layout.h"

#include <pybind11/chrono.h>
#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include "bindings/bindings.h"

namespace py = pybind11;

namespace ntx {

#define NTX_FIELD(type, name) def_readwrite(#name, &type::name)

void bind_layout(py::module_& module) {
  module.attr("PAGE_SIZE") = kPageSize;

  py::class_<Dimensions>(module, "Dimensions")
      .def(py::init())
      .NTX_FIELD(Dimensions, layers)
      .NTX_FIELD(Dimensions, width)
      .NTX_FIELD(Dimensions, ffn_width)
      .NTX_FIELD(Dimensions, heads)
      .NTX_FIELD(Dimensions, kv_heads)
      .NTX_FIELD(Dimensions, head_size)
      .NTX_FIELD(Dimensions, vocab_size)
      .NTX_FIELD(Dimensions, norm_epsilon)
      .NTX_FIELD(Dimensions, rope_split_halves)
      .NTX_FIELD(Dimensions, attention_scale)
      .NTX_FIELD(Dimensions, embedding_scale)
      .NTX_FIELD(Dimensions, window)
      .NTX_FIELD(Dimensions, experts)
      .NTX_FIELD(Dimensions, active_experts)
      .NTX_FIELD(Dimensions, clamped_gate)
      .NTX_FIELD(Dimensions, context)
      .NTX_FIELD(Dimensions, kv_pages)
      .NTX_FIELD(Dimensions, spilled_pages)
      .NTX_FIELD(Dimensions, kv_quantized)
      .NTX_FIELD(Dimensions, max_rows)
      .NTX_FIELD(Dimensions, max_logit_rows);

  py::class_<StreamOptions>(module, "StreamOptions")
      .def(py::init())
      .NTX_FIELD(StreamOptions, slot_bytes)
      .NTX_FIELD(StreamOptions, copy_slots)
      .NTX_FIELD(StreamOptions, read_slots)
      .NTX_FIELD(StreamOptions, timeout)
      .NTX_FIELD(StreamOptions, jitter);

  py::class_<MatrixLayout>(module, "MatrixLayout")
      .def(py::init([](int type, int width, int rows, int file, uint64_t offset, int rows_a, int rows_b) {
             require(block_shape(WeightType(type)).weights > 0, "unknown weight type");
             return MatrixLayout{WeightType(type), width, rows, file, offset, rows_a, rows_b};
           }),
           py::arg("type_id"), py::arg("width"), py::arg("rows"), py::arg("file"), py::arg("offset"),
           py::arg("rows_a"), py::arg("rows_b"));

  py::class_<LayerLayout>(module, "LayerLayout")
      .def(py::init())
      .NTX_FIELD(LayerLayout, query)
      .NTX_FIELD(LayerLayout, key)
      .NTX_FIELD(LayerLayout, value)
      .NTX_FIELD(LayerLayout, attention_output)
      .NTX_FIELD(LayerLayout, gate)
      .NTX_FIELD(LayerLayout, up)
      .NTX_FIELD(LayerLayout, down)
      .NTX_FIELD(LayerLayout, attention_norm)
      .NTX_FIELD(LayerLayout, ffn_norm)
      .NTX_FIELD(LayerLayout, query_bias)
      .NTX_FIELD(LayerLayout, key_bias)
      .NTX_FIELD(LayerLayout, value_bias)
      .NTX_FIELD(LayerLayout, output_bias)
      .NTX_FIELD(LayerLayout, sinks)
      .NTX_FIELD(LayerLayout, router)
      .NTX_FIELD(LayerLayout, router_bias)
      .NTX_FIELD(LayerLayout, gate_bias)
      .NTX_FIELD(LayerLayout, up_bias)
      .NTX_FIELD(LayerLayout, down_bias)
      .NTX_FIELD(LayerLayout, windowed)
      .NTX_FIELD(LayerLayout, query_norm)
      .NTX_FIELD(LayerLayout, key_norm);

  py::class_<ExpertPool>(module, "ExpertPool").def(py::init<std::vector<int>, int, int>());
  py::class_<SharedRates>(module, "SharedRates").def(py::init<int, double, double>());
  py::class_<ExpertOptions>(module, "ExpertOptions")
      .def(py::init())
      .NTX_FIELD(ExpertOptions, pools)
      .NTX_FIELD(ExpertOptions, transit_bytes)
      .NTX_FIELD(ExpertOptions, rates)
      .NTX_FIELD(ExpertOptions, predicted)
      .NTX_FIELD(ExpertOptions, usage)
      .NTX_FIELD(ExpertOptions, usage_rows);

  py::class_<ModelLayout>(module, "ModelLayout")
      .def(py::init())
      .NTX_FIELD(ModelLayout, dims)
      .NTX_FIELD(ModelLayout, rope_frequencies)
      .NTX_FIELD(ModelLayout, rope_magnitude)
      .NTX_FIELD(ModelLayout, matrices)
      .NTX_FIELD(ModelLayout, layers)
      .NTX_FIELD(ModelLayout, embedding)
      .NTX_FIELD(ModelLayout, output)
      .NTX_FIELD(ModelLayout, output_norm)
      .NTX_FIELD(ModelLayout, stream)
      .NTX_FIELD(ModelLayout, experts)
      .NTX_FIELD(ModelLayout, helper_threads)
      .def("add_vector", [](ModelLayout& layout,
                            const py::array_t<float, py::array::c_style | py::array::forcecast>& values) {
        layout.vectors.emplace_back(values.data(), values.data() + values.size());
        return layout.vectors.size() - 1;
      });
}

}  // namespace ntx
