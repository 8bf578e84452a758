#include <regex>

#include "examples/image_files.h"
#include "support/checks.h"
#include "support/json.h"

namespace detddp::test {
namespace {

using detail::Json;

struct Diff : testing::Test {
  std::string trace(const std::string& fault, Variables variables = {}, int processes = 1) {
    std::string place = folder.path() / std::to_string(runs++);
    variables.insert({{"DETDDP_TRACE", place}, {"DETDDP_THREADS", "1"}, {"DETDDP_WORKERS", "0"}});
    const Outcome outcome = run(launched(processes, {program("faulty_trainer"), fault}), variables);
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return place;
  }

  static Outcome diff(const std::string& a, const std::string& b, const Arguments& flags = {}) {
    return run(Arguments{program("detddp"), "diff", a, b} + flags);
  }

  // Step, stage, rank and tensor.
  static std::string divergence(const std::string& a, const std::string& b) {
    const Outcome outcome = diff(a, b, {"--json"});
    EXPECT_EQ(outcome.status, 1) << outcome.err;
    Json first = Json::parse(outcome.out)["first_difference"];
    return Json::array({first["step"], first["stage"], first["rank"], first["tensor"]}).dump();
  }

  std::string file_of(const std::string& bytes) {
    std::string file = folder.path() / std::to_string(runs++);
    write_file(file, bytes);
    return file;
  }

