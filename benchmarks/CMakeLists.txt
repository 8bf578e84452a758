find_package(benchmark REQUIRED)

detddp_add_target(bench_random SOURCES random.cpp LIBRARIES benchmark::benchmark)
detddp_add_target(bench_reduce SOURCES reduce.cpp LIBRARIES detddp_internals)
detddp_add_target(bench_traffic SOURCES traffic.cpp LIBRARIES detddp_internals)
if(DETDDP_BUILD_EXAMPLES)
  detddp_add_target(bench_trace SOURCES trace.cpp LIBRARIES detddp_internals example_parts)
endif()
