#include "weights/gguf_blocks.h"

#include "weights/grid_blocks.h"
#include "weights/records.h"

namespace headrace {
namespace blocks {

template <int NumValues, int NumBytes, void (*Unpack)(const uint8_t*, BlockTarget)>
void to_records(Format format, const uint8_t* rows, size_t num_rows, int num_inputs, uint8_t* records) {
  const Planes each = planes_of(format, NumValues), planes = planes_of(format, num_inputs);
  const size_t scale_bytes = each.block_scales, block_scale_bytes = each.offsets - each.block_scales;
  for (uint8_t* record = records; num_rows--; record += planes.end + num_inputs) {
    for (int i = 0; i < num_inputs / NumValues; ++i, rows += NumBytes) {
      Unpack(rows, {record + i * scale_bytes, record + planes.block_scales + i * block_scale_bytes,
                    record + planes.offsets + i * scale_bytes, record + planes.block_minima + i * block_scale_bytes,
                    record + planes.end + i * NumValues});
    }
  }
}

// A type that a matrix holds as plain levels.
template <int NumValues, int NumBytes, auto Unpack>
constexpr BlockType plain(std::string_view name, Format format, GridValues* grid = nullptr) {
  const BlockReader reader{format, to_records<NumValues, NumBytes, Unpack>};
  return {name, NumValues, NumBytes, reader, reader, grid};
}

template <int NumValues, int NumBytes, auto Widen, auto Unpack>
constexpr BlockType coded(std::string_view name, Format format, Coding coding, const Codebook* table = nullptr) {
  BlockType type = plain<NumValues, NumBytes, Widen>(name, format);
  format.coding = coding;
  format.codebook = table;
  type.held = {format, to_records<NumValues, NumBytes, Unpack>};
  return type;
}

using enum Number;

template <int NumBytes, Coding Kind, Number Values, int Span>
constexpr BlockType grid(std::string_view name) {
  BlockType type =
      plain<kBlockSize, NumBytes, widen_grid<Kind, Values, Span>>(name, {Values, float32, Span}, &grid_values<Kind>);
  type.held = {{int8, int8, Span, Offsets::none, false, Kind, &grid_values<Kind>.codebook},
               to_records<kBlockSize, NumBytes, unpack_grid<Kind, Span>>};
  return type;
}

constexpr Offsets kMinima = Offsets::minima;
constexpr BlockType kTypes[] = {
    plain<32, 18, unpack_nibbles<4, false>>("Q4_0", {int4}),
    plain<32, 20, unpack_nibbles<4, true>>("Q4_1", {int4, float16, 32, kMinima}),
    plain<32, 22, unpack_nibbles<5, false>>("Q5_0", {int5}),
    plain<32, 24, unpack_nibbles<5, true>>("Q5_1", {int5, float16, 32, kMinima}),
    plain<32, 34, unpack_q8_0>("Q8_0", {int8}),
    plain<256, 144, unpack_k<4>>("Q4_K", {int4, int8, 32, kMinima}),
    plain<256, 176, unpack_k<5>>("Q5_K", {int5, int8, 32, kMinima}),
    plain<256, 210, unpack_q6_k>("Q6_K", {int6, int8, 16}),
    coded<256, 84, unpack_q2_k<false>, unpack_q2_k<true>>("Q2_K", {int4, int8, 16, kMinima}, Coding::two_bits),
    coded<256, 110, unpack_q3_k<false>, unpack_q3_k<true>>("Q3_K", {int4, int8, 16}, Coding::three_bits),
    coded<32, 18, unpack_iq4_nl<false>, unpack_iq4_nl<true>>("IQ4_NL", {int8}, Coding::table, &kIq4Table),
    coded<256, 136, unpack_iq4_xs<false>, unpack_iq4_xs<true>>("IQ4_XS", {int8, int8}, Coding::table, &kIq4Table),
    coded<32, 17, widen_mxfp4, unpack_mxfp4>("MXFP4", {int5, bfloat16}, Coding::table, &kFp4Table),
    grid<66, Coding::iq2_xxs, int8, 32>("IQ2_XXS"),
    grid<74, Coding::iq2_xs, int8, 16>("IQ2_XS"),
    grid<82, Coding::iq2_s, int8, 16>("IQ2_S"),
    grid<98, Coding::iq3_xxs, int6, 32>("IQ3_XXS"),
    grid<110, Coding::iq3_s, int5, 32>("IQ3_S"),
    plain<256, 50, widen_iq1_s>("IQ1_S", {int5, float32}, &ternary_values),
    plain<256, 56, widen_iq1_m>("IQ1_M", {int5, float32, 16}, &ternary_values),
    plain<256, 54, widen_tq1_0>("TQ1_0", {int4, float16, 256}),
    plain<256, 66, widen_tq2_0>("TQ2_0", {int4, float16, 256}),
    plain<64, 36, widen_nvfp4>("NVFP4", {int5, bfloat16, 16}),
};

static const BlockType& find_type(std::string_view name) {
  const auto* found = std::ranges::find(kTypes, name, &BlockType::name);
  require(found != std::end(kTypes), "a GGUF block type that it knows", name);
  return *found;
}

}  // namespace blocks

void set_grid(std::string_view name, std::span<const int8_t> values) {
  const BlockType& type = blocks::find_type(name);
  require(type.grid, "a GGUF block type that has a grid", name);
  const Coding coding = type.held.format.coding;
  blocks::set_values(*type.grid, is_grid(coding) ? grid_of(coding) : blocks::kTernaryGrid, values);
}

const BlockType& block_type_named(std::string_view name, int num_inputs) {
  const BlockType& type = blocks::find_type(name);
  require(!type.grid || type.grid->is_set, "a GGUF block type whose grid has been set", name);
  require(checked_size(num_inputs) % type.num_values == 0, "inputs that make whole blocks", num_inputs);
  return type;
}

}  // namespace headrace
