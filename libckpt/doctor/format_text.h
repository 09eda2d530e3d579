// Text formatting for findings, and the hints that several findings share.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace ckpt::doctor {

/// "64 MiB", "1.5 TiB"
std::string format_binary_size(double bytes);

/// Like format_ranks(), but accepts unsorted `ranks` and truncates a long result.
std::string format_rank_list(std::vector<int> ranks);

/// Returns `text` unchanged if it is safe to print on a terminal, otherwise escaped.
std::string sanitize_string(const std::string& text);

/// Joins the first `max_count` items and appends the number of omitted items.
std::string join_truncated(const std::vector<std::string>& items, std::string_view separator = ", ",
                           size_t max_count = 8);

inline constexpr const char* kPeerToPeerHint =
    "Set NCCL_P2P_DISABLE=1 to run without peer-to-peer, more slowly. To fix the cause, check the "
    "IOMMU and PCI ACS settings: `lspci -vvv | grep ACSCtl` should show SrcValid-.";

inline constexpr const char* kNetworkHint =
    "Across nodes, set NCCL_SOCKET_IFNAME to a network interface that connects them, and try "
    "NCCL_IB_DISABLE=1.";

inline constexpr const char* kDriverHint =
    "Check nvidia-smi and dmesg on that node, and exclude the node if they hang or show Xid "
    "errors.";

inline constexpr const char* kLostRankHint =
    "Check that host for a crash, an out-of-memory kill or a hang.";

/// "ranks 0-3 on a; ranks 4-7 on b". Each element of `ranks` has a `rank` and a `host`.
template <class Ranks>
std::string format_ranks_by_host(const Ranks& ranks) {
  std::map<std::string, std::vector<int>> by_host;
  std::vector<std::string> hosts;
  for (const auto& entry : ranks) {
    if (!by_host.contains(entry.host)) hosts.push_back(entry.host);
    by_host[entry.host].push_back(entry.rank);
  }
  for (std::string& host : hosts) {
    host = format_rank_list(by_host[host]).append(" on ").append(host);
  }
  return join_truncated(hosts, "; ");
}

}  // namespace ckpt::doctor
