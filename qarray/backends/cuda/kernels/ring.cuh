// The ring of STAGES stages in shared memory, through which a product's operands pass along K.
// A stage has STAGE_STEPS steps, which is a whole tile or half of one. geometry.py chooses both.
#pragma once
#include "tiles.cuh"

constexpr int THREADS = 128;
constexpr int SLABS = 2, LINES = 2 * SLABS;  // for each warp, and for each lane

DEVICE int x_stage_bytes();  // which each kernel defines

DEVICE int stage_depth() { return 16 * STAGE_STEPS; }
DEVICE int stages_per_tile() { return STEPS / STAGE_STEPS; }
DEVICE int stage_lane_vectors() { return lane_vectors() / stages_per_tile(); }
DEVICE int slab_stage_bytes() { return 16 * 32 * stage_lane_vectors(); }
DEVICE int word_stage_bytes() { return TILE_N / 16 * slab_stage_bytes(); }
DEVICE int grid_stage_bytes(int type) { return greater(stage_depth() / GROUP, 1) * grid_bytes(type); }

DEVICE int stage_bytes() {
  return word_stage_bytes() + x_stage_bytes() + grid_stage_bytes(SCALE) + grid_stage_bytes(affine_type());
}

struct Stage {
  u8 *words, *x, *scales, *affine;

  DEVICE Stage(int index) {
    words = dynamic_shared() + index * stage_bytes();
    x = words + word_stage_bytes();
    scales = x + x_stage_bytes();
    affine = scales + grid_stage_bytes(SCALE);
  }

  // Vector `i` of one of this warp's slabs, for any lane.
  DEVICE Vector vector(int slab, int i, int lane) const {
    const Vector* warps = (const Vector*)(words + threadIdx.x / 32 * SLABS * slab_stage_bytes());
    return warps[32 * (slab * stage_lane_vectors() + i) + lane];
  }
};

DEVICE int at_most_int(i64 count) { return lesser<i64>(count, 1 << 30); }

// This thread's share of some contiguous bytes. `source` is the first of that share.
DEVICE void copy_share(u8* target, const u8* source, int bytes) {
  target += 16 * threadIdx.x;
#pragma unroll
  for (int i = 0; i < bytes; i += 16 * THREADS) {
    if (i + 16 * THREADS <= bytes || 16 * threadIdx.x < bytes - i) copy_async(target + i, source + i, 16);
  }
}

// This thread's share of each stage of weights in turn. Every address is worked out once, and then
// stepped.
struct WeightFetcher {
  const u8 *words, *scales, *affine;
  int word_step;    // which alternates, if a stage is half of each slab
  int stages_left;  // until the scales change

  DEVICE WeightFetcher(const Tiles& w, i64 band, i64 tile) {
    const u32 mine = 16 * threadIdx.x, slab = mine / slab_stage_bytes();
    const i64 column = tile * TILE_K, cell = column / w.edge, grid_row = band * w.scale_rows + cell;
    words = (const u8*)w.tile(band, tile) + mine + slab * (stages_per_tile() - 1) * slab_stage_bytes();
    word_step = slab_stage_bytes();
    scales = (const u8*)w.stored.scales + grid_row * grid_bytes(SCALE) + mine;
    affine = (const u8*)w.stored.affine + grid_row * grid_bytes(affine_type()) + mine;
    stages_left = at_most_int(((cell + 1) * w.edge.value - column) / stage_depth());
  }

  DEVICE void fetch(const Stage& stage, const Tiles& w) {
#pragma unroll
    for (int i = 0; i < word_stage_bytes(); i += 16 * THREADS) {
      copy_async(stage.words + 16 * threadIdx.x + i, words + i * stages_per_tile(), 16);
    }
    copy_share(stage.scales, scales, grid_stage_bytes(SCALE));
    copy_share(stage.affine, affine, grid_stage_bytes(affine_type()));
    words += stages_per_tile() == 1 ? 16 * tile_vectors() : word_step;
    word_step = 16 * tile_vectors() - word_step;
    if (GROUP == TILE_K && --stages_left > 0) return;
    scales += grid_stage_bytes(SCALE), affine += grid_stage_bytes(affine_type());
    stages_left = at_most_int(w.edge.value / stage_depth());
  }
};

// Waits until this thread's copies into the oldest stage have landed.
DEVICE void wait_for_stage() {
  if (STAGES == 4) wait_for_copies<2>();
  else if (STAGES == 3) wait_for_copies<1>();
  else wait_for_copies<0>();
}

// Calls `add(stage, turn)` for each turn, while `fetch(stage)` fills the stages of later ones.
template <class Fetch, class Add>
DEVICE void go_around(int turns, Fetch fetch, Add add) {
  // Every stage commits, even nothing, to keep the count.
#pragma unroll 1
  for (int ahead = 0; ahead < STAGES - 1; ahead++) {
    if (ahead < turns) fetch(Stage(ahead));
    commit_copies();
  }
#pragma unroll 1
  for (int turn = 0, full = 0, spent = STAGES - 1; turn < turns; turn++) {
    wait_for_stage();
    __syncthreads();  // this turn's stage has landed, and all are done with the one before it
    if (turn + STAGES - 1 < turns) fetch(Stage(spent));
    commit_copies();
    add(Stage(full), turn);
    spent = full, full = full + 1 == STAGES ? 0 : full + 1;
  }
  __syncthreads();  // all are done with the last stage
}
