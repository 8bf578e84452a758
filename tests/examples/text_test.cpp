#include "support/checks.h"
#include "support/programs.h"
#include "train_text/passages.h"
#include "train_text/text_file.h"

namespace detddp::test {
namespace {

struct TextFiles : testing::Test {
  std::string read(const std::string& bytes) const {
    write_file(folder.path() / "text", bytes);
    return examples::read_text(folder.path() / "text");
  }

  template <typename Unit>
  static std::string bytes_of(std::basic_string_view<Unit> text, bool big_endian) {
    std::string bytes;
    for (const std::uint32_t unit : text) {
      for (std::size_t byte = 0; byte < sizeof(Unit); ++byte) {
        bytes += static_cast<char>(unit >> (8 * (big_endian ? sizeof(Unit) - 1 - byte : byte)));
      }
    }
    return bytes;
  }

  ScratchFolder folder;
};

TEST_F(TextFiles, ReadAlikeHoweverTheyWereSaved) {
  const std::string clean = "caf\u00e9 \U0001F600\n\nend\n";
  EXPECT_EQ(read(clean), clean);
  EXPECT_EQ(read("\uFEFFcaf\u00e9 \U0001F600\r\n\r\nend"), clean);
  EXPECT_EQ(read("caf\u00e9 \U0001F600\r\rend\r\r"), clean);
  for (const bool big_endian : {false, true}) {
    EXPECT_EQ(read(bytes_of<char16_t>(u"\uFEFFcaf\u00e9 \U0001F600\r\n\r\nend\r\n", big_endian)),
              clean);
    EXPECT_EQ(read(bytes_of<char32_t>(U"\uFEFFcaf\u00e9 \U0001F600\n\nend\n", big_endian)), clean);
  }
}

TEST_F(TextFiles, EachFaultIsNamed) {
  EXPECT_TRUE(refused<std::runtime_error>([&] { read("one\ncaf\xE9\n"); }, {"line 2", "iconv"}));
  EXPECT_TRUE(refused<std::runtime_error>([&] { read(std::string(40, '\0')); }, {"line 1"}));
  EXPECT_TRUE(
      refused<std::runtime_error>([&] { read("one\rtwo\r\xFF"); }, {"not UTF-8", "line 3"}));
  for (const bool big_endian : {false, true}) {
    EXPECT_TRUE(
        refused<std::runtime_error>([&] { read(bytes_of<char16_t>(u"caf\u00e9\n", big_endian)); },
                                    {"UTF-16 without a byte-order mark", "iconv -f"}));
  }
  EXPECT_TRUE(refused<std::runtime_error>([&] { read("\xFF\xFEodd"); }, {"UTF-16", "cut short"}));
  EXPECT_TRUE(refused<std::runtime_error>([&] { read("\uFEFF\r\n"); }, {"is empty"}));
  EXPECT_TRUE(
      refused<std::runtime_error>([&] { examples::read_text(folder.path()); }, {"cannot be read"}));
}

TEST_F(TextFiles, PassagesMakeEveryByteButTheFirstATargetOnce) {
  Generator random({});
  for (int trial = 0; trial < 200; ++trial) {
    std::string text(random.integer(1, 80), 'x');
    std::ranges::generate(text, [&] { return "\nabcd"[random.integer(0, 5)]; });
    const std::size_t context = random.integer(1, 9);
    std::string targets;
    for (const std::string_view passage : examples::cut_into_passages(text, context)) {
      EXPECT_TRUE(passage.size() >= 2 && passage.size() <= context + 1);
      targets += passage.substr(1);
    }
    EXPECT_EQ(targets, text.substr(1));
  }
}

TEST(TrainText, GivesOneOutputOnEveryLayoutAndAcrossAResume) {
  const ScratchFolder folder;
  const auto ending_of = [](const Arguments& command) {
    const Outcome outcome = run(command);
    EXPECT_TRUE(mentions(outcome.out, {"\nsample:\n", "\ndigest "})) << outcome.err;
    return outcome.out.substr(outcome.out.find("sample:") + 1);
  };
  const Arguments train = {
      program("train_text"), "--replicas", "5", "--batch", "12", "--sample", "20", "--steps", "6"};
  const std::string expected = ending_of(train + Arguments{"--threads", "1", "--workers", "0"});
  const Arguments saved = train + Arguments{"--checkpoint", folder.path() / "run"};
  ending_of(saved + Arguments{"--steps", "3", "--threads", "3"});
  EXPECT_EQ(ending_of(launched(2, saved)), expected);

  const std::string narrow = ending_of(train + Arguments{"--autocast", "--threads", "1"});
  EXPECT_NE(narrow, expected);
  EXPECT_EQ(ending_of(train + Arguments{"--autocast", "--threads", "5"}), narrow);
}

TEST(TrainText, Learns) {
  const std::string out = run({program("train_text"), "--replicas", "2", "--batch", "64"}).out;
  EXPECT_LT(std::stod(out.substr(out.rfind("test loss ") + 10)), 1.5);
}

}  // namespace
}  // namespace detddp::test
