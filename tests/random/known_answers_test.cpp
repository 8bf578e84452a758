// The stored formats. The values come from a separate implementation of docs/formats.md.
// If one of these fails, a change has broken every user's reproducibility: mend the change.

#include "support/checks.h"
#include "support/models.h"

namespace detddp::test {
namespace {

Generator known_position() {
  Generator generator({1, 2, 3, 4});
  generator.seek(5, 6);
  return generator;
}

std::string drawn(at::ScalarType type, const std::function<at::Tensor(const at::Tensor&)>& fill) {
  const RandomScope scope(known_position());
  return digest(fill(torch::ones({1000}, type)));
}

TEST(KnownAnswers, Generator) {
  EXPECT_EQ(known_position()(), 0x5e6d02a3f93eb185);
  EXPECT_EQ(lane("main"), 0x49de89cb7af55ee5);

  std::vector<std::uint8_t> state = {'D', 'D', 'R', 'G', 1, 0, 0, 0};
  for (std::uint8_t field = 1; field <= 6; ++field) {
    state.insert(state.end(), {field, 0, 0, 0, 0, 0, 0, 0});
  }
  state.insert(state.end(), {0x83, 0xf2, 0xa0, 0x40, 0x60, 0xf5, 0x1d, 0x0e});
  EXPECT_EQ(known_position().state(), state);
  EXPECT_EQ(Generator::from_state(state), known_position());
}

TEST(KnownAnswers, Values) {
  const auto uniform = [](const at::Tensor& t) { return t.uniform_(-1, 2); };
  const auto exponential = [](const at::Tensor& t) { return t.exponential_(3); };
  const auto normal = [](const at::Tensor& t) { return t.normal_(1, 3); };
  EXPECT_EQ(drawn(torch::kFloat, uniform), "85f99e095c38f076a0ee7b0fea16c1dd");
  EXPECT_EQ(drawn(torch::kFloat, exponential), "906652a7b0f68e107d0ef6d72942d207");
  EXPECT_EQ(drawn(torch::kFloat, normal), "b7008ba7a34f19cdac7fe8384df47799");
  EXPECT_EQ(drawn(torch::kDouble, uniform), "f08bd616e4c0fcefd8db30f17047aef3");
  EXPECT_EQ(drawn(torch::kDouble, exponential), "4ef568ba8b74daf8f10796468e532f0c");
  EXPECT_EQ(drawn(torch::kDouble, normal), "ef2467084987b788c9438197d4d9051e");
  EXPECT_EQ(drawn(torch::kFloat, [](auto& t) { return torch::dropout(t, 0.3, true); }),
            "f159c4dd4112e599404779fa6b929c06");
  EXPECT_EQ(drawn(torch::kLong, [](auto& t) { return t.random_(-5, 1000); }),
            "d59b6852b97b01a853cb2384df38546f");
  EXPECT_EQ(drawn(torch::kLong, [](auto& t) { return t.random_(1'000'000'000'000'000); }),
            "1affbc5531b81d968d6df428e9361b41");
  EXPECT_EQ(drawn(torch::kLong, [](auto& t) { return torch::randperm(1000, t.options()); }),
            "898af032050ac855db45b91224a810df");
}

TEST(KnownAnswers, SampleOrder) {
  using Indices = std::vector<std::size_t>;
  const Job job(layout(2, 1, 7));
  EXPECT_EQ(DetSampler(job, 6, 6).indices(3, 0), (Indices{0, 1, 2, 4, 5, 3}));
  EXPECT_EQ(DetSampler(job, 4097, 3).indices(3, 0), (Indices{3598, 2799, 185}));
  EXPECT_EQ(DetSampler(job, 10'000'000'000, 3).indices(3, 0),
            (Indices{3661326727, 9101828099, 585254285}));
}

struct Positions : torch::data::Dataset<Positions, Generator> {
  Generator get(std::size_t /*index*/) override { return current_generator(); }
  std::optional<std::size_t> size() const override { return 9; }
};

TEST(KnownAnswers, Lanes) {
  const auto position = [](std::uint64_t rank, const char* name, std::uint64_t epoch,
                           std::uint64_t step) {
    Generator generator({7, rank, lane(name), epoch});
    generator.seek(step);
    return generator;
  };
  const Job job(layout(2, 1, 7));
  EXPECT_EQ(current_generator(), position(0, "main", 0, 0));
  EXPECT_EQ(job.generator("x", 5), position(0, "user/x", 5, 0));

  auto loader = make_data_loader(Positions(), DetSampler(job, 9, 2));
  const auto batch = loader.epoch(4, 3).next().value_or(Batch<std::vector<Generator>>());
  EXPECT_EQ(batch.shard(1).front(), position(1, "loader/0", 4, 3));

  DetDDP ddp(job, plain_net, DetDDPOptions().name("net"));
  std::vector<Generator> seen;
  const auto look = [&](auto& replica, auto& /*shard*/) { seen.push_back(replica.generator()); };
  for (int step = 0; step < 2; ++step) {
    ddp.forward_backward(batch, [&](auto& replica, auto& shard) {
      look(replica, shard);
      return replica->parameters().front().sum();
    });
  }
  EXPECT_EQ(seen.back(), position(1, "train/net", 0, 1));
  ddp.evaluate(std::vector(4, batch), look);
  EXPECT_EQ(seen.back(), position(1, "eval/net", 2, 3));
}

}  // namespace
}  // namespace detddp::test
