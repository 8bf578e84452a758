#include "engine/nccl_reports.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <array>

#include "device/foreach.h"
#include "device/streams.h"
#include "engine/parameter_set.h"
#include "support/dense.h"
#include "support/error.h"
#include "support/hash.h"

namespace detddp::detail {
namespace {

// A row has the weights' spots, two messages as texts, and the values of the second.
constexpr std::int64_t kSpotsBytes = ParameterSet::kSpots * ParameterSet::kSpotBytes;
// For the first message, and for metrics that no earlier step had.
constexpr std::int64_t kSpareRowBytes = 8 << 10;
constexpr std::size_t kLongestProblem = 1000;
// Every process gets every row, so larger outputs go over Gloo.
constexpr std::int64_t kMostReportBytes = 1 << 20;

constexpr std::array kTotalSums = {&StepReport::loss, &StepReport::metrics, &StepReport::outputs};
constexpr std::array kStateSums = {&StepReport::state_sums, &StepReport::state_maxima};
using SumsOfReport = std::span<NamedSums StepReport::* const>;

// Some sums of each worker's report.
struct Message {
  Message(std::vector<StepReport>& reports, SumsOfReport chosen) {
    WireWriter writer(values);
    for (StepReport& report : reports) {
      std::ranges::for_each(chosen, [&](const auto sums) { (report.*sums).write(writer); });
    }
    text = writer.bytes();
    for (const at::Tensor& value : values) {
      value_bytes += apart_size(value.nbytes());
    }
  }

  static void read(WireReader reader, SumsOfReport chosen, std::int64_t replicas,
                   std::vector<StepReport>& reports) {
    while (!reader.done()) {
      StepReport& report = reports.emplace_back(0, replicas);
      std::ranges::for_each(chosen, [&](const auto sums) { (report.*sums).read(reader); });
    }
  }

  void add_copies(std::byte* to, c10::Device device, std::vector<CopyTask>& tasks) {
    for (at::Tensor& value : values) {
      value = value.to(device).resolve_conj().resolve_neg().contiguous();
      tasks.push_back({memory_of(value).data(), to, value.nbytes()});
      to += apart_size(value.nbytes());
    }
  }

  std::vector<at::Tensor> values;
  std::string text;
  std::int64_t value_bytes = 0;
};

// It names every changed buffer, so that all processes notice a new one, even if only rank 0's
// value travels.
StepForm::State state_form(const std::vector<StepReport>& reports, const Message& state) {
  std::string changed;
  for (const StepReport& report : reports) {
    std::ranges::for_each(report.changed_state, [&](const std::string& name) { changed += name; });
  }
  const auto hash = static_cast<std::int64_t>(XXH3_64bits(changed.data(), changed.size()));
  return {WireWriter().integer(hash).bytes() + state.text, state.value_bytes};
}

// Why the reports cannot travel over NCCL in any form, or an empty string.
std::string find_obstacle(const std::vector<StepReport>& reports) {
  for (const StepReport& report : reports) {
    if (!report.other_modules.empty()) {
      return "used a second model";
    }
    if (!report.sparse_gradients.empty() || !report.dense_gradients.empty()) {
      return "had sparse gradients";
    }
  }
  return {};
}

struct Row {
  explicit Row(const at::Tensor& bytes) {
    const auto all = elements<const char>(bytes);
    WireReader texts({all.data() + kSpotsBytes, all.size() - kSpotsBytes});
    WireReader header(texts.text());
    totals = texts.text();
    values = bytes.slice(0, apart_size(totals.data() + totals.size() - all.data()));
    call = {std::string(header.text()), static_cast<std::uint64_t>(header.integer()),
            XXH3_64bits(all.data(), kSpotsBytes)};
    missing = header.text();
    problem = header.text();
    failed_rank = header.integer();
  }

  CollectiveFingerprint call;
  std::string_view missing;
  /// Empty if the step had the agreed form.
  std::string_view problem;
  std::int64_t failed_rank;
  std::string_view totals;
  at::Tensor values;
};

std::vector<Row> read_rows(const at::Tensor& all) {
  std::vector<Row> rows;
  for (const at::Tensor& row : all.unbind()) {
    rows.emplace_back(row);
  }
  return rows;
}

void check_rows(const std::vector<Row>& rows, const std::optional<ReplicaFailure>& own_failure) {
  const auto fits = [](const Row& row) { return row.problem.empty(); };
  if (std::ranges::any_of(rows, fits) && !std::ranges::all_of(rows, fits)) {
    const Row& odd = *std::ranges::find_if_not(rows, fits);
    const std::string message = concat(odd.problem, kSteadyJobHasEnded);
    if (odd.failed_rank < 0) {
      fail(message);
    }
    const bool is_own = own_failure && own_failure->rank == odd.failed_rank;
    throw ReplicaError(message, odd.failed_rank, is_own ? own_failure->cause : nullptr);
  }
  std::vector<CollectiveFingerprint> calls;
  std::ranges::transform(rows, std::back_inserter(calls), &Row::call);
  check_same_call(calls);
}

}  // namespace

struct NcclReports::Download {
  std::vector<Row> wait() const {
    watchdog->wait(*work);
    return read_rows(rows);
  }

