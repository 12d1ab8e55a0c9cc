// Encodes again, stochastically, under the scales that are stored: the reference's
// `encode_stochastically` and `noise.uniform`.
#include "runs.cuh"

struct Stochastic {
  Quantize quantize;
  Divisor length, inner;  // of the packed axis, and of the caller's axes after it together
  const u32* keys;  // two
};

constexpr int NOISE_BITS = 22;

DEVICE int noise_at(const Stochastic& job, u32 index) {
  u32 state = index * 0x9e3779b9u + job.keys[0];
  state = (state ^ state >> 16) * 0x85ebca6bu;
  state = (state ^ state >> 13 ^ job.keys[1]) * 0xc2b2ae35u;
  return state >> (32 - NOISE_BITS);
}

// The integer below or above.
DEVICE float either(float steps, int noise) {
  return ((int)(steps * (1 << NOISE_BITS)) + noise) >> NOISE_BITS;
}

DEVICE float neighbour(const Codec& codec, float wanted, int noise) {
  if (KIND == CODEBOOK) {
    const auto level = [&](int rung) { return codec.value(codec.codebook->codes[rung]); };
    int rung = codec.rung_of(wanted);
    rung -= wanted < level(rung);
    const float below = level(rung), above = level(rung + (below < codec.top));
    return noise * ((above - below) / (1 << NOISE_BITS)) < wanted - below ? above : below;
  }
  if (KIND != SMALL_FLOAT) return either(wanted, noise);
  const u32 least_exponent = (129 - (1 << (BITS - MANTISSA - 2))) << 23;
  const u32 gap = greater(__float_as_uint(wanted) & INFINITY_BITS, least_exponent) - (MANTISSA << 23);
  const float steps = wanted * __uint_as_float((254 << 23) - gap);
  return copysignf(either(fabsf(steps), noise) * __uint_as_float(gap), wanted);
}

DEVICE u32 encode_either(const Stochastic& job, const Codec& codec, float x, const Scaling& scaling,
                         int noise) {
  const float point = AFFINE == ZERO_POINT ? scaling.shift : 0.0f;
  const float quotient = codec.quotient(AFFINE == OFFSET ? x - scaling.shift : x, scaling.scale);
  const float wanted = clip(quotient, codec.bottom - point, codec.top - point);
  const float level = neighbour(codec, wanted, noise);
  const bool finite = fabsf(codec.decode(level + point, scaling)) < job.quantize.rule.value_limit;
  return codec.nearest(finite ? level : wanted, scaling);
}

KERNEL(128, 4) round_stochastic(ARGUMENT Stochastic job) {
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
    const int noise = noise_at(job, first + i * (u32)inner);
    packed.set(i, encode_either(job, codec, values[i], scaling, noise));
    if (GROUP < RUN && i + 1 < run.count && walk.advance()) {
      scaling = load_scaling(codec, plain.out, walk.cell, walk.cell, globals_of(plain, run, i + 1));
    }
  }
  packed.store(plain.out.words, run);
}
