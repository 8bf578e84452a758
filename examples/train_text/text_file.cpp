#include "train_text/text_file.h"

#include <detddp/generator.h>
#include <fmt/format.h>
#include <iconv.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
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

// The one that the file declares by a byte-order mark, which iconv then reads the order from.
const char* encoding_of(std::string_view bytes) {
  if (bytes.starts_with("\xFF\xFE\0\0"sv) || bytes.starts_with("\0\0\xFE\xFF"sv)) {
    return "UTF-32";
  }
  return bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF") ? "UTF-16" : "UTF-8";
}

std::string decode(std::string bytes) {
  const char* encoding = encoding_of(bytes);
  std::string text(bytes.size() * 3 / 2, 0);
  char* in = bytes.data();
  char* out = text.data();
  std::size_t unread = bytes.size();
  std::size_t room = text.size();
  iconv_t converter = iconv_open("UTF-8", encoding);
  if (std::bit_cast<std::intptr_t>(converter) == -1) {
    throw std::runtime_error(
        fmt::format("is {}, which this system's iconv lacks; save it as UTF-8", encoding));
  }
  iconv(converter, &in, &unread, &out, &room);
  iconv_close(converter);
  text.resize(text.size() - room);

  if (const std::size_t zero = text.find('\0'); zero != std::string::npos || unread > 0) {
    throw std::runtime_error(fmt::format(
        "{} at line {}; unpack it if it is an archive, or convert it with iconv -f ENCODING -t "
        "UTF-8",
        zero != std::string::npos
            ? "has a zero byte, as binary files and UTF-16 without a byte-order mark do,"
            : fmt::format("is not {}, or is cut short,", encoding),
        std::ranges::count(with_plain_lines(text.substr(0, zero) + "?"), '\n')));
  }
  return text;
}

}  // namespace

std::string read_text(const std::filesystem::path& file) try {
  std::string text = with_plain_lines(decode(read_bytes(file)));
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
