find_package(CLI11 2.3 REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
detddp_add_target(detddp_tool SOURCES ${sources} LIBRARIES detddp_internals CLI11::CLI11)
detddp_warnings_as_errors(detddp_tool)
set_target_properties(detddp_tool PROPERTIES OUTPUT_NAME detddp)
set_source_files_properties(main.cpp PROPERTIES
  COMPILE_DEFINITIONS DETDDP_VERSION="${PROJECT_VERSION}" SKIP_PRECOMPILE_HEADERS ON)
