#include "formats/utf8.h"

#include <fmt/format.h>

namespace ckpt {

bool is_utf8(std::string_view text, bool allows_surrogates) {
  for (size_t offset = 0; offset < text.size();) {
    const auto lead = static_cast<uint8_t>(text[offset++]);
    if (lead < 0x80) continue;
    const size_t continuation_count = lead >= 0xf0 ? 3 : lead >= 0xe0 ? 2 : 1;
    if (lead < 0xc2 || lead > 0xf4 || continuation_count > text.size() - offset) return false;
    uint32_t code = lead & (0x3f >> continuation_count);
    for (const char next : text.substr(offset, continuation_count)) {
      if ((next & 0xc0) != 0x80) return false;
      code = code << 6 | (next & 0x3f);
    }
    if ((continuation_count == 2 && code < 0x800) ||
        (continuation_count == 3 && (code < 0x10000 || code > 0x10ffff))) {
      return false;
    }
    if (!allows_surrogates && code >= 0xd800 && code <= 0xdfff) return false;
    offset += continuation_count;
  }
  return true;
}

void append_utf8(std::string& text, uint32_t code_point) {
  const int continuation_count = code_point < 0x80      ? 0
                                 : code_point < 0x800   ? 1
                                 : code_point < 0x10000 ? 2
                                                        : 3;
  text += static_cast<char>((continuation_count == 0 ? 0 : 0xff80 >> continuation_count) |
                            code_point >> (6 * continuation_count));
  for (int i = continuation_count - 1; i >= 0; --i) {
    text += static_cast<char>(0x80 | (code_point >> 6 * i & 0x3f));
  }
}

std::string percent_encode(std::string_view name, std::string_view must_escape) {
  const bool valid = is_utf8(name);
  std::string text;
  for (const char c : name) {
    const auto byte = static_cast<uint8_t>(c);
    if (must_escape.contains(c) || (!valid && byte >= 0x80)) {
      text += fmt::format("%{:02X}", byte);
    } else {
      text += c;
    }
  }
  return text;
}

}  // namespace ckpt
