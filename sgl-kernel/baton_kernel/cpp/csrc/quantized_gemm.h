// GEMMs with weights of 4 or 8 bits, as `Quantized` describes them.
//
// Codes are packed in panels as words of 32 bits, so that a lane has consecutive columns of one row. A few tokens
// multiply the codes as they are read, and scale each group's sum. For more, a panel is first widened into the cache.
#pragma once

#include "gemm.h"

constexpr Index kFewInt4Tokens = 6, kWordsAhead = 16;

// A code says how many fill a word, and gives the value at each place.
struct Int4 {
    static constexpr int kPerWord = 8;
    static constexpr float kZero = 8;
    static INLINE Floats value(Bits word, int place) {
        return __builtin_convertvector(Ints(word >> 4 * place & 15), Floats);
    }
};

// A small float's bits are moved into an fp32's. Read as normal, a denormal is half way to the least normal number.
template <int Width, int Fraction, int Bias>
struct SmallFloat {
    static constexpr int kPerWord = 32 / Width;
    static constexpr float kZero = 0;
    static INLINE Floats value(Bits word, int place) {
        const Bits top = word << (32 - Width * (place + 1)), size = top << 1 >> (33 - Width) << (23 - Fraction);
        const Floats normal = Floats(size + ((127 - Bias) << 23)), denormal = 2 * normal - 2.f / (1 << Bias);
        return Floats(Bits(denormal < normal ? denormal : normal) | (top & 0x80000000));
    }
};
using E2m1 = SmallFloat<4, 1, 1>;
using E4m3 = SmallFloat<8, 3, 7>;

struct Quantized {
    Weights words, scales;
    Optional<Weights> zeros;
    Optional<Tensor<float, 3>> factors;
    Optional<Tensor<int32_t, 3>> groups;
    Index code, group_size;  // the first in the order of `Code`

    Index matrices() const { return words.matrices(); }
    Index rows() const { return words.rows(); }
    Index depth() const { return words.depth() * (code == 2 ? 4 : 8); }

    Error check() const {
        REQUIRE(words.dtype == Dtype::kFp32 && code >= 0 && code <= 2 && group_size > 0);
        REQUIRE(group_size % (code == 2 ? 4 : 8) == 0 && scales.matrices() == matrices() && scales.rows() == rows());
        REQUIRE(code == 0 ? group_size <= 4096 : !zeros);  // a sum of integers must fit 32 bits
        REQUIRE(groups || scales.depth() == cdiv(depth(), group_size));
        REQUIRE(!zeros || zeros.has_shape(matrices(), rows(), scales.depth()));
        REQUIRE(!factors || (factors.has_shape(matrices(), rows(), 1) && (factors.stride[1] == 1 || rows() < 2)));
        REQUIRE(!groups || (groups.size[0] == matrices() && groups.size[1] > 0 && groups.size[2] == depth()));
        for (Index matrix = 0; groups && matrix < matrices(); matrix++)
            REQUIRE(all_within(groups[matrix], depth(), 0, scales.depth()));
        return nullptr;
    }
};

// Widens a panel of scales or zero points.
inline void widen_panel(const Weights& weights, Index matrix, Index row, Pair* columns) {
    weights.with_format([&](auto format) {
        using Format = decltype(format);
        std::unique_ptr<typename Format::Element[]> spare;
        const auto* panel = panel_at<Format>(weights, matrix, row, spare);
        for (Index k = 0; k < weights.depth(); k++) {
            columns[k] = Format::widen(panel + k * kPanelRows);
            prefetch(panel + (weights.depth() + k) * kPanelRows);
        }
    });
}

// A token in 16-bit integers with a scale for each group, since converting every code to fp32 would be slower than
// reading 16-bit weights. Each value is within 2^-16 of its group's largest.
struct FixedPoint {
    struct Group { float scale, sum; };  // the sum is of its integers
    std::unique_ptr<int32_t[]> pairs;  // for each word of codes, the four pairs of columns that lie 16 bits apart in it
    std::unique_ptr<Group[]> groups;

