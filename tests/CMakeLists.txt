find_package(GTest REQUIRED)

# Tests spend their time in the library, so they are built unoptimised, which is far quicker.
function(detddp_add_test_target target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "STATIC" "" "SOURCES;LIBRARIES")
  if(arg_STATIC)
    add_library(${target} STATIC ${arg_SOURCES})
    target_precompile_headers(${target} PRIVATE <torch/torch.h> <gtest/gtest.h>)
  else()
    add_executable(${target} ${arg_SOURCES})
    target_precompile_headers(${target} REUSE_FROM test_support)
  endif()
  detddp_configure(${target})
  detddp_compile_by_folder(${target})
  target_compile_options(${target} PRIVATE -O0)
  target_include_directories(${target} PRIVATE .)
  target_link_libraries(${target} PUBLIC detddp::detddp detddp_internals ${arg_LIBRARIES})
endfunction()

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
detddp_add_test_target(test_support STATIC SOURCES ${support_sources} LIBRARIES GTest::gtest)

target_compile_definitions(test_support PUBLIC DETDDP_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
detddp_add_test_target(test_worker SOURCES processes/worker.cpp LIBRARIES test_support)
detddp_add_test_target(operator_sweep SOURCES portable/operator_sweep.cpp LIBRARIES test_support)
detddp_add_test_target(faulty_trainer SOURCES tool/faulty_trainer.cpp LIBRARIES test_support)

set(test_environment
  "TSAN_OPTIONS=halt_on_error=1:suppressions=${CMAKE_CURRENT_SOURCE_DIR}/sanitizers/thread.supp"
  "LSAN_OPTIONS=print_suppressions=0:suppressions=${CMAKE_CURRENT_SOURCE_DIR}/sanitizers/leak.supp")

function(detddp_add_suite name program suite)
  add_test(NAME ${name} COMMAND ${program} --gtest_filter=${suite}.* --gtest_brief=1)
  set_tests_properties(${name} PROPERTIES TIMEOUT 900 ENVIRONMENT "${test_environment};${ARGN}"
    SKIP_REGULAR_EXPRESSION "\\[  PASSED  \\] 0 tests\\..\\[  SKIPPED \\]")
  if(name MATCHES "^(Slow|Gpu)")
    string(TOLOWER ${CMAKE_MATCH_1} label)
    set_tests_properties(${name} PROPERTIES LABELS ${label})
  endif()
endfunction()

# One process for each suite, since loading LibTorch takes longer than most tests do.
function(detddp_add_test_program program)
  detddp_add_test_target(${program} ${ARGN})
  get_target_property(sources ${program} SOURCES)
  foreach(source ${sources})
    file(STRINGS ${source} suites REGEX "^TEST(_F)?\\(")
    list(TRANSFORM suites REPLACE "^TEST(_F)?\\(([A-Za-z0-9]+),.*" "\\2")
    list(REMOVE_DUPLICATES suites)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
    foreach(suite ${suites})
      detddp_add_suite(${suite} ${program} ${suite})
      if(suite MATCHES "^Device(.*)")
        detddp_add_suite(Gpu${CMAKE_MATCH_1} ${program} ${suite} DETDDP_TEST_GPU=1 NCCL_SOCKET_IFNAME=lo)
      endif()
    endforeach()
  endforeach()
endfunction()

# Level Portable and the simulated GPUs each change a process for good, so they have their own.
file(GLOB standard_sources CONFIGURE_DEPENDS */*_test.cpp)
file(GLOB portable_sources CONFIGURE_DEPENDS portable/*_test.cpp)
file(GLOB_RECURSE device_sources CONFIGURE_DEPENDS device/*.cpp)
list(REMOVE_ITEM standard_sources ${portable_sources} ${device_sources})
detddp_add_test_program(detddp_tests SOURCES ${standard_sources} fuzz/readers.cpp fuzz/target.cpp
  LIBRARIES test_support example_parts tool_parts GTest::gtest_main)
detddp_add_test_program(portable_tests SOURCES ${portable_sources} LIBRARIES test_support GTest::gtest_main)
detddp_add_test_program(device_tests SOURCES ${device_sources} LIBRARIES test_support)

include(docs/Listings.cmake)
detddp_extract_listings(${CMAKE_CURRENT_BINARY_DIR}/listings.cpp)
add_library(listings OBJECT ${CMAKE_CURRENT_BINARY_DIR}/listings.cpp)
detddp_configure(listings)
target_compile_options(listings PRIVATE -w)
target_include_directories(listings PRIVATE .)
target_link_libraries(listings PRIVATE detddp::detddp)
target_precompile_headers(listings REUSE_FROM detddp_pch)

if(DETDDP_CUDA)
  add_test(NAME Ptx COMMAND ${CMAKE_COMMAND} -DFOLDER=${PROJECT_BINARY_DIR}/src/cuda
           -P ${CMAKE_CURRENT_SOURCE_DIR}/device/check_ptx.cmake)
endif()
if(DETDDP_INSTALL)
  add_test(NAME SlowPackage COMMAND ${PROJECT_SOURCE_DIR}/scripts/check_consumer.sh package ${PROJECT_BINARY_DIR})
  set_tests_properties(SlowPackage PROPERTIES LABELS slow)
endif()
