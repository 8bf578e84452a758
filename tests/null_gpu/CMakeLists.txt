file(GLOB library_sources CONFIGURE_DEPENDS library/*.cpp)
add_library(null_gpu MODULE ${library_sources})
detddp_configure(null_gpu)
detddp_compile_by_folder(null_gpu)
set_target_properties(null_gpu PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
target_include_directories(null_gpu PRIVATE .. ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
target_include_directories(null_gpu SYSTEM PRIVATE ${DETDDP_NCCL_INCLUDE_DIR})
# Not libtorch_cuda, which every shell between two programs would then load.
target_link_libraries(null_gpu PRIVATE torch_cpu c10_cuda)
# So that a request for the driver gets this library, even on a machine that has a real one.
target_link_options(null_gpu PRIVATE LINKER:-soname,libcuda.so.1)
configure_file(null-gpu.sh ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/null-gpu COPYONLY)

file(GLOB test_sources CONFIGURE_DEPENDS *_test.cpp)
detddp_add_test_program(null_gpu_tests SOURCES ${test_sources} LIBRARIES test_support GTest::gtest_main CUDA::cudart)
target_include_directories(null_gpu_tests PRIVATE ..)
target_include_directories(null_gpu_tests SYSTEM PRIVATE ${DETDDP_NCCL_INCLUDE_DIR})
add_dependencies(null_gpu_tests null_gpu detddp_tool train_images train_text gpu_counts)
