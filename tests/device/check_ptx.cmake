# Fails if the kernels' PTX in FOLDER has a floating-point instruction that is not correctly rounded,
# or that the assembler may fuse, which is any sum or product without a rounding mode.

file(GLOB files ${FOLDER}/*.ptx)
if(NOT files)
  message(FATAL_ERROR "${FOLDER} has no PTX")
endif()
foreach(file ${files})
  file(STRINGS ${file} loose REGEX "\\.approx|\\.ftz|div\\.full|[ \t](fma|mad)\\.[a-z.]*b?f(16|32|64)|[ \t](add|sub|mul)\\.f(32|64)")
  file(STRINGS ${file} exact REGEX "(div|sqrt)\\.rn\\.f32")
  if(loose OR NOT exact)
    message(FATAL_ERROR "${file} lacks the exact division and root, or has: ${loose}")
  endif()
endforeach()
