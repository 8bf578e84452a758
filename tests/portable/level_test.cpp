#include "portable/portable_job.h"
#include "support/programs.h"

namespace detddp::test {
namespace {

using PortableLevel = PortableJob;

TEST_F(PortableLevel, GivesOneResultOnAnyThreads) {
  const std::string expected = train_noisy_net(*job, 0);
  job.reset();
  EXPECT_EQ(train_noisy_net(Job(options().threads(3)), 2), expected);
  EXPECT_NE(train_noisy_net(Job(options().seed(2)), 0), expected);
}

TEST_F(PortableLevel, RefusesAnUnknownOperatorByNameUnlessItIsAllowed) {
  const at::Tensor values = torch::randn({4, 4});
  EXPECT_TRUE(refused([&] { torch::fft::rfft(values); }, {"aten::_fft_r2c", "allowed_ops"}));
  EXPECT_TRUE(refused([&] { values.inverse(); }, {"aten::linalg_inv_ex"}));
  const at::Tensor half = values.to(at::kBFloat16);
  EXPECT_TRUE(same_bits(half.mv(half[0]),
                        half.to(at::kFloat).mv(half[0].to(at::kFloat)).to(at::kBFloat16)));
  EXPECT_TRUE(
      refused([&] { half[1].clone().addmv_(half, half[0]); }, {"aten::addmv", "half precision"}));
  job.reset();
  EXPECT_EQ(values.inverse().size(0), 4);

  EXPECT_TRUE(refused([] { Job(options().allowed_ops({"fft"})); }, {"\"fft\"", "no operator"}));
  job = std::make_unique<Job>(options().allowed_ops({"aten::_fft_r2c"}));
  EXPECT_EQ(torch::fft::rfft(values).size(1), 3);
  EXPECT_TRUE(refused([&] { values.inverse(); }, {"aten::linalg_inv_ex"}));
}

TEST_F(PortableLevel, RefusesSettingsThatLetTheProcessorIn) {
  at::globalContext().setUserEnabledMkldnn(true);
  EXPECT_TRUE(refused([&] { DetDDP(*job, plain_net); }, {"oneDNN"}));
  at::globalContext().setUserEnabledMkldnn(false);
  at::globalContext().setFlushDenormal(true);
  EXPECT_TRUE(refused([&] { DetDDP(*job, plain_net); }, {"denormal"}));
  at::globalContext().setFlushDenormal(false);
  job.reset();
  EXPECT_TRUE(refused([] { Job(options().device(at::kCUDA)); }, {"Portable is for CPUs"}));
}

TEST_F(PortableLevel, ItsEndRestoresWhatCanBeAndTheRestIsReported) {
  const ScratchFolder folder;
  Checkpoint(*job).save(folder.path() / "portable");
  job.reset();
  EXPECT_TRUE(at::globalContext().userEnabledMkldnn());
  std::string notices;
  const Job standard(layout(3, 2).on_notice([&](const std::string& notice) { notices += notice; }));
  EXPECT_TRUE(mentions(notices, {"pinned"}));
  EXPECT_TRUE(refused([&] { Checkpoint(standard).load(folder.path() / "portable"); }, {"level"}));
}

TEST(PortableStart, ComingTooLateSaysWhatToDoAndThatWorks) {
  const Arguments late = {program("operator_sweep"), "late"};
  const Outcome outcome = run(late);
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(mentions(outcome.err, {"too late", "MKL_CBWR=COMPATIBLE"}));
  EXPECT_TRUE(mentions(run(late, {{"ATEN_CPU_CAPABILITY", "avx2"}}).err, {"MKL has already"}));
  EXPECT_EQ(run(late, {{"ATEN_CPU_CAPABILITY", "avx2"}, {"MKL_CBWR", "COMPATIBLE"}}).status, 0);
}

}  // namespace
}  // namespace detddp::test
