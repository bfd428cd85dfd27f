// Rows that a checkpoint has quantised, on their way into a panel. No value changes.
// A record is one row: its planes, as kernels/formats.h has them, and then a byte for each level, code or float8.
// In a grid, the bytes of each block begin with the row's lane of each of the block's vectors.
#pragma once

#include "kernels/formats.h"

namespace headrace {

inline size_t record_bytes(Format format, int num_inputs) { return planes_of(format, num_inputs).end + num_inputs; }

// Up to 16 records into a zeroed panel. False if a scale or a value is not finite.
bool pack_records(const uint8_t* records, int num_rows, Format format, int num_inputs, uint8_t* panel);

}  // namespace headrace
