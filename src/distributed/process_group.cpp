#include "distributed/process_group.h"

#include <algorithm>
#include <array>
#include <utility>

#include "support/error.h"
#include "support/hash.h"
#include "support/wire.h"

namespace detddp::detail {
namespace {

constexpr const char* kSameCalls = "; every process must make the same calls in the same order";

// Every collective opens with one of these to every peer. Its size is fixed, so processes that
// are at different calls still pair up their transfers, and can tell. Short payloads ride along.
struct Frame {
  std::uint64_t call_hash = 0;
  std::uint64_t main_draws = 0;
  std::uint64_t weights = 0;
  std::uint64_t payload_size = 0;
  std::array<char, 224> what{};
  std::array<char, 768> payload{};

  bool holds_payload() const { return payload_size <= payload.size(); }
};

Frame make_frame(const CollectiveFingerprint& call, std::string_view payload) {
  Frame frame{XXH3_64bits(call.what.data(), call.what.size()), call.main_draws, call.weights,
              payload.size()};
  call.what.copy(frame.what.data(), frame.what.size() - 1);
  if (frame.holds_payload()) {
    std::ranges::copy(payload, frame.payload.begin());
  }
  return frame;
}

void check_frames(std::span<const Frame> frames) {
  const Frame& first = frames.front();
  for (std::size_t peer = 1; peer < frames.size(); ++peer) {
    if (frames[peer].call_hash != first.call_hash) {
      fail("process ", peer, " is at [", frames[peer].what.data(), "], but process 0 is at [",
           first.what.data(), "]", kSameCalls);
    }
  }
  for (std::size_t peer = 1; peer < frames.size(); ++peer) {
    if (frames[peer].main_draws != first.main_draws) {
      fail("before [", first.what.data(), "], process ", peer, " took ", frames[peer].main_draws,
           " draws from the main random stream, but process 0 took ", first.main_draws,
           "; for work that only some processes do, open a RandomScope on job.generator(name)");
    }
    if (frames[peer].weights != first.weights) {
      fail("before [", first.what.data(), "], process ", peer,
           " has other weights than process 0; load or ",
           "edit them alike in all, and use a parameter only inside the wrapped module's calls");
    }
  }
}

std::string next_field(WireReader& reader) {
  if (reader.done()) {
    return "nothing";
  }
  const std::string_view name = reader.text();
  return concat(name, " = ", reader.text());
}

}  // namespace

void check_same_call(std::span<const CollectiveFingerprint> calls) {
  std::vector<Frame> frames;
  std::ranges::transform(calls, std::back_inserter(frames),
                         [](const CollectiveFingerprint& call) { return make_frame(call, {}); });
  check_frames(frames);
}

ProcessGroup::ProcessGroup(std::unique_ptr<Transport> transport)
    : transport_(transport && transport->processes() > 1 ? std::move(transport) : nullptr) {}

std::vector<std::string> ProcessGroup::all_gather(const CollectiveFingerprint& call,
                                                  std::string_view payload) {
  std::vector<std::string> payloads(processes());
  payloads[process()] = payload;
  if (alone()) {
    return payloads;
  }

  note_begin(call);
  std::vector<Frame> frames(processes());
  frames[process()] = make_frame(call, payload);
  Transfers transfers;
  for (std::int64_t peer = 0; peer < processes(); ++peer) {
    if (peer != process()) {
      transfers.sends.push_back({peer, std::as_bytes(std::span(&frames[process()], 1))});
      transfers.receives.push_back({peer, std::as_writable_bytes(std::span(&frames[peer], 1))});
    }
  }
  transport_->exchange(std::exchange(transfers, {}));
  check_frames(frames);

  for (std::int64_t peer = 0; peer < processes(); ++peer) {
    if (peer == process()) {
      continue;
    }
    if (!frames[process()].holds_payload()) {
      transfers.sends.push_back({peer, std::as_bytes(std::span(payload))});
    }
    if (frames[peer].holds_payload()) {
      payloads[peer].assign(frames[peer].payload.data(), frames[peer].payload_size);
    } else {
      payloads[peer].resize(frames[peer].payload_size);
      transfers.receives.push_back({peer, std::as_writable_bytes(std::span(payloads[peer]))});
    }
  }
  transport_->exchange(std::move(transfers));
  return payloads;
}

void ProcessGroup::compare(const CollectiveFingerprint& call, const Fields& fields,
                           std::string_view remedy) {
  WireWriter writer;
  for (const Field& field : fields) {
    writer.text(field.name).text(field.value);
  }
  const std::vector<std::string> all = all_gather(call, writer.bytes());
  for (std::size_t peer = 1; peer < all.size(); ++peer) {
    WireReader first(all[0]);
    WireReader other(all[peer]);
    while (!first.done() || !other.done()) {
      const std::string expected = next_field(first);
      const std::string found = next_field(other);
      if (found != expected) {
        fail(call.what, ": process ", peer, " has ", found, ", but process 0 has ", expected, "; ",
             remedy);
      }
    }
  }
}

// In each round, every process that has the bytes passes them to one that has not.
void ProcessGroup::broadcast(std::span<std::byte> bytes, std::int64_t root) {
  const std::int64_t place = (process() - root + processes()) % processes();
  for (std::int64_t served = 1; served < processes(); served *= 2) {
    if (place < served && place + served < processes()) {
      transport_->exchange({.sends = {{(process() + served) % processes(), bytes}}});
    } else if (served <= place && place < 2 * served) {
      transport_->exchange(
          {.receives = {{(process() - served + processes()) % processes(), bytes}}});
    }
  }
}

void ProcessGroup::allow_skipping() {
  calls_ = std::make_unique<Calls>();
  transport_->listen_for_notes();
}

void ProcessGroup::skip(const CollectiveFingerprint& call) {
  const std::scoped_lock lock(calls_->mutex);
  ++calls_->skipped;
  calls_->last_skipped = call.what;
}

void ProcessGroup::note_begin(const CollectiveFingerprint& call) {
  if (calls_) {
    WireWriter note;
    {
      const std::scoped_lock lock(calls_->mutex);
      note.integer(++calls_->begun).integer(calls_->skipped);
    }
    transport_->send_note(note.text(call.what.substr(0, sizeof(Frame::what))).bytes());
  }
}

void ProcessGroup::check_skipped_calls() const {
  const std::string note = calls_ ? transport_->last_note() : "";
  if (note.empty()) {
    return;
  }
  WireReader reader(note);
  const std::int64_t begun = reader.integer();
  const std::int64_t skipped = reader.integer();
  const std::scoped_lock lock(calls_->mutex);
  if (begun > calls_->begun && skipped < calls_->skipped) {
    fail("process ", (process() + processes() - 1) % processes(), " is at [", reader.text(),
         "], but process ", process(), " is at [", calls_->last_skipped, "]", kSameCalls);
  }
}

void ProcessGroup::close(const std::string& reason) noexcept {
  if (transport_) {
    transport_->close(reason);
  }
}

}  // namespace detddp::detail
