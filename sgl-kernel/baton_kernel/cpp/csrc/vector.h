// SIMD vectors of fp32, in the compiler's own vector types. All that differs between instruction sets is in this file.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// Tests set LANES, to run AVX-512's tile sizes on a CPU that lacks it.
#if defined(LANES)
#elif defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif

#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")

using Index = int64_t;
using Floats = float __attribute__((vector_size(4 * LANES)));
typedef Floats LooseFloats __attribute__((aligned(4)));  // in a `using`, Clang would keep the vector's alignment
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Bits = uint32_t __attribute__((vector_size(4 * LANES)));

constexpr Index kLanes = LANES;
constexpr Index kCacheLine = 64;
// A register tile has this many rows of two vectors, which leaves a few of AVX2's 16 registers, or the others' 32.
constexpr int kTileRows = LANES == 8 ? 6 : 12;

constexpr Index cdiv(Index a, Index b) { return (a + b - 1) / b; }

INLINE void spin_pause() {
#if defined(__x86_64__)
    _mm_pause();
#else
    asm volatile("yield");
#endif
}

// The empty statement keeps GCC from dropping a loop that does nothing else.
INLINE void prefetch(const void* address) {
    __builtin_prefetch(address);
    asm volatile("");
}

template <class To>
INLINE To read(const void* from) {
    To value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

INLINE Floats splat(float value) { return value - Floats{}; }

// Loads `count` values, if that is fewer than a vector's, and `fill` after them.
INLINE Floats load(const float* from, Index count = kLanes, float fill = 0) {
    if (count >= kLanes) return *reinterpret_cast<const LooseFloats*>(from);
    Floats values = splat(fill);
    for (Index lane = 0; lane < count; lane++) values[lane] = from[lane];
    return values;
}

INLINE void store(float* to, Floats values, Index count = kLanes) {
    if (count >= kLanes) *reinterpret_cast<LooseFloats*>(to) = values;
    else for (Index lane = 0; lane < count; lane++) to[lane] = values[lane];
}

// Loads a byte into each lane, or zero into those after `count`.
INLINE Ints load_bytes(const uint8_t* from, Index count) {
#if defined(__AVX512F__)
    if (count >= kLanes) return Ints(_mm512_maskz_cvtepu8_epi32(0xFFFF, read<__m128i>(from)));
#elif LANES == 8
    if (count >= kLanes) return Ints(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read<int64_t>(from))));
#elif defined(__aarch64__)
    if (count >= kLanes) return Ints(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(read<uint32_t>(from))))));
#endif
    Ints values = {};
    for (Index lane = 0; lane < std::min(count, kLanes); lane++) values[lane] = from[lane];
    return values;
}

INLINE Floats load_fp16(const void* from) {
#if defined(__aarch64__)
    return Floats(vcvt_f32_f16(read<float16x4_t>(from)));
#elif LANES == 8
    return Floats(_mm256_cvtph_ps(read<__m128i>(from)));
#elif defined(__AVX512F__)
    return Floats(_mm512_maskz_cvtph_ps(0xFFFF, read<__m256i>(from)));
#else
    const __m256 halves[] = {_mm256_cvtph_ps(read<__m128i>(from)), _mm256_cvtph_ps(read<__m128i>((char*)from + 16))};
    return read<Floats>(halves);
#endif
}

