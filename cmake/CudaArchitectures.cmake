# Sets TORCH_CUDA_ARCH_LIST before find_package(Torch), which discards CMAKE_CUDA_ARCHITECTURES, and
# with neither asks the machine for a GPU that it may not have.

find_program(DETDDP_NVCC NAMES ${CMAKE_CUDA_COMPILER} $ENV{CUDACXX} nvcc
             HINTS ${CUDAToolkit_ROOT}/bin PATHS /usr/local/cuda/bin)
if(NOT DETDDP_NVCC)
  return()
endif()
execute_process(COMMAND ${DETDDP_NVCC} --list-gpu-arch OUTPUT_VARIABLE listing)
string(REGEX MATCHALL "[0-9]+" known_architectures "${listing}")
list(SORT known_architectures COMPARE NATURAL)
list(TRANSFORM known_architectures REPLACE "(.)$" ".\\1")

if(NOT TORCH_CUDA_ARCH_LIST)
  set(TORCH_CUDA_ARCH_LIST $ENV{TORCH_CUDA_ARCH_LIST})
endif()
if(NOT TORCH_CUDA_ARCH_LIST AND CMAKE_CUDA_ARCHITECTURES MATCHES "^[0-9]")
  foreach(architecture ${CMAKE_CUDA_ARCHITECTURES})
    string(REGEX REPLACE "^([0-9]+)([0-9][af]?)" "\\1.\\2" architecture ${architecture})
    string(REGEX REPLACE "-virtual|-real\\+PTX" "" architecture ${architecture}+PTX)
    list(APPEND TORCH_CUDA_ARCH_LIST ${architecture})
  endforeach()
elseif(NOT TORCH_CUDA_ARCH_LIST AND CMAKE_CUDA_ARCHITECTURES STREQUAL "all")
  set(TORCH_CUDA_ARCH_LIST ${known_architectures})
elseif(NOT TORCH_CUDA_ARCH_LIST)
  # The oldest, and the first of each later generation, whose code the rest of it runs too.
  set(TORCH_CUDA_ARCH_LIST ${known_architectures})
  list(POP_FRONT TORCH_CUDA_ARCH_LIST oldest)
  list(FILTER TORCH_CUDA_ARCH_LIST INCLUDE REGEX "\\.0$")
  list(PREPEND TORCH_CUDA_ARCH_LIST ${oldest}+PTX)
endif()

string(REGEX MATCHALL "[0-9]+\\.[0-9]" asked "${TORCH_CUDA_ARCH_LIST}")
set(unknown_architectures ${asked})
list(REMOVE_ITEM unknown_architectures ${known_architectures})
if(unknown_architectures)
  list(JOIN known_architectures " " known)
  message(FATAL_ERROR "${DETDDP_NVCC} does not know the GPU architecture ${unknown_architectures}. It "
    "knows ${known}. Choose among those in TORCH_CUDA_ARCH_LIST or CMAKE_CUDA_ARCHITECTURES, or "
    "use a CUDA toolkit of that GPU's time.")
endif()
