#include "state/wrappers.h"

namespace ckpt {

std::vector<std::string_view> split_levels(std::string_view key) {
  std::vector<std::string_view> levels;
  for (size_t dot = 0; (dot = key.find('.')) != std::string_view::npos;
       key.remove_prefix(dot + 1)) {
    levels.push_back(key.substr(0, dot));
  }
  levels.push_back(key);
  return levels;
}

bool is_wrapper_level(std::string_view level) {
  return level == "module" || level == "_orig_mod" || level == "_fsdp_wrapped_module" ||
         level == "_checkpoint_wrapped_module" || level == "_forward_module";
}

std::string strip_wrappers(std::string_view key) {
  const std::vector<std::string_view> levels = split_levels(key);
  std::string result;
  for (size_t i = 0; i + 1 < levels.size(); ++i) {
    if (!is_wrapper_level(levels[i])) result.append(levels[i]).append(".");
  }
  return result.append(levels.back());
}

}  // namespace ckpt