  ScratchFolder folder;
  int runs = 0;
};

TEST_F(Diff, FindsEachPlantedFaultAtItsStepAndStage) {
  const Variables other = {{"DETDDP_THREADS", "4"}, {"DETDDP_WORKERS", "4"}};
  const std::string clean = trace("none");
  EXPECT_EQ(diff(clean, trace("none", other, 3)).status, 0);
  EXPECT_EQ(divergence(trace("std-rand"), trace("std-rand", other)), R"([2,"input",0,null])");
  EXPECT_EQ(divergence(trace("clock"), trace("clock")), R"([2,"input",1,null])");
  EXPECT_EQ(divergence(trace("counter"), trace("counter", other)), R"([2,"loss",1,null])");
  EXPECT_EQ(divergence(clean, trace("sample", {}, 2)), R"([2,"input",2,null])");
  EXPECT_EQ(divergence(clean, trace("gradient")), R"([2,"gradients",null,"second.bias"])");
  EXPECT_EQ(divergence(clean, trace("optimizer")), R"([3,"weights",null,"first.bias"])");

  const std::string own_thread = trace("thread");
  EXPECT_EQ(divergence(own_thread, trace("thread")), R"([2,"loss",3,null])");
  EXPECT_TRUE(mentions(diff(clean, own_thread).out,
                       {"notice: aten::uniform_ drew from LibTorch's global generator"}));
}

TEST_F(Diff, ListsTheLikeliestCauseFirst) {
  const Outcome outcome =
      diff(trace("none"), trace("seed", {{"DETDDP_THREADS", "2"}, {"MKL_CBWR", "AUTO"}}));
  EXPECT_TRUE(std::regex_search(outcome.out,
                                std::regex("first at step 0, weights[^]*recipe: seed is 1 in A, 2 "
                                           "in B\n  environment: MKL_CBWR.*\n  layout: threads")))
      << outcome.out;
}

TEST_F(Diff, ComparesEveryJobOfTheNewestRunAndUnknownStages) {
  const std::string two_jobs = trace("sample,none");
  EXPECT_EQ(divergence(trace("none,none"), two_jobs), R"([2,"input",2,null])");
  trace("none", {{"DETDDP_TRACE", two_jobs}});
  const std::string clean = trace("none");
  EXPECT_TRUE(mentions(diff(clean, two_jobs).out, {"same", "2 more of earlier runs"}));
  EXPECT_EQ(diff(clean, clean).status, 2);

  std::string bytes = read_file(clean + "/trace-0001.jsonl");
  bytes.insert(bytes.find(R"("stages":{)") + 10, R"("novel":{"x":"1"},)");
  EXPECT_EQ(divergence(clean, file_of(bytes)), R"([0,"novel",null,"x"])");
}

TEST_F(Diff, ReadsCutShortAndResavedTraces) {
  const std::string clean = trace("none");
  const std::string bytes = read_file(clean + "/trace-0001.jsonl");
  const std::string cut = bytes.substr(0, bytes.size() * 2 / 3);
  for (const std::string& crashed : {cut, cut + std::string(99, '\0')}) {
    const Outcome outcome = diff(clean, file_of(crashed));
    EXPECT_EQ(outcome.status, 0);
    EXPECT_TRUE(mentions(outcome.out, {"is cut off", "goes on from step"}));
  }
  EXPECT_EQ(divergence(file_of(bytes.substr(0, bytes.size() - 9)), trace("sample")),
            R"([2,"input",2,null])");
  EXPECT_TRUE(mentions(diff(clean, trace("none", {{"DETDDP_STOP_AFTER", "2"}}, 2)).out,
                       {"same: all 2 calls", "goes on from step 2"}));
  EXPECT_TRUE(mentions(
      diff(clean, file_of("\xEF\xBB\xBF" + std::regex_replace(bytes, std::regex("\n"), "\r\n\r\n")))
          .out,
      {"same: all 6 calls"}));

  for (const auto& [broken, cause] : std::vector<std::pair<std::string, std::string>>{
           {"", "no whole line"},
           {"{}\n", "does not start as a trace"},
           {std::string(cut).append("\n").append(bytes), "not a JSON object"},
           {"{\"detddp_trace\":2}\n", "newer detddp"}}) {
    const Outcome outcome = diff(clean, file_of(broken));
    EXPECT_EQ(outcome.status, 2);
    EXPECT_TRUE(mentions(outcome.err, {cause}));
  }
  EXPECT_EQ(diff(clean, folder.path() / "absent").status, 2);
}

TEST_F(Diff, ComparesCheckpointsAndTheTraceOfAResumedRun) {
  const ImageFiles images;
  const auto train = [&](const std::string& name, const char* steps) {
    std::string file = folder.path() / name;
    EXPECT_EQ(run({program("train_images"), "--data", images.path(), "--steps", steps,
                   "--checkpoint", file, "--trace", file + ".trace"})
                  .status,
              0);
    return file;
  };
  const std::string unbroken = train("unbroken", "5");
  const std::string broken = train("broken", "3");
  const Outcome outcome = diff(unbroken, broken);
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(mentions(outcome.out, {"model/steps: 5 in A, 3 in B",
                                     "1.num_batches_tracked: 1 of 1 elements, by up to 2"}));
  EXPECT_EQ(Json::parse(diff(unbroken, broken, {"--json"}).out)["same"], false);

  train("broken", "5");
  EXPECT_EQ(diff(unbroken, broken).status, 0);
  EXPECT_TRUE(mentions(diff(unbroken + ".trace", broken + ".trace").out,
                       {"trace-0002.jsonl starts at step 3", "same"}));
  EXPECT_TRUE(mentions(diff(unbroken, broken + ".trace").err, {"two traces or two checkpoints"}));
}

Outcome verify(const Arguments& command, const Arguments& flags = {}) {
  return run(Arguments{program("detddp"), "verify"} + flags + Arguments{"--"} + command);
}

TEST(Verify, PassesACleanProgramAndStopsItEarly) {
  const Outcome clean = verify({program("minimal")});
  EXPECT_EQ(clean.status, 0) << clean.out << clean.err;
  EXPECT_TRUE(mentions(clean.out, {"of 61 calls", "2        2        2         256  same"}));
  EXPECT_EQ(verify({program("faulty_trainer"), "counter"}, {"--steps", "2"}).status, 0);
}

TEST(Verify, AStopUnwindsAProgramThatCatchesItAndIsNoFailureInOneThatDoesNot) {
  const Variables stop = {{"DETDDP_STOP_AFTER", "2"}};
  const Outcome caught = run({program("faulty_trainer"), "none", "fussy"}, stop);
  EXPECT_EQ(std::pair(caught.out, caught.status), std::pair(std::string("unwound\n"), 3));
  EXPECT_EQ(verify({program("faulty_trainer"), "none", "fussy"}, {"--steps", "2"}).status, 0);

  const Outcome uncaught = run({program("minimal")}, stop);
  EXPECT_EQ(uncaught.status, 0);
  EXPECT_EQ(uncaught.err, "detddp: stopping after 2 steps, as DETDDP_STOP_AFTER asks\n");
}

TEST(Verify, LeavesTheUsersCheckpointAlone) {
  const ImageFiles images;
  const std::string file = images.path() / "run.safetensors";
  const Arguments train = {program("train_images"), "--data", images.path(),
                           "--checkpoint",          file,     "--steps"};
  run(train + Arguments{"2"});
  const std::string before = read_file(file);
  EXPECT_TRUE(mentions(verify(train + Arguments{"3"}).out, {"of 5 calls", "same: every layout"}));
  EXPECT_TRUE(read_file(file) == before);
  EXPECT_TRUE(mentions(verify(train + Arguments{"0"}).err, {"no training step"}));
}

TEST(Verify, NamesTheFirstOperatorThatDiffers) {
  for (const auto& [fault, place, culprit] : std::vector<std::array<std::string, 3>>{
           {"counter", "step 2, loss, rank", "aten::mul, operator 6 of rank"},
           {"none,clock", "step 2, input, rank 1",
            "aten::rand, operator 2 of rank 1 of loader 0 in job 2"},
           {"optimizer", "step 3, weights", "aten::add_, operator 1 of the job's thread"}}) {
    const Outcome outcome = verify({program("faulty_trainer"), fault});
    EXPECT_EQ(outcome.status, 1) << outcome.err;
    EXPECT_TRUE(mentions(outcome.out, {"differs at " + place, "whose output differs: " + culprit}));
  }
}

TEST(Verify, UnderSyncNamesTheCauseAndNotTheLayerThatSpreadsIt) {
  EXPECT_TRUE(mentions(verify({program("faulty_trainer"), "sync-forward"}).out,
                       {"whose output differs: aten::mul, operator 7 of rank 3"}));
  EXPECT_TRUE(mentions(verify({program("faulty_trainer"), "sync-backward"}).out,
                       {"whose output differs: aten::div", "of rank 2"}));
}

TEST(Verify, AProgramThatFailsOrDoesNotTrainIsAnError) {
  const Outcome failed = verify({"sh", "-c", "echo no luck; exit 3"});
  EXPECT_EQ(failed.status, 2);
  EXPECT_TRUE(mentions(failed.err, {"status 3", "no luck"}));
  EXPECT_TRUE(mentions(verify({"true"}).err, {"made no detddp::Job"}));
}

TEST(Env, PrintsTheRecordAndWarnsOfRiskySettings) {
  const Arguments env = {program("detddp"), "env"};
  EXPECT_TRUE(mentions(run(env).out, {"processor", TORCH_VERSION}));
  const Json report =
      Json::parse(run(env + Arguments{"--json"}, {{"MKL_CBWR", "AVX2"}, {"RANK", "1"}}).out);
  EXPECT_EQ(report["environment"]["MKL_CBWR"], "AVX2");
  EXPECT_TRUE(mentions(report["warnings"].dump(), {"MKL_CBWR=AVX2", "WORLD_SIZE"}));
}

}  // namespace
}  // namespace detddp::test
