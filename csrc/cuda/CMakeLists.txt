set(NTX_CUDA_SOURCES attention.cu device.cpp draw.cu executor.cpp few_rows.cu gemm.cu gemv.cu indexer.cu
                     kv_moves.cu mixture.cu recurrence.cu resources.cpp rowwise.cu sampling.cu small_kernels.cu
                     by_head.cu pooling.cu sliced_attention.cu experts.cpp grouped_gemm.cu gemm_input.cu misses.cu
                     chains.cu narrow_gemm.cu ../core/host_memory.cpp)
list(TRANSFORM NTX_CUDA_SOURCES PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
set_property(GLOBAL PROPERTY NTX_CUDA_SOURCES ${NTX_CUDA_SOURCES})

if(NOT NTX_HAVE_CUDA)
  return()
endif()

# The runtime is linked in, and it loads the driver on demand, so this library opens on any host.
# Every token pays for a register that these kernels spill.
set_source_files_properties(gemv.cu PROPERTIES COMPILE_OPTIONS -Xptxas=--warn-on-spills)
add_library(ntx_cuda MODULE ${NTX_CUDA_SOURCES})
target_link_libraries(ntx_cuda PRIVATE ntx_cuda_headers)
install(TARGETS ntx_cuda DESTINATION ntx)
