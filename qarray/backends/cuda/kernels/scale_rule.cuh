// From a block's least and greatest value to its scale: `choose_scales` of the reference.
#pragma once
#include "codec.cuh"

enum Flag { NON_FINITE = 1, NEGATIVE = 2, OVERFLOWED = 4, UNDERFLOWED = 8, HELD = 16 };
constexpr u32 SPOILED = NON_FINITE | NEGATIVE | OVERFLOWED;
// Flags are spread over many sectors, which the host joins, or every warp would queue for one.
constexpr int FLAG_SLOTS = 64, FLAG_SPACING = 8;

// `rules.Rule`, and the constants of the scale type.
struct Rule {
  int given, affine_given, rounds_up, covers, flips, global_flips, exponent;
  float reach, global_top, offset_step, scale_limit, offset_limit, offset_cap, value_limit;
  float least_global, most_global, least_integer_scale;
  float largest, farthest, smallest;
  u32 largest_bits, sign_bit, nan_bits;

  DEVICE bool saturates() const { return !is_finite(scale_limit); }
  // Whether a block's scale is sure to keep its quotients near the table's range.
  DEVICE bool bounds_quotients() const { return !given && !saturates(); }
};

struct Range {
  float least, most;

  static DEVICE Range empty() { return {infinity(), -infinity()}; }
  DEVICE void include(Range other) {
    least = min_or_nan(least, other.least);
    most = max_or_nan(most, other.most);
  }
  DEVICE void include(float value) { include(Range{value, value}); }

  // Joins the ranges of each aligned group of `lanes` lanes, a power of two.
  DEVICE void join_lanes(int lanes) {
    for (int distance = 1; distance < lanes; distance *= 2) {
      include(Range{__shfl_xor_sync(ALL_LANES, least, distance),
                    __shfl_xor_sync(ALL_LANES, most, distance)});
    }
  }
};

// A range that many thread blocks widen with atomicMax. All zeros is the empty range.
struct SharedRange {
  u32 depth, height;

  static DEVICE u32 key(float value) {
    const u32 bits = __float_as_uint(value);
    return bits >> 31 ? ~bits : bits | 0x80000000u;
  }
  static DEVICE float value(u32 key) { return __uint_as_float(key >> 31 ? key << 1 >> 1 : ~key); }

  DEVICE void include(Range range) {
    if (range.least > range.most) return;
    atomicMax(&depth, ~key(range.least));
    atomicMax(&height, key(range.most));
  }
  DEVICE Range read() const { return {value(~depth), value(height)}; }
};

// A block wants the scale `span / reach`, negated if `flip`.
struct Demand {
  float span, reach;
  bool flip;
};

// What is stored for a block.
struct Choice {
  u32 scale, affine, flags;
};

// The range that a scale has to cover. Adding zero turns -0.0 into 0.0.
DEVICE Range bounds_of(Range range) {
  if (has_global_offset()) range.least = fminf(range.least, 0.0f);
  if (AFFINE == OFFSET) return {range.least + 0.0f, range.most + 0.0f};
  return {fminf(range.least, 0.0f) + 0.0f, fmaxf(range.most, 0.0f) + 0.0f};
}

// Under `ceil`, the range that stays covered once its offset is rounded.
DEVICE Range widened(Range bounds, float bottom, float global_offset, const Rule& rule) {
  if (AFFINE != OFFSET || !rule.covers) return bounds;
  const float low = bounds.least, high = bounds.most;
  if (has_global_offset()) {
    const float unit = fabsf(global_offset);
    float steps = rintf(fminf(Codec::quotient(0.0f - low, unit), 256.0f));
    steps = fminf(steps + (steps * unit < 0.0f - low), rule.largest);
    return {fminf(low, fmaxf(0.0f - steps * unit, -FLOAT32_MAX)), high};
  }
  if (bottom == 0) {
    if (fabsf(low) > rule.offset_cap) return bounds;
    const u32 bits = to_bits(low, SCALE);
    return {from_bits(from_bits(bits, SCALE) > low ? bits + (low < 0 ? 1 : -1) : bits, SCALE), high};
  }
  const float size = fmaxf(high, 0.0f - low) * rule.offset_step;
  const float needed = size * (1.0f + fabsf(bottom) / (rule.reach * 0.5f));
  const float room = size > 0 ? fmaxf(needed, rule.smallest) : 0.0f;
  return {fmaxf(low - room, -FLOAT32_MAX), fminf(high + room, FLOAT32_MAX)};
}

// To clip nothing, serve the end of the table that needs the larger scale.
DEVICE Demand needier_end(float up, float top, float down, float depth, bool flip) {
  const bool needier = (double)up * depth >= (double)down * top;  // exact
  const bool upward = top > 0 && (depth <= 0 || needier);
  return {upward ? up : down, upward ? top : depth, flip};
}