  at::Tensor rows;
  std::shared_ptr<Watchdog> watchdog;
  std::shared_ptr<Watchdog::Work> work;
};

std::optional<StepForm> NcclReports::form_of(std::vector<StepReport>& reports) {
  if (!find_obstacle(reports).empty()) {
    return std::nullopt;
  }
  const Message totals(reports, kTotalSums);
  const std::int64_t bytes = apart_size(totals.text.size()) + totals.value_bytes;
  if (bytes > kMostReportBytes) {
    return std::nullopt;
  }
  return StepForm{kSpareRowBytes + (2 * bytes), {state_form(reports, {reports, kStateSums})}};
}

NcclReports::NcclReports(DistContext& dist, const StepForm& form, std::vector<StepReport>& reports,
                         const Own& own, const char* what)
    : dist_(&dist), form_(&form), what_(what), failure_(first_failure(reports)) {
  const std::int64_t process = dist.process_group().process();
  Message totals(reports, kTotalSums);
  Message state(reports, kStateSums);
  const auto texts = [&](std::string_view problem) {
    WireWriter header;
    header.text(own.call.what).integer(static_cast<std::int64_t>(own.call.main_draws));
    header.text(problem.empty() ? own.missing : "").text(problem.substr(0, kLongestProblem));
    header.integer(failure_ ? failure_->rank : -1);
    return std::string(kSpotsBytes, '\0') +
           WireWriter().text(header.bytes()).text(problem.empty() ? totals.text : "").bytes();
  };

  std::string row = texts("");
  std::string obstacle = find_obstacle(reports);
  if (state_form(reports, state) != form.states[process]) {
    obstacle = "changed other buffers than in earlier steps";
  } else if (apart_size(row.size()) + totals.value_bytes > form.report_bytes) {
    obstacle = "had far larger metrics or outputs than in earlier steps";
  }
  fit_ = !failure_ && obstacle.empty();
  if (!fit_) {
    row = texts(failure_ ? failure_->describe(what)
                         : concat(what, ": process ", process, " ", obstacle, ", and not all did"));
  }

  const auto bytes = at::device(dist.device()).dtype(at::kByte);
  rows_ = at::empty({std::ssize(form.states), form.report_bytes}, bytes);
  for (const StepForm::State& each : form.states) {
    states_.push_back(at::empty({each.bytes}, bytes));
  }
  const at::Tensor on_host = at::zeros({form.report_bytes}, at::kByte);
  std::ranges::copy(row, elements<char>(on_host).begin());
  std::byte* own_row = elements<std::byte>(rows_[process].copy_(accelerator()->pinned(on_host),
                                                                /*non_blocking=*/true))
                           .data();

  std::vector<CopyTask> tasks;
  tasks.reserve(own.weight_spots.size());
  for (const auto& spot : own.weight_spots) {
    tasks.push_back(
        {spot.data(), own_row + (tasks.size() * ParameterSet::kSpotBytes), spot.size()});
  }
  if (fit_) {
    totals.add_copies(own_row + apart_size(row.size()), dist.device(), tasks);
    state.add_copies(elements<std::byte>(states_[process]).data(), dist.device(), tasks);
  }
  run_tasks(dist.device(), tasks);
}

Transfers NcclReports::transfers() const {
  const std::int64_t own = dist_->process_group().process();
  const auto row = [all = elements<std::byte>(rows_), this](std::int64_t process) {
    return all.subspan(process * form_->report_bytes, form_->report_bytes);
  };
  Transfers transfers;
  for (std::int64_t peer = 0; peer < std::ssize(states_); ++peer) {
    if (peer != own) {
      transfers.sends.push_back({peer, row(own)});
      transfers.sends.push_back({peer, elements<std::byte>(states_[own])});
      transfers.receives.push_back({peer, row(peer)});
      transfers.receives.push_back({peer, elements<std::byte>(states_[peer])});
    }
  }
  return transfers;
}

void NcclReports::start_download() {
  const at::Tensor rows = accelerator()->pinned(at::empty(rows_.sizes(), at::kByte));
  rows.copy_(rows_, /*non_blocking=*/true);
  const auto check = [rows, failure = failure_] { check_rows(read_rows(rows), failure); };
  download_ = std::make_shared<Download>(Download{
      rows, dist_->watchdog(), dist_->watchdog()->watch(current_stream(dist_->device()), check)});
}

StepReport NcclReports::state() const {
  const std::int64_t replicas = dist_->topology().replicas();
  std::vector<StepReport> reports;
  for (std::size_t process = 0; process < states_.size(); ++process) {
    WireReader reader(form_->states[process].message, states_[process]);
    reader.integer();
    Message::read(std::move(reader), kStateSums, replicas, reports);
  }
  return merge_reports(std::move(reports), replicas);
}

void NcclReports::wait() const { dist_->synchronize(); }

std::vector<std::string> NcclReports::missing() const {
  wait();
  std::vector<std::string> all;
  for (const Row& row : read_rows(download_->rows)) {
    all.emplace_back(row.missing);
  }
  return all;
}

Lazy<Totals> NcclReports::totals(std::int64_t samples) const {
  return Lazy<Totals>::from(
      [download = download_, what = what_, samples, replicas = dist_->topology().replicas()] {
        std::vector<StepReport> reports;
        for (const Row& row : download->wait()) {
          // A copy, or the metrics would keep pinned memory.
          Message::read(WireReader(row.totals, row.values.clone()), kTotalSums, replicas, reports);
        }
        StepReport total = merge_reports(std::move(reports), replicas);
        return Totals::take(total, what, samples);
      });
}

}  // namespace detddp::detail