    void fill(const float* x, Index depth, Index group_size) {
        pairs = scratch<int32_t>(depth / 2), groups = scratch<Group>(cdiv(depth, group_size));
        using Four = float __attribute__((vector_size(16)));
        using FourBits = uint32_t __attribute__((vector_size(16)));
        constexpr float kRounder = 3 << 22;  // adding it leaves the nearest integer in the low bits
        for (Index start = 0; start < depth; start += group_size) {
            const Index stop = std::min(depth, start + group_size);
            Four peaks = {}, sums = {};
            for (Index k = start; k < stop; k += 4) {
                const Four size = Four(read<FourBits>(x + k) & 0x7FFFFFFF);
                peaks = size > peaks ? size : peaks;
            }
            const float scale = std::max({peaks[0], peaks[1], peaks[2], peaks[3], 1e-30f}) / 32767, factor = 1 / scale;
            for (Index k = start; k < stop; k += 8) {
                const Four low = read<Four>(x + k) * factor + kRounder;
                const Four high = read<Four>(x + k + 4) * factor + kRounder;
                const FourBits both = (FourBits(low) & 0xFFFF) | FourBits(high) << 16;
                std::memcpy(&pairs[k / 2], &both, sizeof both);
                sums += (low - kRounder) + (high - kRounder);  // NaN and infinity reach the result through this
            }
            groups[start / group_size] = {scale, sums[0] + sums[1] + sums[2] + sums[3]};
        }
    }
};

// A block of tokens, and for few tokens and int4 their fixed-point form, which all threads share.
struct QuantizedBlock : TokenBlock {
    FixedPoint fixed[kFewInt4Tokens];
};

inline QuantizedBlock prepare(const TokenBlock& tokens, const Quantized& weights) {
    QuantizedBlock block{tokens, {}};
    if (weights.code == 0 && !weights.groups && tokens.count <= kFewInt4Tokens) {
        for (Index token = 0; token < tokens.count; token++)
            block.fixed[token].fill(tokens.inputs[token], weights.depth(), weights.group_size);
    }
    return block;
}

// One panel of a matrix, with its rows' factors in its scales.
template <class Code>
struct QuantizedPanel {
    const Quantized& weights;
    const Index matrix, count = weights.scales.depth(), zero_step = bool(weights.zeros);
    const std::unique_ptr<Pair[]> scales = scratch<Pair>(2 * count);
    Pair* const zeros = scales.get() + count;
    const float* words = nullptr;
    std::unique_ptr<float[]> spare = nullptr;

    void find(Index row) {
        words = panel_at<Fp32>(weights.words, matrix, row, spare);
        widen_panel(weights.scales, matrix, row, scales.get());
        if (weights.zeros) widen_panel(weights.zeros, matrix, row, zeros);
        else zeros[0] = {splat(Code::kZero), splat(Code::kZero)};
        if (!weights.factors) return;
        const Index left = weights.rows() - row;
        const float* factors = weights.factors(matrix, row);
        const Pair by_row{load(factors, left), left > kLanes ? load(factors + kLanes, left - kLanes) : Floats{}};
        for (Index at = 0; at < count; at++) scales[at].low *= by_row.low, scales[at].high *= by_row.high;
    }

    Bits word(Index number, int half) const { return read<Bits>(words + number * kPanelRows + half * kLanes); }

    NOINLINE void widen(Pair* columns) const {
        const int32_t* groups = weights.groups ? weights.groups[matrix] : nullptr;
        for (Index number = 0, k = 0, usual = 0; number < weights.words.depth(); number++) {
            const Bits low = word(number, 0), high = word(number, 1);
            prefetch(words + (number + kWordsAhead) * kPanelRows);
            usual += k == (usual + 1) * weights.group_size;
            UNROLL for (int place = 0; place < Code::kPerWord; place++, k++) {
                const Index group = groups ? groups[k] : usual;
                const Pair &zero = zeros[group * zero_step], &scale = scales[group];
                columns[k] = {(Code::value(low, place) - zero.low) * scale.low,
                              (Code::value(high, place) - zero.high) * scale.high};
            }
        }
    }

    // For small floats, which have no zero points.
    NOINLINE Pair multiply(const float* x) const {
        Pair total = {};
        const Index step = weights.group_size / Code::kPerWord, stop = weights.words.depth();
        for (Index group = 0, number = 0; group < count; group++) {
            Pair parts[2] = {};  // or each multiply-add would wait for the one before it
            for (const Index end = std::min(stop, number + step); number < end; number++, x += Code::kPerWord) {
                const Bits low = word(number, 0), high = word(number, 1);
                prefetch(words + (number + kWordsAhead) * kPanelRows);
                UNROLL for (int place = 0; place < Code::kPerWord; place++) {
                    const Floats factor = splat(x[place]);
                    parts[place % 2].low += factor * Code::value(low, place);
                    parts[place % 2].high += factor * Code::value(high, place);
                }
            }
            total.low += (parts[0].low + parts[1].low) * scales[group].low;
            total.high += (parts[0].high + parts[1].high) * scales[group].high;
        }
        return total;
    }

