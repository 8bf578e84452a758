find_package(CLI11 2.3 REQUIRED)
find_package(indicators REQUIRED)
find_package(ZLIB REQUIRED)

detddp_add_target(minimal SOURCES minimal.cpp)
detddp_add_target(shared_generator SOURCES shared_generator.cpp)

detddp_add_target(example_parts STATIC
  SOURCES common/progress.cpp common/trainer_flags.cpp train_images/idx_file.cpp
          train_images/image_data.cpp train_images/models.cpp
  LIBRARIES CLI11::CLI11 indicators::indicators ZLIB::ZLIB)
target_include_directories(example_parts PUBLIC .)
target_compile_definitions(example_parts PRIVATE
  EXAMPLES_FASHION_MNIST="${PROJECT_SOURCE_DIR}/.cache/fashion-mnist")

detddp_add_target(train_images SOURCES train_images/main.cpp LIBRARIES example_parts)

foreach(target minimal shared_generator example_parts train_images)
  detddp_warnings_as_errors(${target})
endforeach()
