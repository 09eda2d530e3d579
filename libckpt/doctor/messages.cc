#include "doctor/messages.h"

#include <fmt/format.h>

#include <map>
#include <nlohmann/json.hpp>
#include <tuple>

#include "doctor/format_text.h"

namespace ckpt::doctor {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Finding, code, cause, fix, fatal)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Gpu, index, name, uuid, pci_bus_id)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(GpuList, gpus, error_message, driver_failed)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Handshake, job_id, server_nonce)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RankInfo, job_id, check_list, rank, world_size, host, host_id,
                                   node, local_size, gpu, is_missing_gpu, nccl_host_id,
                                   allows_shared_gpu, findings, timeout, exits_early)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(StepResult, state, text, data, numbers, findings, rank, host,
                                   gpu)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RendezvousResult, findings, summary, gpu_summary, uses_gpu,
                                   host_count, nonce, timeout)

namespace {

using Json = nlohmann::json;

constexpr int kMaxJsonDepth = 6;

bool validate_json_value(int depth, Json::parse_event_t /*event*/, Json& value) {
  if (depth > kMaxJsonDepth) throw std::range_error("JSON nesting exceeds kMaxJsonDepth");
  if (value.is_string()) value = sanitize_string(value.get_ref<const std::string&>());
  return true;
}

}  // namespace

std::string Gpu::text() const {
  return fmt::format("cuda:{} ({}, PCI {})", index, name, pci_bus_id);
}

template <class Message>
std::string encode(const Message& message) {
  return Json(message).dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

template <class Message>
std::optional<Message> decode(const std::string& bytes) {
  try {
    const Json json = Json::parse(bytes, validate_json_value);
    Message message = json.get<Message>();
    // The round trip rejects unknown fields and numbers that overflow their field.
    return Json(message) == json ? std::optional(std::move(message)) : std::nullopt;
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

#define CKPT_MESSAGE(Message)                  \
  template std::string encode(const Message&); \
  template std::optional<Message> decode(const std::string&)  // NOLINT(bugprone-macro-parentheses)
CKPT_MESSAGE(GpuList);
CKPT_MESSAGE(Handshake);
CKPT_MESSAGE(RankInfo);
CKPT_MESSAGE(StepResult);
CKPT_MESSAGE(StepResults);
CKPT_MESSAGE(RendezvousResult);
#undef CKPT_MESSAGE

std::vector<Finding> merge_findings(const StepResults& results) {
  constexpr size_t kMaxFindingCount = 32;
  // Fatal findings sort first, so that truncation drops warnings before errors.
  std::map<std::tuple<bool, std::string, std::string, std::string>, StepResults> ranks_by_finding;
  for (const StepResult& result : results) {
    for (const Finding& finding : result.findings) {
      ranks_by_finding[{!finding.fatal, finding.code, finding.cause, finding.fix}].push_back(
          {.rank = result.rank, .host = result.host});
    }
  }
  std::vector<Finding> merged;
  for (const auto& [finding, group] : ranks_by_finding) {
    const auto& [warning, code, cause, fix] = finding;
    if (merged.size() == kMaxFindingCount) {
      merged.back().fix +=
          fmt::format(" {} more findings are not shown.", ranks_by_finding.size() - merged.size());
      break;
    }
    merged.push_back(
        {code, fmt::format("For {}: {}", format_ranks_by_host(group), cause), fix, !warning});
  }
  return merged;
}

}  // namespace ckpt::doctor