    // For int4. The tokens share the work of taking the codes apart.
    template <int Tokens>
    NOINLINE void multiply(const FixedPoint* tokens, Pair* totals) const {
        const Index step = weights.group_size / 8, stop = weights.words.depth();
        Pair sums[Tokens] = {};
        for (Index group = 0, number = 0; group < count; group++) {
            Ints lows[Tokens] = {}, highs[Tokens] = {};
            for (const Index end = std::min(stop, number + step); number < end; number++) {
                const Bits low = word(number, 0), high = word(number, 1);
                prefetch(words + (number + kWordsAhead) * kPanelRows);
                UNROLL for (int pair = 0; pair < 4; pair++) {
                    UNROLL for (int token = 0; token < Tokens; token++) {
                        const Ints x = tokens[token].pairs[4 * number + pair] + Ints{};
                        lows[token] += multiply_pairs(Ints(low >> 4 * pair & 0xF000F), x);
                        highs[token] += multiply_pairs(Ints(high >> 4 * pair & 0xF000F), x);
                    }
                }
            }
            UNROLL for (int token = 0; token < Tokens; token++) {
                const auto [scale, sum] = tokens[token].groups[group];
                const Floats low = __builtin_convertvector(lows[token], Floats) - zeros[group * zero_step].low * sum;
                const Floats high = __builtin_convertvector(highs[token], Floats) - zeros[group * zero_step].high * sum;
                sums[token].low += low * (scales[group].low * scale);
                sums[token].high += high * (scales[group].high * scale);
            }
        }
        std::copy_n(sums, Tokens, totals);
    }
};

INLINE void store_panel(float* out, Pair total, const float* bias, Index first, Index stop) {
    for (Index at = first; at < std::min(stop, first + kPanelRows); at += kLanes) {
        const Floats offset = bias ? load(bias + at, stop - at) : Floats{};
        store(out + at, (at == first ? total.low : total.high) + offset, stop - at);
    }
}

template <class Code>
void multiply_codes(const TokenBlock& block, const Quantized& weights, const float* bias, Index first, Index stop) {
    for (QuantizedPanel<Code> panel{weights, block.matrix}; first < stop; first += kPanelRows) {
        panel.find(first);
        for (Index token = 0; token < block.count; token++)
            store_panel(block.outputs[token], panel.multiply(block.inputs[token]), bias, first, stop);
    }
}

inline void multiply_fixed(const QuantizedBlock& block, const Quantized& weights, const float* bias, Index first,
                           Index stop) {
    for (QuantizedPanel<Int4> panel{weights, block.matrix}; first < stop; first += kPanelRows) {
        panel.find(first);
        Pair totals[kFewInt4Tokens];
        Index token = 0;
        for (; token + 2 <= block.count; token += 2) panel.multiply<2>(block.fixed + token, totals + token);
        if (token < block.count) panel.multiply<1>(block.fixed + token, totals + token);
        for (token = 0; token < block.count; token++)
            store_panel(block.outputs[token], totals[token], bias, first, stop);
    }
}

template <class Code>
void multiply_widened(const TokenBlock& block, const Quantized& weights, const float* bias, Index first, Index stop) {
    QuantizedPanel<Code> panel{weights, block.matrix};
    const auto columns = scratch<Pair>(weights.depth());
    const float* widened = reinterpret_cast<const float*>(columns.get());
    for (; first < stop; first += kPanelRows) {
        panel.find(first);
        panel.widen(columns.get());
        for_each_tile(block.count, [&](auto rows, Index token) {
            gemm_tile<Fp32, rows, 1>(block.inputs + token, block.outputs + token, bias, widened, weights.depth(), first,
                                     stop, uintptr_t(widened), 0);
        });
    }
}

inline void multiply(const QuantizedBlock& block, const Quantized& weights, const float* bias, Index first, Index stop) {
    const auto small_floats = [&](auto code) {
        using Code = decltype(code);
        const bool is_single = block.count == 1 && !weights.groups;
        (is_single ? multiply_codes<Code> : multiply_widened<Code>)(block, weights, bias, first, stop);
    };
    if (block.fixed[0].pairs) multiply_fixed(block, weights, bias, first, stop);
    else if (weights.code == 0) multiply_widened<Int4>(block, weights, bias, first, stop);
    else if (weights.code == 1) small_floats(E2m1());
    else small_floats(E4m3());
}

Error quantized_linear(Matrix x, Weights words, Weights scales, Optional<Weights> zeros,
                       Optional<Tensor<float, 3>> factors, Optional<Tensor<int32_t, 3>> groups, Number<Index> code,
                       Number<Index> group_size, Optional<Vector<float>> bias, Matrix out) {
    const Quantized weights{words, scales, zeros, factors, groups, code, group_size};
    if (Error error = weights.check()) return error;
    return multiply_tokens(x, weights, bias, out);
}
