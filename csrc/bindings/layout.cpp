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

  py::class_<Limits>(module, "Limits")
      .def(py::init())
      .NTX_FIELD(Limits, context)
      .NTX_FIELD(Limits, kv_pages)
      .NTX_FIELD(Limits, exact)
      .NTX_FIELD(Limits, spilled_pages)
      .NTX_FIELD(Limits, spilled_frames)
      .NTX_FIELD(Limits, staged_pages)
      .NTX_FIELD(Limits, drops_for_context)
      .NTX_FIELD(Limits, kv_quantized)
      .NTX_FIELD(Limits, window_frames)
      .NTX_FIELD(Limits, max_rows)
      .NTX_FIELD(Limits, max_logit_rows)
      .NTX_FIELD(Limits, own_rows)
      .NTX_FIELD(Limits, slice_rows)
      .NTX_FIELD(Limits, helper_threads)
      .NTX_FIELD(Limits, shared_rows)
      .NTX_FIELD(Limits, device_states)
      .NTX_FIELD(Limits, host_states)
      .NTX_FIELD(Limits, guesses);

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
             return MatrixLayout{WeightType(type), width, rows, file, offset, rows_a, rows_b, {}, 1};
           }),
           py::arg("type_id"), py::arg("width"), py::arg("rows"), py::arg("file"), py::arg("offset"),
           py::arg("rows_a"), py::arg("rows_b"))
      .NTX_FIELD(MatrixLayout, scales)
      .NTX_FIELD(MatrixLayout, interleaving);

  py::class_<Loan>(module, "Loan").def(py::init<int, int, int>());
  py::class_<ExpertPool>(module, "ExpertPool").def(py::init<std::vector<int>, int, int>());
  py::class_<SharedRates>(module, "SharedRates").def(py::init<int, double, double>());
  py::class_<ExpertOptions>(module, "ExpertOptions")
      .def(py::init())
      .NTX_FIELD(ExpertOptions, pools)
      .NTX_FIELD(ExpertOptions, transit_bytes)
      .NTX_FIELD(ExpertOptions, landing_bytes)
      .NTX_FIELD(ExpertOptions, rates)
      .NTX_FIELD(ExpertOptions, predicted)
      .NTX_FIELD(ExpertOptions, predicted_layers)
      .NTX_FIELD(ExpertOptions, guessed_bytes)
      .NTX_FIELD(ExpertOptions, usage)
      .NTX_FIELD(ExpertOptions, usage_rows);

  py::class_<ModelLayout>(module, "ModelLayout")
      .def(py::init())
      .NTX_FIELD(ModelLayout, network)
      .NTX_FIELD(ModelLayout, limits)
      .NTX_FIELD(ModelLayout, matrices)
      .NTX_FIELD(ModelLayout, stream)
      .NTX_FIELD(ModelLayout, experts)
      .NTX_FIELD(ModelLayout, loans)
      .NTX_FIELD(ModelLayout, drops_chunk_loans)
      .def("add_vector", [](ModelLayout& layout,
                            const py::array_t<float, py::array::c_style | py::array::forcecast>& values) {
        layout.vectors.emplace_back(values.data(), values.data() + values.size());
        return layout.vectors.size() - 1;
      });
}

}  // namespace ntx
