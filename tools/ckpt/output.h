#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ckpt/base/device.h"

namespace ckpt::cli {

using Json = nlohmann::ordered_json;

/// "1.5 GB"
std::string format_size(int64_t bytes);

std::vector<std::string> list_device_names(std::span<const Device> devices);

/// "cpu,cuda:0". A long list is truncated.
std::string format_devices(const std::vector<Device>& devices);

/// Prints `rows` in aligned columns. The last cell of a row does not affect its column's width.
void print_table(const std::vector<std::vector<std::string>>& rows);

void print_json(const Json& json);

/// Prints `message` to standard error and, if `json` is set, as a JSON object to standard output.
void print_error(std::string_view message, bool json);

/// Throws if standard output could not be written.
void flush_output();

}  // namespace ckpt::cli