// Where the zero point that needs the least scale lies, among `reach` steps.
DEVICE float steps_below_zero(float up, float down, float reach) {
  float steps = (int)(Codec::quotient(down * 0.5f, down * 0.5f + up * 0.5f) * reach);
  steps += (double)down * (reach - steps - 1.0f) > (double)up * steps;
  return clip(steps, down > 0 ? 1.0f : 0.0f, reach - (up > 0));
}

DEVICE Demand demand_of(Range bounds, float bottom, float top, const Rule& rule) {
  const float low = bounds.least, high = bounds.most, depth = -bottom;
  if (AFFINE == ZERO_POINT && rule.covers) {
    const float below = steps_below_zero(high, 0.0f - low, rule.reach);
    return needier_end(high, rule.reach - below, 0.0f - low, below, false);
  }
  if (AFFINE != NOT_AFFINE) {
    if (is_finite(high - low)) return {high - low, rule.reach, false};
    return {high * 0.5f - low * 0.5f, rule.reach * 0.5f, false};
  }
  const bool flip = rule.flips && (-low >= high) != (depth > top);
  if (!rule.rounds_up) return {fmaxf(high, 0.0f - low), rule.reach, flip};
  return needier_end(flip ? 0.0f - low : high, top, flip ? high : 0.0f - low, depth, flip);
}

// The factor under which `span / reach` takes the end of the inner type. It is rounded up.
DEVICE u32 global_term(float span, float reach, bool negative, const Rule& rule) {
  const float wanted = clip(span / (reach * rule.global_top), rule.least_global, rule.most_global);
  u32 bits = to_bits(wanted, global_type());
  bits += from_bits(bits, global_type()) < wanted;
  return bits | (u32)(negative != (bool)rule.global_flips) << (8 * size_of(global_type()) - 1);
}

DEVICE u32 global_offset_for(float low, const Rule& rule) {
  return has_global_offset() && low < 0 ? global_term(-low, 1.0f, true, rule) : 0;
}

// From a global block's greatest demand and lowest offset.
DEVICE Globals globals_for(Demand demand, float low, const Rule& rule) {
  const u32 scale = global_term(demand.span, demand.reach, demand.flip && rule.global_flips, rule);
  return {demand.span > 0 ? scale : to_bits(1.0f, global_type()), global_offset_for(low, rule)};
}

// What a block wants its stored scale's magnitude to be.
DEVICE float wanted_scale(Demand demand, const Codec& codec) {
  return demand.span / demand.reach / fabsf(codec.global_scale);
}

// The bits of the stored scale's magnitude.
DEVICE u32 round_scale(Demand demand, float wanted, float global_scale, const Rule& rule) {
  wanted = fminf(wanted, rule.farthest);
  if (SCALE == E8M0 && !rule.rounds_up) {
    int exponent = __float_as_uint(demand.span / global_scale) >> 23;
    if (exponent == 255) {  // a small global scale, under which the quotient overflows
      exponent = (__float_as_uint(demand.span * 0x1p-100f / global_scale) >> 23) + 100;
    }
    return lesser<int>(greater(exponent - rule.exponent, 0), rule.largest_bits);
  }
  u32 bits = SCALE == E8M0 ? __float_as_uint(wanted) >> 23 : to_bits(wanted, SCALE);
  if (is_integer(SCALE)) bits = greater<u32>(bits, wanted > rule.least_integer_scale);
  if (!rule.rounds_up) return bits;
  // One rounding keeps the sign of scale * reach - span, even where that underflows to zero.
  const float scale = fabsf(from_bits(bits, SCALE) * global_scale);
  const float slack = __fmaf_rn(scale, demand.reach, -demand.span);
  return lesser(bits + (__float_as_uint(slack) >> 31), rule.largest_bits);
}

// The stored bits of a scale whose product with the global scale is negative if `flip`.
DEVICE u32 with_sign(u32 magnitude, bool flip, const Codec& codec, const Rule& rule) {
  if (!is_integer(SCALE)) return magnitude | (flip && magnitude ? rule.sign_bit : 0);
  if (flip == (codec.global_scale < 0)) return lesser(magnitude, (u32)rule.largest);
  return SCALE == SIGNED_BYTE ? -magnitude & 0xff : 0;
}

