#include "train_text/text_file.h"

#include <detddp/generator.h>
#include <fmt/format.h>
#include <utf8.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <stdexcept>

namespace examples {
namespace {

using namespace std::string_view_literals;

constexpr std::size_t kMaxTextBytes = std::size_t{1} << 30;

// In pieces, since a pipe has no size.
std::string read_bytes(const std::filesystem::path& file) {
  std::ifstream stream(file, std::ios::binary);
  if (!stream || std::filesystem::is_directory(file)) {
    throw std::runtime_error("cannot be read; give --data a text file, or \"generated\"");
  }
  std::string bytes;
  std::array<char, 1 << 16> piece{};
  while (stream.read(piece.data(), piece.size()).gcount() > 0) {
    bytes.append(piece.data(), stream.gcount());
    if (bytes.size() > kMaxTextBytes) {
      throw std::runtime_error("is over 1 GiB; train on a part of it");
    }
  }
  if (stream.bad()) {
    throw std::runtime_error("could not be read to its end; check the disk");
  }
  return bytes;
}

template <typename Unit>
std::string from_units(std::string_view bytes, bool big_endian) {
  std::basic_string<Unit> units(bytes.size() / sizeof(Unit), 0);
  for (std::size_t i = 0; i < units.size() * sizeof(Unit); ++i) {
    const std::size_t place = big_endian ? sizeof(Unit) - 1 - (i % sizeof(Unit)) : i % sizeof(Unit);
    units[i / sizeof(Unit)] |= static_cast<Unit>(
        static_cast<std::uint32_t>(static_cast<unsigned char>(bytes[i])) << (8 * place));
  }
  try {
    if (bytes.size() % sizeof(Unit) != 0) {
      throw utf8::not_enough_room();
    }
    if constexpr (sizeof(Unit) == 2) {
      return utf8::utf16to8(units);
    } else {
      return utf8::utf32to8(units);
    }
  } catch (const utf8::exception&) {
    throw std::runtime_error(
        fmt::format("looks like UTF-{}, but is damaged or cut short; save it again as UTF-8",
                    8 * sizeof(Unit)));
  }
}

std::string to_utf8(std::string bytes) {
  if (bytes.starts_with("\xFF\xFE\0\0"sv) || bytes.starts_with("\0\0\xFE\xFF"sv)) {
    return from_units<char32_t>(bytes, bytes.front() == 0);
  }
  if (bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF")) {
    return from_units<char16_t>(bytes, bytes.front() == '\xFE');
  }
  // Without a mark, UTF-16 shows by the zero byte of each space and ASCII letter.
  std::array<std::size_t, 2> zeros{};
  for (std::size_t i = 0; i < bytes.size(); ++i) {
    zeros.at(i % 2) += bytes[i] == 0 ? 1 : 0;
  }
  const auto [fewer, more] = std::ranges::minmax(zeros);
  return more > bytes.size() / 32 && more > 4 * fewer
             ? from_units<char16_t>(bytes, zeros[0] == more)
             : bytes;
}

std::string with_plain_lines(std::string_view text) {
  if (text.starts_with("\xEF\xBB\xBF")) {
    text.remove_prefix(3);
  }
  text = text.substr(0, text.find_last_not_of("\r\n\x1A") + 1);
  std::string plain;
  plain.reserve(text.size() + 1);
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (!text.substr(i).starts_with("\r\n")) {
      plain += text[i] == '\r' ? '\n' : text[i];
    }
  }
  plain += '\n';
  return plain;
}

}  // namespace

std::string read_text(const std::filesystem::path& file) try {
  std::string text = with_plain_lines(to_utf8(read_bytes(file)));
  if (const std::size_t bad = std::min(utf8::find_invalid(text), text.find('\0'));
      bad != std::string::npos) {
    throw std::runtime_error(fmt::format(
        "is not UTF-8 or UTF-16 text at line {}; unpack it, or convert it with iconv -t UTF-8",
        1 + std::ranges::count(text.substr(0, bad), '\n')));
  }
  if (text.size() == 1) {
    throw std::runtime_error("is empty; give --data a file with text in it");
  }
  return text;
} catch (const std::runtime_error& error) {
  throw std::runtime_error(fmt::format("--data: \"{}\" {}", file.string(), error.what()));
}

std::string generate_text() {
  constexpr std::array kAnimals = {"heron", "otter", "badger", "moth", "goat", "lizard", "wren"};
  constexpr std::array kKinds = {"old", "hungry", "careful", "small", "grey", "restless"};
  constexpr std::array kActs = {"follows", "watches", "wakes", "avoids", "greets"};
  constexpr std::array kPlaces = {"", " by the river", " at dawn", " under the bridge"};
  detddp::Generator generator({.thread = detddp::lane("generated text")});
  std::string text;
  const auto add_one_of = [&](const auto& words, const char* then) {
    text.append(words.at(generator.integer(0, std::ssize(words)))).append(then);
  };
  for (int sentence = 0; sentence < 4000; ++sentence) {
    text += "The ";
    add_one_of(kKinds, " ");
    add_one_of(kAnimals, " ");
    add_one_of(kActs, " the ");
    add_one_of(kAnimals, "");
    add_one_of(kPlaces, ".\n");
  }
  return text;
}

}  // namespace examples
