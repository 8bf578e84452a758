#pragma once

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <bit>

static_assert(XXH_VERSION_NUMBER >= 800, "XXH3's values are stable from xxHash 0.8 on");
static_assert(std::endian::native == std::endian::little,
              "the stored formats hash and write integers as they lie in memory");
