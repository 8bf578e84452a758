#include "cli/trace_reader.h"

#include "support/error.h"

namespace detddp::cli {
namespace {

using detail::Json;

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
constexpr const char* kGiveATrace = "; give a folder or file that DETDDP_TRACE or --trace wrote";

}  // namespace

TraceReader::TraceReader(std::istream& input, std::string name)
    : input_(&input), name_(std::move(name)) {
  if (const int first = input.peek(); first == 0xFF || first == 0xFE || first == 0x1F) {
    detail::fail(name_,
                 first == 0x1F ? " is gzipped; gunzip it" : " is UTF-16; convert it back to UTF-8");
  }
  const std::optional<Json> header = next_object();
  if (!header) {
    detail::fail(name_, " has no whole line, so it is no trace, or its run ended at once",
                 kGiveATrace);
  }
  const Json format = header->value("detddp_trace", Json());
  if (!format.is_number_integer() || format < 1) {
    detail::fail(name_, " does not start as a trace does", kGiveATrace);
  }
  if (format > detail::kTraceFormat) {
    detail::fail(name_, " has format ", format.dump(), ", and this detddp reads up to ",
                 detail::kTraceFormat, "; use a newer detddp");
  }
  take_facts(*header);
}

void TraceReader::refuse(const std::string& fault) const {
  detail::fail(name_, ", line ", line_, ": ", fault,
               line_ == 1 ? kGiveATrace : "; the trace is damaged, so record it again");
}

std::optional<Json> TraceReader::next_object() {
  constexpr int kEnd = std::istream::traits_type::eof();
  std::streambuf& bytes = *input_->rdbuf();
  while (bytes.sgetc() != kEnd) {
    ++line_;
    std::string text;
    int byte = bytes.sbumpc();
    for (; byte != kEnd && byte != '\n' && byte != '\r'; byte = bytes.sbumpc()) {
      if (text.size() == kMaxTraceLine) {
        refuse("it is longer than the limit of 64 MiB");
      }
      text.push_back(static_cast<char>(byte));
    }
    if (byte == '\r' && bytes.sgetc() == '\n') {
      bytes.sbumpc();
    }
    if (text.starts_with(kByteOrderMark)) {
      text.erase(0, kByteOrderMark.size());
    }
    if (text.find_first_not_of(" \t") == std::string::npos) {
      continue;
    }
    if (std::optional<Json> object = detail::parse_object(text)) {
      return object;
    }
    if (byte != kEnd) {
      refuse("it is not a JSON object");
    }
    cut_off_ = true;
  }
  return std::nullopt;
}

void TraceReader::take_facts(const Json& line) {
  try {
    for (const char* kind : {"recipe", "environment", "layout"}) {
      for (auto& [name, value] : line.value(kind, std::map<std::string, std::string>())) {
        facts_.by_kind[kind][name] = std::move(value);
      }
    }
    if (line.contains("notice")) {
      facts_.notices.push_back(line["notice"].get<std::string>());
    }
  } catch (const Json::exception&) {
    refuse("a fact about the run is not text");
  }
}

std::optional<detail::CallRecord> TraceReader::next() {
  while (const std::optional<Json> line = next_object()) {
    if (line->contains("detddp_trace")) {
      refuse("a second trace starts here");
    }
    if (!line->contains("call")) {
      if (!line->contains("recipe") && !line->contains("layout") && !line->contains("notice")) {
        refuse("it is neither a call nor a fact about the run");
      }
      take_facts(*line);
      continue;
    }
    const auto count = [&](const char* key) {
      const Json value = line->value(key, Json());
      if (!value.is_number_integer() || value.get<std::int64_t>() < 0) {
        refuse(detail::concat("its \"", key, "\" is not a count"));
      }
      return value.get<std::int64_t>();
    };
    detail::CallRecord record{.step = count("step"),
                              .evaluations = count("evaluations"),
                              .epoch = count("epoch"),
                              .batch = count("batch")};
    try {
      line->at("call").get_to(record.call);
      line->at("model").get_to(record.model);
      line->at("stages").get_to(record.stages);
    } catch (const Json::exception&) {
      refuse("its call, model or stages are missing or not text");
    }
    return record;
  }
  return std::nullopt;
}

}  // namespace detddp::cli
