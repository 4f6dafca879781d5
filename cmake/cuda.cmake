# Enables CUDA with the compiler that cuda_compiler.py has seen to work, and sets NTX_HAVE_CUDA.
set(NTX_HAVE_CUDA OFF)
if(NOT NTX_CUDA)
  return()
endif()

set(NTX_NVCC "${CMAKE_CUDA_COMPILER}" CACHE FILEPATH "The one nvcc to try")
if(NOT NTX_NVCC)
  set(NTX_NVCC "")  # which an earlier build may have left as NOTFOUND
endif()
execute_process(
  COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_LIST_DIR}/cuda_compiler.py --mode=${NTX_CUDA}
          --architecture=${NTX_CUDA_ARCH} --nvcc=${NTX_NVCC}
  OUTPUT_VARIABLE choice ERROR_VARIABLE problem RESULT_VARIABLE status)
if(NOT status EQUAL 0)
  message(FATAL_ERROR "${problem}")
endif()

function(read_list name)
  set(items "")
  string(JSON count LENGTH "${choice}" ${name})
  while(count GREATER 0)
    math(EXPR count "${count} - 1")
    string(JSON item GET "${choice}" ${name} ${count})
    list(PREPEND items "${item}")
  endwhile()
  set(${name} "${items}" PARENT_SCOPE)
endfunction()

foreach(name nvcc host_compiler remark)
  string(JSON ${name} GET "${choice}" ${name})
endforeach()
if(remark)
  message(WARNING "${remark}")
endif()
if(NOT nvcc)
  return()
endif()

read_list(architectures)
# The kernels differ only between the cards before sm_90 and the rest (cuda/ptx.cuh). So each of these groups is
# compiled to PTX once, for its oldest card. The last PTX is kept too: other cards compile it themselves.
set(CMAKE_CUDA_ARCHITECTURES OFF)
list(GET architectures 0 ptx)
foreach(architecture IN LISTS architectures)
  if(ptx LESS 90 AND architecture GREATER_EQUAL 90)
    set(ptx ${architecture})
  endif()
  string(APPEND CMAKE_CUDA_FLAGS " --generate-code=arch=compute_${ptx},code=sm_${architecture}")
endforeach()
string(APPEND CMAKE_CUDA_FLAGS " --generate-code=arch=compute_${ptx},code=compute_${ptx}")

# CMake's own trials of the compiler need these too.
read_list(flags)
foreach(flag IN LISTS flags)
  string(APPEND CMAKE_CUDA_FLAGS " \"${flag}\"")
endforeach()
set(CMAKE_CUDA_COMPILER ${nvcc})
if(host_compiler)
  set(CMAKE_CUDA_HOST_COMPILER ${host_compiler})
endif()
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--threads=2;--expt-relaxed-constexpr>")

# For C++ sources beside CUDA ones. FindCUDAToolkit would insist on a libcudart.so, which PyPI's toolkit lacks.
add_library(ntx_cuda_headers INTERFACE)
target_include_directories(ntx_cuda_headers SYSTEM INTERFACE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
set(NTX_HAVE_CUDA ON)
message(STATUS "Building for CUDA architectures ${architectures} with ${nvcc}")
