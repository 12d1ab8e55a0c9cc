// Encodes again, other than to nearest, under the scales that are stored: the reference's
// `encode_by_neighbours` and `noise.uniform`.
#include "runs.cuh"

struct EncodeAgain {
  Quantize quantize;
  Divisor length, inner;  // of the packed axis, and of the caller's axes after it together
  const u32* keys;  // two, or null unless the rounding is stochastic
  int away;  // then whether ties go away from zero, rather than every value toward it
};

constexpr int NOISE_BITS = 22;

DEVICE int noise_at(const EncodeAgain& job, u32 index) {
  u32 state = index * 0x9e3779b9u + job.keys[0];
  state = (state ^ state >> 16) * 0x85ebca6bu;
  state = (state ^ state >> 13 ^ job.keys[1]) * 0xc2b2ae35u;
  return state >> (32 - NOISE_BITS);
}

// The integer below or above.
DEVICE float either(float steps, int noise) {
  return ((int)(steps * (1 << NOISE_BITS)) + noise) >> NOISE_BITS;
}

// Whether a directed rounding takes a codebook's upper neighbour.
DEVICE bool rises(float wanted, float below, float above, bool away) {
  const double middle = ((double)below + above) / 2;
  if (away) return wanted > middle || (wanted == middle && middle > 0);
  return wanted > below && (middle < 0 || (middle == 0 && wanted > 0));
}

DEVICE float neighbour(const EncodeAgain& job, const Codec& codec, float wanted, u32 index) {
  int noise = job.keys ? noise_at(job, index) : job.away << (NOISE_BITS - 1);
  // A float is stepped by its magnitude, and an integer is not.
  if (!job.keys && KIND != SMALL_FLOAT && wanted < 0) noise = (1 << NOISE_BITS) - 1 - noise;
  if (KIND == CODEBOOK) {
    const auto level = [&](int rung) { return codec.value(codec.codebook->codes[rung]); };
    int rung = codec.rung_of(wanted);
    rung -= wanted < level(rung);
    const float below = level(rung), above = level(rung + (below < codec.top));
    if (!job.keys) return rises(wanted, below, above, job.away) ? above : below;
    return noise * ((above - below) / (1 << NOISE_BITS)) < wanted - below ? above : below;
  }
  if (KIND != SMALL_FLOAT) return either(wanted, noise);
  const u32 least_exponent = (129 - (1 << (BITS - MANTISSA - 2))) << 23;
  const u32 gap = greater(__float_as_uint(wanted) & INFINITY_BITS, least_exponent) - (MANTISSA << 23);
  const float steps = wanted * __uint_as_float((254 << 23) - gap);
  return copysignf(either(fabsf(steps), noise) * __uint_as_float(gap), wanted);
}

DEVICE u32 encode_either(const EncodeAgain& job, const Codec& codec, float x, const Scaling& scaling,
                         u32 index) {
  const float point = AFFINE == ZERO_POINT ? scaling.shift : 0.0f;
  const float quotient = codec.quotient(AFFINE == OFFSET ? x - scaling.shift : x, scaling.scale);
  const float wanted = clip(quotient, codec.bottom - point, codec.top - point);
  const float level = neighbour(job, codec, wanted, index);
  const bool finite = fabsf(codec.decode(level + point, scaling)) < job.quantize.rule.value_limit;
  return codec.nearest(finite ? level : wanted, scaling);
}

KERNEL(128, 4) encode_again(ARGUMENT EncodeAgain job) {
  const Quantize& plain = job.quantize;
  const Codec codec(plain.out);
  const Run run = nth_run(plain, thread_index());
  float values[RUN];
  load_run(values, plain, run);
  if (run.count == 0) return;

  // Lines are only joined if they are whole runs, so a run lies in one of the caller's.
  const i64 flat = thread_index() / plain.line_runs * plain.addressing.length + run.column;
  const i64 line = flat / job.length, slab = line / job.inner, inner = job.inner.value;
  const u32 first = (flat + (slab - line) * job.length.value - slab) * inner + line;  // in C order

  BlockWalk walk(plain.addressing, run);
  Scaling scaling = load_scaling(codec, plain.out, walk.cell, walk.cell, globals_of(plain, run, 0));
  PackedRun packed;
#pragma unroll
  for (int i = 0; i < RUN; i++) {
    packed.set(i, encode_either(job, codec, values[i], scaling, first + i * (u32)inner));
    if (GROUP < RUN && i + 1 < run.count && walk.advance()) {
      scaling = load_scaling(codec, plain.out, walk.cell, walk.cell, globals_of(plain, run, i + 1));
    }
  }
  packed.store(plain.out.words, run);
}
