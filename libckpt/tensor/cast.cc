#include "tensor/cast.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include "base/dtype_table.h"
#include "base/strings.h"
#include "base/throw_error.h"

namespace ckpt {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// The conversions are branchless, so that the compiler vectorizes the loops that call them.
uint32_t select_bits(bool condition, uint32_t a, uint32_t b) {
  const uint32_t mask = -static_cast<uint32_t>(condition);
  return (a & mask) | (b & ~mask);
}

float decode_bfloat16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

uint16_t encode_bfloat16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return select_bits((bits & 0x7fffffff) > 0x7f800000, 0x7fc0,
                     (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

// The exponent biases of float16 (15) and float32 (127) differ by 112. Multiplying by 2^112
// corrects the bias and normalizes subnormals.
float decode_float16(uint16_t half) {
  const uint32_t shifted = (half & 0x7fffU) << 13;
  const auto finite = std::bit_cast<uint32_t>(std::bit_cast<float>(shifted) * 0x1p112F);
  return std::bit_cast<float>(select_bits(shifted >= 0x0f800000, shifted | 0x7f800000, finite) |
                              (half & 0x8000U) << 16);
}

uint16_t encode_float16(float value) {
  const uint32_t magnitude = std::bit_cast<uint32_t>(value) & 0x7fffffff;
  // float32 values near 0.5 have the spacing of float16 subnormals, so adding 0.5 rounds correctly.
  const uint32_t subnormal =
      std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - 0x3f000000;
  const uint32_t normal = (magnitude - (112U << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const uint32_t non_finite = select_bits(magnitude > 0x7f800000, 0x7e00, 0x7c00);
  return select_bits(magnitude >= 0x47800000, non_finite,
                     select_bits(magnitude < 0x38800000, subnormal, normal)) |
         (std::bit_cast<uint32_t>(value) >> 16 & 0x8000);
}

// Rounding to odd avoids double rounding: the result rounds to a narrower type as `value` would.
float round_to_odd(double value) {
  const auto nearest = static_cast<float>(value);
  if (nearest == value || !std::isfinite(nearest)) return nearest;
  const uint32_t towards_zero =
      std::bit_cast<uint32_t>(nearest) - (std::abs(nearest) > std::abs(value));
  return std::bit_cast<float>(towards_zero | 1);
}

enum class SpecialValues { kIeee, kNanIsLargest, kNanIsMinusZero };

template <int kMantissa, int kBias, SpecialValues kSpecialValues>
float decode_float8(uint8_t bits) {
  static const std::array<float, 256> values = [] {
    std::array<float, 256> table{};
    for (int i = 0; i < 128; ++i) {
      const int exponent = i >> kMantissa;
      const int fraction = i & ((1 << kMantissa) - 1);
      table[i] = std::ldexp(static_cast<float>(fraction + (exponent > 0 ? 1 << kMantissa : 0)),
                            std::max(exponent, 1) - kBias - kMantissa);
      if (kSpecialValues == SpecialValues::kIeee && exponent == 127 >> kMantissa) {
        table[i] = fraction == 0 ? kInfinity : kNan;
      }
      if (kSpecialValues == SpecialValues::kNanIsLargest && i == 127) table[i] = kNan;
      table[i + 128] =
          kSpecialValues == SpecialValues::kNanIsMinusZero && i == 0 ? kNan : -table[i];
    }
    return table;
  }();
  return values[bits];
}

float decode_float8_exponent(uint8_t bits) {
  return bits == 255 ? kNan : std::ldexp(1.0F, bits - 127);
}
float decode_bool(uint8_t bits) { return bits != 0 ? 1 : 0; }

template <class Number>
Number decode_identity(Number value) {
  return value;
}

template <class Stored, auto kDecode, class Decoded>
void decode_numbers(const std::byte* source, std::span<Decoded> destination) {
  const auto* stored = reinterpret_cast<const Stored*>(source);
  for (size_t i = 0; i < destination.size(); ++i)
    destination[i] = static_cast<Decoded>(kDecode(stored[i]));
}

struct Decoder {
  std::string_view dtype;
  void (*to_doubles)(const std::byte*, std::span<double>);
  void (*to_floats)(const std::byte*, std::span<float>);
};

template <class Stored, auto kDecode = decode_identity<Stored>>
constexpr Decoder make_decoder(std::string_view dtype) {
  return {dtype, decode_numbers<Stored, kDecode, double>, decode_numbers<Stored, kDecode, float>};
}

constexpr std::array kDecoders = {
    make_decoder<float>("float32"),
    make_decoder<uint16_t, decode_bfloat16>("bfloat16"),
    make_decoder<uint16_t, decode_float16>("float16"),
    make_decoder<double>("float64"),
    make_decoder<int64_t>("int64"),
    make_decoder<int32_t>("int32"),
    make_decoder<int16_t>("int16"),
    make_decoder<int8_t>("int8"),
    make_decoder<uint64_t>("uint64"),
    make_decoder<uint32_t>("uint32"),
    make_decoder<uint16_t>("uint16"),
    make_decoder<uint8_t>("uint8"),
    make_decoder<uint8_t, decode_bool>("bool"),
    make_decoder<uint16_t, decode_float16>("complex32"),
    make_decoder<float>("complex64"),
    make_decoder<double>("complex128"),
    make_decoder<uint8_t, decode_float8<3, 7, SpecialValues::kNanIsLargest>>("float8_e4m3fn"),
    make_decoder<uint8_t, decode_float8<3, 8, SpecialValues::kNanIsMinusZero>>("float8_e4m3fnuz"),
    make_decoder<uint8_t, decode_float8<2, 15, SpecialValues::kIeee>>("float8_e5m2"),
    make_decoder<uint8_t, decode_float8<2, 16, SpecialValues::kNanIsMinusZero>>("float8_e5m2fnuz"),
    make_decoder<uint8_t, decode_float8_exponent>("float8_e8m0fnu"),
};

const Decoder& get_decoder(const DType& dtype) {
  return kDecoders.at(std::ranges::find(kDecoders, dtype.name, &Decoder::dtype) -
                      kDecoders.begin());
}

template <class Number>
bool has_finite_overflow(std::span<const Number> values, Number limit) {
  int has_overflow = 0;
  for (const Number value : values) {
    has_overflow |= (std::abs(value) >= limit) & (std::abs(value) != kInfinity);
  }
  return has_overflow != 0;
}

}  // namespace

bool is_floating(const DType& dtype) {
  const DTypeInfo* info = find_dtype_info(dtype);
  return info != nullptr && info->kind == DTypeKind::kFloat;
}

int count_numbers_per_element(const DType& dtype) {
  const DTypeInfo* info = find_dtype_info(dtype);
  if (info == nullptr || info->kind == DTypeKind::kOpaque) return 0;
  return info->kind == DTypeKind::kComplex ? 2 : 1;
}

void to_doubles(const DType& dtype, const std::byte* source, std::span<double> destination) {
  get_decoder(dtype).to_doubles(source, destination);
}

DType parse_cast_target(std::string_view text) {
  const std::string name = to_lower_case(text.substr(text.starts_with("torch.") ? 6 : 0));
  const auto is_one_of = [&](auto... spellings) { return ((name == spellings) || ...); };
  if (is_one_of("bf16", "bfloat16")) return {"bfloat16", 2};
  if (is_one_of("fp16", "f16", "float16", "half")) return {"float16", 2};
  if (is_one_of("fp32", "f32", "float32", "float")) return {"float32", 4};
  if (is_one_of("fp64", "f64", "float64", "double")) return {"float64", 8};
  throw_error(ErrorCode::kInvalid, "cannot cast to {}. Choose bf16, fp16, fp32 or fp64.",
              quote_string(text));
}

bool cast(const DType& source_dtype, const std::byte* source, const DType& destination_dtype,
          std::byte* destination, int64_t count) {
  const Decoder& decoder = get_decoder(source_dtype);
  if (destination_dtype.size == 8) {
    decoder.to_doubles(source,
                       {reinterpret_cast<double*>(destination), static_cast<size_t>(count)});
    return true;
  }
  const bool to_half = destination_dtype.name == "float16";
  const double limit = find_dtype_info(destination_dtype)->range.upper;
  std::array<float, 2048> buffer;
  bool overflow = false;
  for (int64_t index = 0; index < count; index += buffer.size()) {
    const auto floats = std::span(buffer).first(std::min<size_t>(buffer.size(), count - index));
    const std::byte* next = source + index * source_dtype.size;
    decoder.to_floats(next, floats);
    if (source_dtype.size == 8) {
      const std::span doubles(reinterpret_cast<const double*>(next), floats.size());
      overflow |= has_finite_overflow(doubles, find_dtype_info({"float32", 4})->range.upper);
      if (destination_dtype.size == 2)
        std::ranges::transform(doubles, floats.begin(), round_to_odd);
    }
    if (destination_dtype.size == 4) {
      std::ranges::copy(floats, reinterpret_cast<float*>(destination) + index);
    } else if (auto* halves = reinterpret_cast<uint16_t*>(destination) + index; to_half) {
      overflow |= has_finite_overflow<float>(floats, static_cast<float>(limit));
      for (size_t i = 0; i < floats.size(); ++i) halves[i] = encode_float16(floats[i]);
    } else {
      overflow |= has_finite_overflow<float>(floats, static_cast<float>(limit));
      for (size_t i = 0; i < floats.size(); ++i) halves[i] = encode_bfloat16(floats[i]);
    }
  }
  return !overflow;
}

}  // namespace ckpt
