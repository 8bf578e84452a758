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

file(GLOB test_sources CONFIGURE_DEPENDS */*_test.cpp)
file(GLOB portable_sources CONFIGURE_DEPENDS portable/*_test.cpp)
set(standard_sources ${test_sources})
list(REMOVE_ITEM standard_sources ${portable_sources})
detddp_add_test_target(portable_tests SOURCES ${portable_sources} LIBRARIES test_support GTest::gtest_main)
detddp_add_test_target(detddp_tests SOURCES ${standard_sources} fuzz/readers.cpp fuzz/target.cpp
  LIBRARIES test_support example_parts tool_parts GTest::gtest_main)

target_compile_definitions(test_support PUBLIC DETDDP_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
detddp_add_test_target(test_worker SOURCES processes/worker.cpp LIBRARIES test_support)
detddp_add_test_target(operator_sweep SOURCES portable/operator_sweep.cpp LIBRARIES test_support)
detddp_add_test_target(faulty_trainer SOURCES tool/faulty_trainer.cpp LIBRARIES test_support)

set(test_environment
  "TSAN_OPTIONS=halt_on_error=1:suppressions=${CMAKE_CURRENT_SOURCE_DIR}/sanitizers/thread.supp"
  "LSAN_OPTIONS=print_suppressions=0:suppressions=${CMAKE_CURRENT_SOURCE_DIR}/sanitizers/leak.supp")

# One process for each suite, since loading LibTorch takes longer than most tests do.
foreach(source ${test_sources})
  file(STRINGS ${source} suites REGEX "^TEST(_F)?\\(")
  list(TRANSFORM suites REPLACE "^TEST(_F)?\\(([A-Za-z0-9]+),.*" "\\2")
  list(REMOVE_DUPLICATES suites)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
  set(program detddp_tests)
  if(source IN_LIST portable_sources)
    set(program portable_tests)
  endif()
  foreach(suite ${suites})
    add_test(NAME ${suite} COMMAND ${program} --gtest_filter=${suite}.* --gtest_brief=1)
    set_tests_properties(${suite} PROPERTIES TIMEOUT 900 ENVIRONMENT "${test_environment}"
                         SKIP_REGULAR_EXPRESSION "\\[  PASSED  \\] 0 tests\\..*\\[  SKIPPED \\]")
    if(suite MATCHES "^Slow")
      set_tests_properties(${suite} PROPERTIES LABELS slow)
    endif()
  endforeach()
endforeach()
