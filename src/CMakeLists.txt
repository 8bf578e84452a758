file(GLOB sources CONFIGURE_DEPENDS
  audit/*.cpp checkpoint/*.cpp data/*.cpp job/*.cpp random/*.cpp reduce/*.cpp replica/*.cpp support/*.cpp
  transport/*.cpp)
add_library(detddp ${sources})
add_library(detddp::detddp ALIAS detddp)
detddp_configure(detddp)
detddp_warnings_as_errors(detddp)
target_precompile_headers(detddp REUSE_FROM detddp_pch)

target_include_directories(detddp PUBLIC ${PROJECT_SOURCE_DIR}/include PRIVATE .)
target_include_directories(detddp SYSTEM PRIVATE ${DETDDP_XXHASH_INCLUDE_DIR})
target_link_libraries(detddp PUBLIC torch 
  PRIVATE TBB::tbb hwy::hwy nlohmann_json::nlohmann_json Threads::Threads ${CMAKE_DL_LIBS})

# These leave loops over scalar code to the compiler's vectoriser, and need nothing from LibTorch.
set_source_files_properties(random/cpu_kernels.cpp reduce/sum_kernel.cpp PROPERTIES
  COMPILE_OPTIONS "$<$<NOT:$<OR:$<CONFIG:Debug>,$<BOOL:${DETDDP_SANITIZE}>>>:-O3>"
  SKIP_PRECOMPILE_HEADERS ON)

# LibTorch's Gloo header includes these five, which its packages lack.
set(gloo_headers ${CMAKE_CURRENT_BINARY_DIR}/gloo_headers)
foreach(header algorithm.h common/error.h context.h rendezvous/store.h transport/device.h)
  file(CONFIGURE OUTPUT ${gloo_headers}/gloo/${header}
       CONTENT "#include \"transport/gloo_declarations.h\"\n")
endforeach()
set_source_files_properties(transport/gloo_backend.cpp PROPERTIES INCLUDE_DIRECTORIES ${gloo_headers})

set_source_files_properties(audit/environment.cpp PROPERTIES
  COMPILE_DEFINITIONS DETDDP_VERSION="${PROJECT_VERSION}")

# For this project's own programs that reach behind the public headers.
add_library(detddp_internals INTERFACE)
target_include_directories(detddp_internals INTERFACE .)
target_include_directories(detddp_internals SYSTEM INTERFACE ${DETDDP_XXHASH_INCLUDE_DIR})
target_link_libraries(detddp_internals INTERFACE hwy::hwy nlohmann_json::nlohmann_json)

if(DETDDP_BUILD_TOOL)
  add_subdirectory(cli)
endif()
