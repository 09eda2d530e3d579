// The messages between ranks, and from a child process to its parent.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ckpt/doctor/report.h"

namespace ckpt::doctor {

inline constexpr int kMaxRankCount = 1 << 20;
inline constexpr size_t kMaxRequestBytes = 16 << 10;
inline constexpr size_t kMaxReplyBytes = 1 << 20;

struct Gpu {
  int index = -1;  ///< The CUDA ordinal in the owning process; negative for no GPU.
  std::string name{};
  std::string uuid{};
  std::string pci_bus_id{};

  /// "cuda:1 (NVIDIA H100, PCI 0000:4E:00.0)"
  [[nodiscard]] std::string text() const;
};

struct GpuList {
  std::vector<Gpu> gpus{};
  std::string error_message{};  ///< Why `gpus` is empty.
  bool driver_failed = false;   ///< The driver is installed but returned an error.
};

/// The server's first message. A client waits for it, and so never sends data to another service.
struct Handshake {
  std::string job_id{};
  std::string server_nonce{};  ///< Lets a process recognize the server that it runs itself.
};

/// The message with which a process joins the rendezvous.
struct RankInfo {
  std::string job_id{};
  std::string check_list{};  ///< Names the checks that follow the rendezvous.
  int rank = 0;
  int world_size = 1;
  std::string host{};
  std::string host_id{};  ///< get_host_id()
  int node = -1;          ///< `node` and `local_size` are negative if unknown.
  int local_size = -1;
  Gpu gpu{};
  bool is_missing_gpu = false;     ///< The device is "auto" and no GPU is visible.
  std::string nccl_host_id{};      ///< NCCL_HOSTID.
  bool allows_shared_gpu = false;  ///< NCCL_MULTI_RANK_GPU_ENABLE.
  std::vector<Finding> findings{};
  double timeout = 0;        ///< Seconds until this process's deadline.
  bool exits_early = false;  ///< The process has failed and does not wait for the result.
};

/// The result of one step of a check, for one rank, one GPU or the entire job.
struct StepResult {
  enum State { kDone, kFailed, kStalled, kSkipped };

  int state = kDone;
  std::string text{};
  std::string data{};
  std::vector<double> numbers{};
  std::vector<Finding> findings{};
  int rank = 0;
  std::string host{};
  Gpu gpu{};
  /// A ReduceFunction may set it to give each rank its own `data`. It is not encoded.
  std::vector<std::string> data_by_rank{};
};

using StepResults = std::vector<StepResult>;

/// The validated membership, which the server sends to every rank.
struct RendezvousResult {
  std::vector<Finding> findings{};
  std::string summary{};
  std::string gpu_summary{};  ///< Empty unless every rank has a GPU.
  bool uses_gpu = false;
  int host_count = 1;
  std::string nonce{};
  double timeout = 0;  ///< Seconds for each later step; equal on all ranks.
};

template <class Message>
std::string encode(const Message& message);

/// Returns nullopt unless `bytes` is a valid Message. The decoded strings are safe to print.
template <class Message>
std::optional<Message> decode(const std::string& bytes);

/// Returns each distinct finding once, prefixed with the ranks that reported it.
std::vector<Finding> merge_findings(const StepResults& results);

}  // namespace ckpt::doctor
