find_package(Torch QUIET)
if(NOT Torch_FOUND)
  message(FATAL_ERROR "detddp needs LibTorch 2.10 or later. Add its folder to CMAKE_PREFIX_PATH, "
                      "or run ./dev build, which installs one.")
elseif(Torch_VERSION VERSION_LESS 2.10)
  message(FATAL_ERROR "detddp needs LibTorch 2.10 or later, but ${Torch_DIR} has ${Torch_VERSION}. "
                      "Put a newer one first in CMAKE_PREFIX_PATH.")
endif()

find_package(Threads REQUIRED)
find_package(TBB 2021.5 REQUIRED)
find_package(hwy 1.2 REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)

# xxHash is used as a header only, and few of its packages describe themselves to CMake.
find_path(DETDDP_XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
