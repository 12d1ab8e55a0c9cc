// Decodes an array of any rank. geometry.py chooses the width of a thread's stores and the tiles.
//
// A tile is `span` threads along a line, by THREADS / span lines. Each thread decodes TURNS pieces,
// `span` pieces apart. Under VECTOR a piece is 16 aligned bytes of output inside one block, and
// otherwise it is one value.
#include "codec.cuh"
#include "addressing.cuh"
#include "fields.cuh"

constexpr int THREADS = 256, TURNS = 4;

struct Dequantize {
  Stored source;
  void* out;
  int span_shift;
  int uniform;  // whether each line of a tile lies inside one block
  Divisor line_tiles;
  Addressing addressing;
};

DEVICE Vector decode_vector(u64 fields, const Codec& codec, const Scaling& scaling) {
  const int size = size_of(DTYPE);
  Vector vector = {};
#pragma unroll
  for (int i = 0; i < 16 / size; i++) {
    const float value = codec.decode(codec.value(fields >> i * code_bits()), scaling);
    vector.word[i * size / 4] |= to_bits(value, DTYPE) << i * size % 4 * 8;
  }
  return vector;
}

KERNEL(THREADS, 4) dequantize(ARGUMENT Dequantize job) {
  const Codec codec(job.source);
  const Addressing& addressing = job.addressing;
  const int width = VECTOR ? 16 / size_of(DTYPE) : 1, span = 1 << job.span_shift;
  const i64 band = blockIdx.x / job.line_tiles, tile = blockIdx.x - band * job.line_tiles.value;
  const i64 line = band * (THREADS >> job.span_shift) + (threadIdx.x >> job.span_shift);
  const i64 first = (tile * TURNS * span + (threadIdx.x & (span - 1))) * width;
  if (line >= addressing.lines) return;
  const Offsets start = start_of_line(addressing, line);

  // Nothing uses a load until all have been issued, so that their latencies overlap.
  u64 fields[TURNS] = {};
  u32 scale[TURNS] = {}, affine[TURNS] = {};
  Globals globals[TURNS] = {};
#pragma unroll
  for (int turn = 0; turn < TURNS; turn++) {
    const i64 column = first + turn * span * width;
    if (column >= addressing.length) break;
    const i64 cell = column / addressing.edge;
    fields[turn] = load_codes(job.source, {column, start.words, start.scales + cell}, width);
    if (turn > 0 && job.uniform) continue;
    scale[turn] = load_bits(job.source.scales, start.scales + cell, SCALE);
    affine[turn] = load_bits(job.source.affine, start.affine + cell, affine_type());
    globals[turn] = load_globals(job.source, start.globals + column / addressing.global_edge);
  }

  Scaling scaling = {};
#pragma unroll
  for (int turn = 0; turn < TURNS; turn++) {
    const i64 column = first + turn * span * width;
    if (column >= addressing.length) break;
    if (turn == 0 || !job.uniform) {
      scaling = codec.under(globals[turn]).scaling(scale[turn], affine[turn]);
    }
    if (VECTOR) {
      u8* target = (u8*)job.out + (start.dense + column) * size_of(DTYPE);
      *(Vector*)target = decode_vector(fields[turn], codec, scaling);
    } else {
      const float value = codec.decode(codec.value(fields[turn]), scaling);
      store_number(job.out, start.dense + column * addressing.step, DTYPE, value);
    }
  }
}
