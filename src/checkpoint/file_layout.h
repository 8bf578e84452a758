#pragma once

// What the reader and the writer of checkpoint files share. See docs/formats.md.

#include <c10/core/ScalarType.h>

#include <array>
#include <cstdint>
#include <string_view>

namespace detddp::detail {

inline constexpr std::int64_t kCheckpointFormat = 1;
inline constexpr std::uint64_t kMaxHeaderBytes = std::uint64_t{64} << 20;
inline constexpr std::uint64_t kMaxCheckpointBytes = std::uint64_t{1} << 40;
/// The most that is copied at once on the way to or from a file.
inline constexpr std::uint64_t kChunkBytes = std::uint64_t{4} << 20;

inline constexpr const char* kMetadataKey = "__metadata__";
inline constexpr const char* kFormatKey = "detddp.format";
inline constexpr const char* kChecksumKey = "detddp.checksum";
/// Before the name of a tensor that is stored as bytes, since safetensors lacks its dtype.
inline constexpr const char* kTypePrefix = "detddp.dtype/";
/// Before a later name of a tied weight. The value is the name that it is stored under.
inline constexpr std::string_view kTiePrefix = "tied/";
/// Before the name of a buffer whose shape training has changed, and which may so differ on
/// loading.
inline constexpr const char* kResizedPrefix = "resized/";
/// What a `CheckpointFolder` ranks the file by.
inline constexpr const char* kMetricKey = "folder/metric";

/// The header starts with this and the checksum's digits, which count as zeros in the checksum.
inline constexpr std::string_view kHeaderStart = R"({"__metadata__":{"detddp.checksum":")";
inline constexpr std::size_t kChecksumDigits = 32;

struct StoredType {
  std::string_view name;
  c10::ScalarType type;
};

inline constexpr auto kStoredTypes = std::to_array<StoredType>({{"F64", c10::kDouble},
                                                                {"F32", c10::kFloat},
                                                                {"F16", c10::kHalf},
                                                                {"BF16", c10::kBFloat16},
                                                                {"F8_E4M3", c10::kFloat8_e4m3fn},
                                                                {"F8_E5M2", c10::kFloat8_e5m2},
                                                                {"F8_E8M0", c10::kFloat8_e8m0fnu},
                                                                {"C64", c10::kComplexFloat},
                                                                {"I64", c10::kLong},
                                                                {"I32", c10::kInt},
                                                                {"I16", c10::kShort},
                                                                {"I8", c10::kChar},
                                                                {"U64", c10::kUInt64},
                                                                {"U32", c10::kUInt32},
                                                                {"U16", c10::kUInt16},
                                                                {"U8", c10::kByte},
                                                                {"BOOL", c10::kBool}});

}  // namespace detddp::detail
