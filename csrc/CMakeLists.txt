include_directories(${CMAKE_CURRENT_SOURCE_DIR})

# The same source for each instruction set; cpu/device.cpp chooses at run time.
function(add_simd_kernels name variable exact)
  add_library(${name} OBJECT cpu/simd_kernels.cpp)
  target_compile_definitions(${name} PRIVATE NTX_KERNELS=${variable} NTX_EXACT_KERNELS=${exact})
  # GCC's own AVX-512 headers trip its warnings about uninitialised values.
  target_compile_options(${name} PRIVATE -mavx2 -mfma -mf16c ${ARGN} -Wno-ignored-attributes -Wno-uninitialized
                                         $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
endfunction()
set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
add_simd_kernels(ntx_avx2 kAvx2Kernels false)
add_simd_kernels(ntx_avx512 kAvx512Kernels false ${avx512})
# The compiler would fuse a product and a sum in one kernel and not in its twin.
add_simd_kernels(ntx_exact_avx2 kExactAvx2Kernels true -ffp-contract=off)
add_simd_kernels(ntx_exact_avx512 kExactAvx512Kernels true -ffp-contract=off ${avx512})

add_library(
  ntx_core OBJECT
  core/host_memory.cpp
  core/thread_pool.cpp
  cpu/attention.cpp
  cpu/device.cpp
  cpu/executor.cpp
  cpu/experts.cpp
  cpu/indexer.cpp
  cpu/multiplier.cpp
  cpu/recurrence.cpp cpu/pooling.cpp
  cpu/reference.cpp
  experts/cache.cpp
  experts/division.cpp
  experts/landing.cpp
  experts/reader.cpp
  experts/routes.cpp
  graph/cpu_helper.cpp
  graph/device_sampler.cpp
  graph/drive_misses.cpp
  graph/embedder.cpp
  graph/guesser.cpp
  graph/head_start.cpp
  graph/layout.cpp
  graph/logit_reader.cpp
  graph/misses.cpp
  graph/mixture.cpp
  graph/mixture_ahead.cpp
  graph/mixture_picked.cpp
  graph/mixture_shared.cpp
  graph/model.cpp
  graph/model_loans.cpp
  graph/model_slices.cpp
  graph/model_state.cpp
  graph/ngram_table.cpp
  graph/pass_builder.cpp
  graph/program.cpp
  graph/residual_meter.cpp
  graph/row_chain.cpp
  graph/sampler.cpp
  graph/schedule.cpp
  graph/shared_attention.cpp
  graph/sizes.cpp
  graph/weights.cpp
  probe/bandwidth.cpp
  probe/kernel_rates.cpp
  probe/paced_device.cpp
  probe/race.cpp
  state/loans.cpp
  state/page_frames.cpp
  state/recurrent_store.cpp
  state/store.cpp
  stream/file_source.cpp
  stream/loader.cpp
  stream/model_files.cpp
  stream/request_runner.cpp
  stream/ring.cpp
  stream/row_reader.cpp
  stream/streamer.cpp)
target_link_libraries(ntx_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

find_path(URING_INCLUDE_DIR liburing.h)
find_library(URING_LIBRARY uring)
if(URING_INCLUDE_DIR AND URING_LIBRARY)
  set_source_files_properties(stream/request_runner.cpp PROPERTIES COMPILE_DEFINITIONS NTX_HAVE_LIBURING)
  target_include_directories(ntx_core PRIVATE ${URING_INCLUDE_DIR})
  target_link_libraries(ntx_core PUBLIC ${URING_LIBRARY})
else()
  message(STATUS "liburing was not found: the drive will be read by threads")
endif()

pybind11_add_module(_native NO_EXTRAS bindings/devices.cpp bindings/draws.cpp bindings/layout.cpp
                    bindings/model.cpp bindings/module.cpp bindings/network.cpp bindings/probes.cpp
                    bindings/sources.cpp)
target_compile_options(_native PRIVATE -O1)
target_link_libraries(_native PRIVATE ntx_core ntx_avx2 ntx_avx512 ntx_exact_avx2 ntx_exact_avx512)
install(TARGETS _native DESTINATION ntx)

add_subdirectory(encode)
add_subdirectory(cuda)
add_subdirectory(nvme)
