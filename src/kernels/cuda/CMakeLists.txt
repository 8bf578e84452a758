# No fused multiply-add and nothing approximate, so that a GPU gives the CPU's numbers.
set(exact_maths --fmad=false --ftz=false --prec-div=true --prec-sqrt=true)

if(CMAKE_VERSION VERSION_LESS 3.25.2)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()

add_library(detddp_cuda OBJECT launch.cu)
set_target_properties(detddp_cuda PROPERTIES CUDA_STANDARD 20 POSITION_INDEPENDENT_CODE ON CUDA_ARCHITECTURES OFF)
target_compile_options(detddp_cuda PRIVATE ${exact_maths} --expt-relaxed-constexpr)
target_include_directories(detddp_cuda PRIVATE ../.. ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(detddp_cuda PRIVATE c10)

# For a test that reads the instructions.
if(DETDDP_DEVELOPER)
  target_compile_options(detddp_cuda PRIVATE --keep --keep-dir=${CMAKE_CURRENT_BINARY_DIR})
endif()
