#include <dlfcn.h>
#include <pybind11/stl.h>

#include "bindings/bindings.h"
#include "core/error.h"
#include "cpu/device.h"
#include "graph/sizes.h"

namespace py = pybind11;

namespace ntx {
namespace {

// The CUDA back end is a library of its own, so that a CPU run never loads it. It is never unloaded.
std::shared_ptr<Device> open_cuda(const std::string& library) {
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = handle ? dlsym(handle, "ntx_open_cuda") : nullptr;
  if (!entry) throw Error(std::string("Cannot load the CUDA back end: ") + dlerror());
  return std::shared_ptr<Device>(reinterpret_cast<Device* (*)()>(entry)());
}

}  // namespace

void bind_devices(py::module_& module) {
  py::class_<Device, std::shared_ptr<Device>>(module, "Device")
      .def_property_readonly("name", &Device::name)
      .def_property_readonly("address", &Device::address)
      .def_property_readonly("is_host", &Device::is_host)
      // Raises an error if its kernels cannot run that network.
      .def("check",
           [](const Device& device, const Network& network) {
             const Limits least{.context = 1,
                                .kv_pages = 1,
                                .window_frames = std::vector<int>(network.groups.size()),
                                .max_rows = 1,
                                .max_logit_rows = 1};
             device.scratch_bytes(Sizes(network, least, device).demands);
           })
      .def("capacity", [](const Device& device) {
        const Device::Capacity capacity = device.capacity();
        return std::pair(capacity.free, capacity.total);
      });
  module.def("open_cpu", &cpu::open_device, py::arg("threads"), py::arg("kernels") = "");
  module.def("imagine_card", &cpu::imagine_card);
  module.def("open_cuda", &open_cuda, py::arg("library"), py::call_guard<py::gil_scoped_release>());
  module.def("cpu_kernels", [] {
    std::vector<std::string> names;
    for (const cpu::Kernels* kernels : cpu::usable_kernels()) names.emplace_back(kernels->name);
    return names;
  });
}

}  // namespace ntx
