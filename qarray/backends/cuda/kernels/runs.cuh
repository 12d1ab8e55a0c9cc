// The quantizers' unit of work. A run is 32 neighbours on a line, held in one thread's registers.
// Whatever the width of a code, it packs into BITS whole words.
#pragma once
#include "addressing.cuh"
#include "scale_rule.cuh"

constexpr int RUN = 32;

// The argument of every quantize kernel.
struct Quantize {
  const void* x;
  Stored out;
  Rule rule;
  u32* flags;
  u32* spoiled;  // for each global block, under integer scales
  SharedRange* ranges;
  i64 cells;        // in the grid of scales
  i64 repeats;      // runs per thread, in block_ranges
  int finite_only;  // whether block_ranges passes over NaN and infinity
  int team;         // threads per block of values, in quantize_blocks; a power of two
  Divisor line_runs, team_runs, line_teams, stack_bands;
  Addressing addressing;
};

struct Run {
  Offsets line;
  i64 column;
  int count;  // below RUN at the end of a line, and 0 for a thread with no work
};

DEVICE Run run_at(const Addressing& addressing, i64 line, i64 column, bool wanted = true) {
  if (!wanted || line >= addressing.lines || column >= addressing.length) return {};
  return {start_of_line(addressing, line), column, (int)lesser<i64>(addressing.length - column, RUN)};
}

// Where the global terms lie that stand over the run's value `i`.
DEVICE i64 globals_of(const Quantize& job, const Run& run, int i) {
  return run.line.globals + (run.column + i) / job.addressing.global_edge;
}

// Integer scales have no NaN, so spoil_globals gives one to the global scale over a bad block.
DEVICE void mark_spoiled(const Quantize& job, i64 globals, u32 flags) {
  if (is_integer(SCALE) && (flags & SPOILED)) atomicOr(job.spoiled + globals, 1u);
}

DEVICE Run nth_run(const Quantize& job, i64 index) {
  const i64 line = index / job.line_runs;
  return run_at(job.addressing, line, (index - line * job.line_runs.value) * RUN);
}

// A warp copies its float32 runs to shared memory with neighbouring lanes on neighbouring 16 bytes,
// and then each lane reads its own. The slot of a lane is [ its run | where that comes from ], an
// odd number of vectors, so the reads meet no bank conflicts.
DEVICE void load_staged(float (&values)[RUN], const u8* source, int bytes) {
  struct alignas(16) Request {
    const u8* source;
    int bytes;
  };
  const int vectors = RUN / 4, lane = threadIdx.x % 32;
  Vector* slots = (Vector*)dynamic_shared() + (threadIdx.x - lane) * (vectors + 1);
  Vector* mine = slots + lane * (vectors + 1);
  *(Request*)(mine + vectors) = {source, bytes};
  __syncwarp();
#pragma unroll
  for (int i = 0; i < vectors; i++) {
    Vector* slot = slots + (i * 32 + lane) / vectors * (vectors + 1);
    const Request request = *(const Request*)(slot + vectors);
    const int part = lane % vectors, wanted = lesser(request.bytes - 16 * part, 16);
    if (wanted > 0) copy_async(slot + part, request.source + 16 * part, wanted);
  }
  commit_copies();
  wait_for_copies<0>();
  __syncwarp();  // the copies of other lanes have landed too
#pragma unroll
  for (int i = 0; i < vectors; i++) {
    const Vector vector = mine[i];
#pragma unroll
    for (int j = 0; j < 4; j++) values[4 * i + j] = __uint_as_float(vector.word[j]);
  }
}

// A 16-bit run is half a line of the cache, so a warp's loads meet few enough lines as they are.
DEVICE void load_halves(float (&values)[RUN], const Vector* source) {
#pragma unroll
  for (int i = 0; i < RUN / 8; i++) {
    const Vector vector = source[i];
#pragma unroll
    for (int j = 0; j < 8; j++) {
      values[8 * i + j] = from_bits(vector.word[j / 2] >> j % 2 * 16 & 0xffff, DTYPE);
    }
  }
}

// Called by whole warps. A short run repeats its last value, which leaves its range as it is.
DEVICE void load_run(float (&values)[RUN], const Quantize& job, const Run& run) {
  const i64 step = VECTOR ? 1 : job.addressing.step, first = run.line.dense + run.column * step;
  if (VECTOR && DTYPE == FLOAT32) {
    load_staged(values, (const u8*)job.x + 4 * first, 4 * run.count);
  } else if (VECTOR && run.count == RUN) {
    load_halves(values, (const Vector*)((const u16*)job.x + first));
  } else {
#pragma unroll
    for (int i = 0; i < RUN; i++) {
      values[i] = i < run.count ? load_number(job.x, first + i * step, DTYPE) : 0.0f;
    }
  }
  if (run.count == RUN) return;
#pragma unroll
  for (int i = 1; i < RUN; i++) values[i] = i < run.count ? values[i] : values[i - 1];
}

struct PackedRun {
  u32 word[8] = {};

  // Called for every position, in order. Bits above the code are dropped.
  DEVICE void set(int position, u32 code) {
    const int index = position * BITS / 32, shift = position * BITS % 32;
    if (32 % BITS == 0) {
      word[index] = __funnelshift_r(word[index], code, BITS);
      return;
    }
    code &= (1 << BITS) - 1;
    word[index] |= code << shift;
    if (shift + BITS > 32) word[index + 1] |= code >> (32 - shift);
  }

  DEVICE void skip_group(int start) {
#pragma unroll
    for (int i = start; i < start + GROUP; i++) set(i, 0);
  }

  // Encodes the GROUP values from `start` on. A scale that was `chosen` for them bounds their
  // quotients, which one that the caller gave does not.
  DEVICE void encode_group(const float (&values)[RUN], int start, const Codec& codec,
                           const Scaling& scaling, bool chosen) {
    if (chosen && codec.has_safe_reciprocal(scaling.scale)) {
      const Reciprocal reciprocal(scaling.scale);
#pragma unroll
      for (int i = start; i < start + GROUP; i++) {
        set(i, codec.encode_by_reciprocal(values[i], scaling, reciprocal));
      }
    } else {
#pragma unroll
      for (int i = start; i < start + GROUP; i++) set(i, codec.encode(values[i], scaling));
    }
  }

  DEVICE void store(u32* words, const Run& run) const {
    u32* target = words + run.line.words + run.column / RUN * BITS;
    if (BITS % 4 == 0 && run.count == RUN && (u64)target % 16 == 0) {
      ((Vector*)target)[0] = {{word[0], word[1], word[2], word[3]}};
      if (BITS == 8) ((Vector*)target)[1] = {{word[4], word[5], word[6], word[7]}};
      return;
    }
#pragma unroll
    for (int i = 0; i < BITS; i++) {
      const int used = run.count * BITS - 32 * i;  // the rest is padding, which must be zero
      if (used > 0) target[i] = used < 32 ? word[i] & ((1u << used) - 1) : word[i];
    }
  }
};

// Follows a run from block to block, for blocks of any length.
struct BlockWalk {
  i64 cell, left, edge;

  DEVICE BlockWalk(const Addressing& addressing, const Run& run) : edge(addressing.edge.value) {
    const i64 along = run.column / addressing.edge;
    cell = run.line.scales + along;
    left = (along + 1) * edge - run.column;
  }

  // Steps over one value. True if the next one starts a block.
  DEVICE bool advance() {
    if (--left > 0) return false;
    cell++, left = edge;
    return true;
  }
};