// Sets an integer offset, `slide` past the nearest to `wanted`. True if it overflows.
DEVICE bool round_offset(Choice& choice, float wanted, float slide, const Codec& codec,
                         const Rule& rule) {
  const float outer = codec.global_offset, last = rule.largest;
  const float first = SCALE == SIGNED_BYTE ? -rule.farthest : 0.0f;
  const float room = (int)fminf(codec.quotient(rule.offset_cap, fabsf(outer)), 256.0f);
  const float steps = codec.quotient(wanted, outer) + slide;
  choice.affine = to_bits(clip(steps, fmaxf(first, -room), fminf(last, room)), SCALE);
  return !rule.saturates() && wanted < fminf((first - 0.5f) * outer, (last + 0.5f) * outer);
}

// Sets the zero point or offset that puts the block's end on the table's. True if it overflows.
DEVICE bool fit_affine(Choice& choice, Range bounds, const Codec& codec, const Rule& rule) {
  if (AFFINE == NOT_AFFINE || rule.affine_given) return false;
  const float scale = codec.scaling(choice.scale, 0).scale;
  const float end = scale < 0 ? bounds.most : bounds.least;
  if (AFFINE == ZERO_POINT) {
    float steps = rintf(codec.quotient(end, scale));
    steps -= rule.covers && steps * scale > end;
    choice.affine = to_bits(clip(codec.bottom - steps, codec.bottom, codec.top), BYTE);
    return false;
  }
  const float wanted = clip(end - codec.bottom * scale, -FLOAT32_MAX, FLOAT32_MAX);
  if (has_global_offset()) return round_offset(choice, wanted, 0.0f, codec, rule);
  choice.affine = to_bits(clip(wanted, -rule.offset_cap, rule.offset_cap), SCALE);
  return fabsf(wanted) > rule.offset_limit;
}

DEVICE bool decodes_finite(Choice choice, Range bounds, const Codec& codec, const Rule& rule) {
  const Scaling scaling = codec.scaling(choice.scale, choice.affine);
  const float widest = fmaxf(codec.top, -codec.bottom) * fabsf(scaling.scale);
  if (AFFINE == NOT_AFFINE && widest < rule.value_limit) return true;  // whatever the code
  const float low = codec.decode(codec.value(codec.encode(bounds.least, scaling)), scaling);
  const float high = codec.decode(codec.value(codec.encode(bounds.most, scaling)), scaling);
  return fabsf(low) < rule.value_limit && fabsf(high) < rule.value_limit;
}

// `choice` comes in holding whatever the rule says is given.
template <bool MAY_BE_GIVEN>
DEVICE Choice choose_scale(Range range, Choice choice, const Codec& codec, const Rule& rule) {
  const bool given = MAY_BE_GIVEN && rule.given;
  u32 refusal = 0;
  if (!is_finite(range.least) || !is_finite(range.most)) refusal = NON_FINITE;
  else if (KIND == UNSIGNED && AFFINE == NOT_AFFINE && range.least < 0) refusal = NEGATIVE;
  const Range values = bounds_of(refusal ? Range{0.0f, 0.0f} : range);
  const Range bounds = widened(values, codec.bottom, codec.global_offset, rule);
  const Demand demand = demand_of(bounds, codec.bottom, codec.top, rule);

  const float wanted = wanted_scale(demand, codec);
  u32 magnitude = given ? 0 : round_scale(demand, wanted, codec.global_scale, rule);
  bool overflow, finite;
#pragma unroll 1
  for (u32 step = 0;; step = greater(2 * step, 1u)) {  // down by 1, 1, 2, 4, ... until finite
    if (!given) choice.scale = with_sign(magnitude, demand.flip, codec, rule);
    overflow = fit_affine(choice, bounds, codec, rule);
    finite = decodes_finite(choice, bounds, codec, rule);
    if (finite || magnitude == 0) break;
    magnitude -= lesser(greater(step, 1u), magnitude);
  }
  overflow |= !finite || (!given && wanted > rule.scale_limit);
  const bool lost = codec.scaling(choice.scale, 0).scale == 0 ||
                    (!given && wanted + wanted <= rule.smallest);

  choice.flags = refusal ? refusal : overflow ? OVERFLOWED : 0;
  if (choice.flags) choice.scale = rule.nan_bits;
  if (demand.span > 0) choice.flags |= lost ? UNDERFLOWED : HELD;
  return choice;
}

// `cell` indexes grids that are C-contiguous, as a quantizer's output is.
DEVICE void store_choice(const Stored& out, i64 cell, Choice choice) {
  store_bits(out.scales, cell, SCALE, choice.scale);
  if (AFFINE != NOT_AFFINE) store_bits(out.affine, cell, affine_type(), choice.affine);
}

// Called by whole warps. `slots` is null if nobody will look.
DEVICE void report_flags(u32* slots, u32 flags) {
  if (!slots) return;
  flags = or_of_warp(flags);
  if (threadIdx.x % 32 == 0) atomicOr(slots + blockIdx.x % FLAG_SLOTS * FLAG_SPACING, flags);
}
