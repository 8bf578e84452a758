find_package(CLI11 2.3 REQUIRED)
find_package(indicators REQUIRED)
find_package(ZLIB REQUIRED)
find_path(DETDDP_UTFCPP_INCLUDE_DIR utf8.h PATH_SUFFIXES utf8cpp REQUIRED)
# The C library has iconv, but a prefix with GNU libiconv has that one's header.
find_library(DETDDP_ICONV_LIBRARY iconv)

detddp_add_target(example_parts STATIC
  SOURCES common/progress.cpp common/trainer_flags.cpp train_images/idx_file.cpp
          train_images/idx_folder.cpp train_images/image_data.cpp train_images/models.cpp
          train_text/gpt.cpp train_text/text_file.cpp
  LIBRARIES CLI11::CLI11 indicators::indicators ZLIB::ZLIB $<$<BOOL:${DETDDP_ICONV_LIBRARY}>:${DETDDP_ICONV_LIBRARY}>)
target_include_directories(example_parts PUBLIC .)
target_include_directories(example_parts SYSTEM PUBLIC ${DETDDP_UTFCPP_INCLUDE_DIR})
target_compile_definitions(example_parts PRIVATE
  EXAMPLES_FASHION_MNIST="${PROJECT_SOURCE_DIR}/.cache/fashion-mnist")
detddp_warnings_as_errors(example_parts)

function(detddp_add_example name source)
  detddp_add_target(${name} SOURCES ${source} ${ARGN})
  detddp_warnings_as_errors(${name})
  target_include_directories(${name} PRIVATE .)
endfunction()

detddp_add_example(minimal minimal.cpp)
detddp_add_example(shared_generator shared_generator.cpp)
detddp_add_example(migration_before migration/before.cpp)
detddp_add_example(migration_after migration/after.cpp)
foreach(name train_images train_text fine_tune pretrained)
  detddp_add_example(${name} ${name}/main.cpp LIBRARIES example_parts)
endforeach()
