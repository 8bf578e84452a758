# A user's project. scripts/check_consumer.sh builds it outside the checkout.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)

if(DETDDP_GIT_URL)
  include(FetchContent)
  set(flags_before "${CMAKE_CXX_FLAGS} ${CMAKE_BUILD_TYPE} ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
  FetchContent_Declare(detddp GIT_REPOSITORY ${DETDDP_GIT_URL} GIT_TAG ${DETDDP_GIT_TAG})
  FetchContent_MakeAvailable(detddp)
  if(TARGET detddp_tests OR TARGET minimal OR
     NOT flags_before STREQUAL "${CMAKE_CXX_FLAGS} ${CMAKE_BUILD_TYPE} ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
    message(FATAL_ERROR "detddp added its tests or changed this project's settings")
  endif()
else()
  find_package(detddp 0.1 REQUIRED)
endif()

get_target_property(leaked detddp::detddp INTERFACE_COMPILE_OPTIONS)
if(leaked)
  message(FATAL_ERROR "detddp passes on the options ${leaked}")
endif()

add_executable(train minimal.cpp)
target_link_libraries(train PRIVATE detddp::detddp)
