#include "graph/model.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include "bindings/bindings.h"
#include "bindings/draws.h"

namespace py = pybind11;

namespace ntx {
namespace {

template <class T>
using Array = py::array_t<T, py::array::c_style | py::array::forcecast>;

void raise_pending_signal() {
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

std::vector<Row> to_rows(const py::sequence& from) {
  std::vector<Row> rows;
  for (const py::handle row : from) {
    const auto fields = row.cast<std::tuple<int, int, int, int, int, int, std::vector<int>>>();
    rows.push_back(std::make_from_tuple<Row>(fields));
  }
  return rows;
}

// A long prefill on the CPU should still answer to Ctrl-C. For use without the GIL.
std::function<void()> signal_watcher() {
  return [last_look = std::chrono::steady_clock::now()]() mutable {
    constexpr std::chrono::milliseconds kPatience{200};
    const auto now = std::chrono::steady_clock::now();
    if (now - last_look < kPatience) return;
    last_look = now;
    const py::gil_scoped_acquire locked;
    raise_pending_signal();
  };
}

std::vector<int> forward(Model& model, const py::sequence& python_rows, const PageTables& page_tables,
                         const py::sequence& python_draws, float weights_share, float kv_share) {
  const std::vector<Row> rows = to_rows(python_rows);
  const DrawSource draws = to_draws(python_draws);
  const py::gil_scoped_release unlocked;
  return model.forward(rows, page_tables, draws, {weights_share, kv_share}, signal_watcher());
}

void forward_layers(Model& model, const py::sequence& python_rows, const PageTables& page_tables,
                    const std::vector<int>& layers) {
  const std::vector<Row> rows = to_rows(python_rows);
  const py::gil_scoped_release unlocked;
  model.forward_layers(rows, page_tables, layers);
}

void forward_draft(Model& model, const py::sequence& python_rows, const PageTables& page_tables,
                   int vocabulary) {
  const std::vector<Row> rows = to_rows(python_rows);
  const py::gil_scoped_release unlocked;
  model.forward_draft(rows, page_tables, vocabulary);
}

void set_by_page(std::span<int> to, const Array<int>& from) {
  require(size_t(from.size()) == to.size(), "there is a number for each page");
  std::copy_n(from.data(), from.size(), to.begin());
}

std::vector<double> measure_layers(Model& model, const py::sequence& python_rows,
                                   const PageTables& page_tables) {
  const std::vector<Row> rows = to_rows(python_rows);
  const py::gil_scoped_release unlocked;
  return model.measure_layers(rows, page_tables, signal_watcher());
}

// For each row with logits, the tokens that are at least `least` likely, as (token, probability).
py::list likeliest(Model& model, size_t count, float temperature, float least) {
  const std::vector<Guess> guesses = model.reader().likeliest(count, temperature);
  py::list rows;
  for (size_t first = 0; first < guesses.size(); first += count) {
    py::list row;
    for (const Guess& guess : std::span(guesses).subspan(first, count)) {
      if (guess.probability > 0 && guess.probability >= least)
        row.append(py::make_tuple(guess.token, guess.probability));
    }
    rows.append(row);
  }
  return rows;
}

// Pinned, so that the link copies at its full rate, and aligned, so that a drive can write it directly.
struct Staging {
  Staging(std::shared_ptr<Device> owner, size_t bytes) : device(std::move(owner)), memory(*device, bytes) {}

  std::shared_ptr<Device> device;
  PinnedMemory memory;
};

template <auto Copy>
void copy_place(Model& model, int store, int index, size_t offset, const py::buffer& buffer) {
  const py::buffer_info bytes = buffer.request(true);
  require(bytes.ndim == 1 && bytes.strides[0] == 1, "a buffer is a row of bytes");
  const py::gil_scoped_release unlocked;
  (model.*Copy)({store, index}, offset, std::span(static_cast<uint8_t*>(bytes.ptr), size_t(bytes.size)));
}

py::list blocks_in_ram(Model& model, const std::vector<std::tuple<int, int, size_t, size_t>>& wanted) {
  std::vector<StatePiece> pieces;
  for (const auto& [store, index, offset, bytes] : wanted) pieces.push_back({{store, index}, offset, bytes});
  py::list views;
  for (const std::span blocks : model.blocks_in_ram(pieces)) {
    views.append(py::memoryview::from_memory(blocks.data(), py::ssize_t(blocks.size())));
  }
  return views;
}

const Mixture& mixture_of(const Model& model) {
  require(model.mixture() != nullptr, "the model is dense");
  return *model.mixture();
}

}  // namespace

void bind_model(py::module_& module) {
  module.attr("LOADERS") = Loader::kLoaders;
  module.attr("MAX_SHARED_ROWS") = CpuHelper::kMaxRows;
  module.def("footprint", [](const Device& device, const Network& network, const Limits& limits,
                             const MatrixLayout& embedding, size_t table_row_bytes) {
    const Footprint footprint = Model::footprint(device, network, limits, embedding, table_row_bytes);
    return std::tuple(footprint.kv_cache, footprint.kv_spilled, footprint.workspace, footprint.host,
                      footprint.recurrent, footprint.recurrent_host, footprint.borrowed,
                      footprint.window_spilled, footprint.window_frame);
  });
  module.def("sample", [](const Array<float>& logits, const py::object& draw) {
    require(logits.size() > 0, "there are no logits");
    std::vector<float> copy(logits.data(), logits.data() + logits.size());
    return sample(copy, to_draw(draw));
  });

  py::class_<Staging>(module, "Staging", py::buffer_protocol())
      .def(py::init<std::shared_ptr<Device>, size_t>())
      .def_buffer([](Staging& staging) {
        return py::buffer_info(staging.memory.data(), py::ssize_t(staging.memory.size()));
      });

  py::class_<Model>(module, "Model")
      .def(py::init([](std::shared_ptr<Device> device, std::shared_ptr<Source> source,
                       const ModelLayout& layout, const py::function& progress) {
        const py::gil_scoped_release unlocked;
        return std::make_unique<Model>(std::move(device), std::move(source), layout,
                                       [&](size_t done, size_t total) {
                                         const py::gil_scoped_acquire locked;
                                         raise_pending_signal();
                                         progress(done, total);
                                       });
      }))
      .def("forward", &forward)
      .def("forward_layers", &forward_layers)
      .def("measure_layers", &measure_layers)
      .def("loans_out",
           [](const Model& model) {
             return std::tuple(model.loans_out(kContext), model.loans_out(kLongPass),
                               model.loans_out(kRecurrent), model.loans_out(kWindow));
           })
      .def("set_window_frames",
           [](Model& model, int group, const Array<int>& frames) {
             set_by_page(model.window_frames(group), frames);
           })
      .def("set_states",
           [](Model& model, const Array<int>& owners, const Array<int>& checkpoints) {
             set_by_page(model.recurrent().owners(), owners);
             set_by_page(model.recurrent().checkpoints(), checkpoints);
           })
      .def("copy_state", &Model::copy_state, py::call_guard<py::gil_scoped_release>())
      .def(
          "accept",
          [](Model& model, const std::vector<std::pair<int, int>>& accepted) { model.accept(accepted); },
          py::call_guard<py::gil_scoped_release>())
      .def("empty_page", &Model::empty_page)
      .def("bytes_in", &Model::bytes_in)
      .def("save", &copy_place<&Model::save>)
      .def("restore", &copy_place<&Model::restore>)
      .def("blocks_in_ram", &blocks_in_ram)
      .def("stand_for",
           [](Model& model, int store, int index, int length, const std::vector<int>& tokens) {
             model.stand_for({store, index}, length, tokens);
           })
      .def("forward_draft", &forward_draft)
      .def("chosen_blocks", &Model::chosen_blocks)
      .def("likeliest", &likeliest)
      .def("stream",
           [](Model& model, int first, int count) {
             const std::vector<float> values = model.stream({first, count});
             return Array<float>(values.size(), values.data());
           })
      .def("draw", [](Model& model, const py::object& draw) { return model.reader().draw(to_draw(draw)); })
      .def("expert_counts",
           [](const Model& model) {
             const ExpertCounts counts = mixture_of(model).counts();
             return std::tuple(counts.rows, counts.uses[kOnDevice], counts.uses[kInRam],
                               counts.uses[kOnDrive], counts.predicted_uses, counts.cpu_bytes,
                               counts.link_bytes, counts.drive_bytes);
           })
      .def("expert_usage",
           [](const Model& model) {
             const ExpertUsage& usage = mixture_of(model).usage();
             return std::tuple(usage.rows(), usage.lasting());
           })
      .def("routes",
           [](const Model& model) {
             const std::vector<int>& routes = mixture_of(model).routes();
             return Array<int>(routes.size(), routes.data());
           })
      .def("start_trace", [](Model& model) { model.trace().start(); })
      .def("stop_trace",
           [](Model& model) {
             std::vector<std::tuple<std::string, std::string, size_t, double, double>> events;
             for (const Trace::Event& event : model.trace().stop()) {
               events.emplace_back(event.track, event.name, event.bytes, event.start, event.end);
             }
             return events;
           })
      .def("logits",
           [](Model& model, int row) {
             const std::span<float> logits = model.reader().logits(row);
             return Array<float>(logits.size(), logits.data());
           })
      .def(
          "copy_kv",
          [](Model& model, const std::vector<std::pair<int, int>>& moves) { model.copy_kv(moves); },
          py::call_guard<py::gil_scoped_release>());
}

}  // namespace ntx