// Each lane of `a` and `b` holds two integers of 16 bits. Returns the sum of their two products.
INLINE Ints multiply_pairs(Ints a, Ints b) {
#if defined(__aarch64__)
    const int16x8_t x = int16x8_t(a), y = int16x8_t(b);
    return Ints(vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
#elif LANES == 8
    return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(__AVX512F__)
    return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#else
    return (Ints(Bits(a) << 16) >> 16) * (Ints(Bits(b) << 16) >> 16) + (a >> 16) * (b >> 16);
#endif
}

template <int... Lane>
INLINE Ints lane_numbers(std::integer_sequence<int, Lane...>) { return Ints{Lane...}; }
INLINE Ints lane_numbers() { return lane_numbers(std::make_integer_sequence<int, kLanes>()); }

// Each lane plus the one `Apart` from it: of `a` in the lanes where that bit is clear, and of `b` in the others.
template <int Apart, int... Lane>
INLINE Floats fold(Floats a, Floats b, std::integer_sequence<int, Lane...>) {
    const Ints takes_b = {-bool(Lane & Apart)...};
    const Floats own = takes_b ? b : a, other = takes_b ? a : b;
#if defined(__clang__)
    return own + __builtin_shufflevector(other, other, (Lane ^ Apart)...);
#else
    return own + __builtin_shuffle(other, Ints{(Lane ^ Apart)...});
#endif
}

// Folds `Count` vectors into one, each of which is `Folded` folded already. Of kLanes in all, lane i sums vector i.
template <int Count, int Folded = 1>
INLINE Floats sum_each(const Floats* vectors) {
    if constexpr (Count == 1) {
        return vectors[0];
    } else {
        const Floats a = sum_each<Count / 2, Folded>(vectors), b = sum_each<Count / 2, Folded>(vectors + Count / 2);
        return fold<Count / 2 * Folded>(a, b, std::make_integer_sequence<int, kLanes>());
    }
}

INLINE float sum_lanes(Floats values) {
    float sum = 0;
    UNROLL for (Index lane = 0; lane < kLanes; lane++) sum += values[lane];
    return sum;
}

// These two pass over a NaN in `values`.
INLINE Floats max(Floats peaks, Floats values) { return values > peaks ? values : peaks; }
INLINE float max_lane(Floats values, float peak = -INFINITY) {
    UNROLL for (Index lane = 0; lane < kLanes; lane++) peak = values[lane] > peak ? values[lane] : peak;
    return peak;
}

INLINE bool any(Ints mask) {
    uint64_t found = 0;
    UNROLL for (Index at = 0; at < Index(sizeof mask); at += 8) found |= read<uint64_t>((char*)&mask + at);
    return found;
}

// 2^x for x up to 127, within 3e-7 of itself. NaN stays NaN. It is 0 below -90, so that no product is a slow denormal.
INLINE Floats exp2(Floats x) {
    constexpr float kRounder = 0x1.8p23f + 127;  // adding it leaves a power of two's exponent in the lowest bits
    const Floats rounded = x + kRounder, rest = x - (rounded - kRounder);
    // A minimax polynomial, from -0.5 to 0.5.
    const Floats high_terms = (rest * 0.00132647352f + 0.00967151753f) * rest + 0.0555073377f;
    const Floats series = ((high_terms * rest + 0.24022242f) * rest + 0.693146978f) * rest + 1.f;
    return x < -90.f ? Floats{} : series * Floats(Bits(rounded) << 23);
}

INLINE float exp2_of(float x) { return exp2(splat(x))[0]; }
INLINE Floats exp(Floats x) { return exp2(x * float(M_LOG2E)); }

INLINE Floats sigmoid(Floats x) {
    const Floats small = exp(x > 0.f ? -x : x);
    return (x > 0.f ? splat(1) : small) / (1.f + small);
}

// It copies by vectors, since GCC would copy the whole through the stack.
struct Pair {
    Floats low, high;

    Pair() = default;
    INLINE Pair(Floats low, Floats high) : low(low), high(high) {}
    INLINE Pair(const Pair& other) : low(other.low), high(other.high) {}
    INLINE void operator=(const Pair& other) { low = other.low, high = other.high; }
};

// The inner loop of every matrix product here: sums[row][column] += scalar(row, k) * pair(column, k), for each k.
template <int Rows, int Columns, class Scalar, class PairAt>
INLINE void multiply_tile(Pair (&sums)[Rows][Columns], Index depth, Scalar scalar, PairAt pair) {
    _Pragma("GCC unroll 2") for (Index k = 0; k < depth; k++) {
        UNROLL for (int column = 0; column < Columns; column++) {
            const Pair vectors = pair(column, k);
            UNROLL for (int row = 0; row < Rows; row++) {
                const Floats factor = splat(scalar(row, k));
                sums[row][column].low += factor * vectors.low;
                sums[row][column].high += factor * vectors.high;
            }
        }
    }
}

// Calls `body` with `count`, from 1 to Most, as a constant.
template <int Most, class Body>
INLINE void with_constant(Index count, Body body) {
    if constexpr (Most == 1) body(std::integral_constant<int, 1>());
    else if (count == Most) body(std::integral_constant<int, Most>());
    else with_constant<Most - 1>(count, body);
}

// Cuts `count` rows into register tiles of even height, and calls body(height as a constant, first row) for each.
template <int Most = kTileRows, class Body>
INLINE void for_each_tile(Index count, Body body) {
    for (Index first = 0, left = cdiv(count, Most); left; left--) {
        const int height = count - first > left * (Most - 1) ? Most : cdiv(count - first, left);
        with_constant<Most>(height, [&](auto rows) { body(rows, first); });
        first += height;
    }
}
