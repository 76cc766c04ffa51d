// GEMMs with weights of 4 or 8 bits, as `Quantized` describes them.
//
// Codes are packed in panels as words of 32 bits, so that a lane has consecutive columns of one row. A token or two
// multiply the codes as they are read, and scale each group's sum. For more, a panel is first widened into the cache.
#pragma once

#include <numeric>

#include "gemm.h"

// A code says how many fill a word, and gives the value at each place, times an `excess` that saves int4 a shift.
struct Int4 {
    static constexpr int kPerWord = 8;
    static constexpr float kZero = 8;
    static constexpr float excess(int place) { return 1 << place % 4 * 4; }
    static INLINE Floats value(Bits word, int place) {
        return __builtin_convertvector(Ints(word >> place / 4 * 16) & 15 << place % 4 * 4, Floats);
    }
};

// A small float's bits are moved into an fp32's. Read as normal, a denormal is half way to the least normal number.
template <int Width, int Fraction, int Bias>
struct SmallFloat {
    static constexpr int kPerWord = 32 / Width;
    static constexpr float kZero = 0;
    static constexpr float excess(int) { return 1; }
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
        for (Index k = 0; k < weights.depth(); k++) columns[k] = Format::widen(panel + k * kPanelRows);
    });
}

// One panel of a matrix, with its rows' factors in its scales.
template <class Code>
struct QuantizedPanel {
    const Quantized& weights;
    const Index matrix, count = weights.scales.depth();
    const std::unique_ptr<Pair[]> scales = scratch<Pair>(2 * count);
    Pair* const zeros = scales.get() + count;
    const float* words = nullptr;
    std::unique_ptr<float[]> spare = nullptr;

    void find(Index row) {
        words = panel_at<Fp32>(weights.words, matrix, row, spare);
        widen_panel(weights.scales, matrix, row, scales.get());
        if (weights.zeros) widen_panel(weights.zeros, matrix, row, zeros);
        else std::fill_n(zeros, count, Pair{splat(Code::kZero), splat(Code::kZero)});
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
            prefetch(words + (number + 16) * kPanelRows);
            usual += k == (usual + 1) * weights.group_size;
            UNROLL for (int place = 0; place < Code::kPerWord; place++, k++) {
                const Index group = groups ? groups[k] : usual;
                const float unit = 1 / Code::excess(place);
                columns[k] = {(Code::value(low, place) * unit - zeros[group].low) * scales[group].low,
                              (Code::value(high, place) * unit - zeros[group].high) * scales[group].high};
            }
        }
    }

    // `x` has been divided by the codes' excess, and `sums` are those of its groups before that.
    NOINLINE Pair multiply(const float* x, const float* sums) const {
        Pair total = {};
        const Index step = weights.group_size / Code::kPerWord, stop = weights.words.depth();
        for (Index group = 0, number = 0; group < count; group++) {
            Pair parts[2] = {};  // or each multiply-add would wait for the one before it
            for (const Index end = std::min(stop, number + step); number < end; number++, x += Code::kPerWord) {
                const Bits low = word(number, 0), high = word(number, 1);
                prefetch(words + (number + 16) * kPanelRows);
                UNROLL for (int place = 0; place < Code::kPerWord; place++) {
                    const Floats factor = splat(x[place]);
                    parts[place % 2].low += factor * Code::value(low, place);
                    parts[place % 2].high += factor * Code::value(high, place);
                }
            }
            total.low += (parts[0].low + parts[1].low - zeros[group].low * sums[group]) * scales[group].low;
            total.high += (parts[0].high + parts[1].high - zeros[group].high * sums[group]) * scales[group].high;
        }
        return total;
    }
};

template <class Code>
void multiply_codes(const TokenBlock& block, const Quantized& weights, const float* bias, Index first, Index stop) {
    QuantizedPanel<Code> panel{weights, block.matrix};
    const Index depth = weights.depth(), width = depth + panel.count;
    const auto inputs = scratch<float>(block.count * width);
    for (Index token = 0; token < block.count; token++) {
        float *x = &inputs[token * width], *sums = x + depth;
        for (Index group = 0, k = 0; group < panel.count; group++) {
            float lanes[Code::kPerWord] = {};
            for (const Index end = std::min(depth, k + weights.group_size); k < end; k += Code::kPerWord) {
                UNROLL for (int place = 0; place < Code::kPerWord; place++) {
                    lanes[place] += block.inputs[token][k + place];
                    x[k + place] = block.inputs[token][k + place] * (1 / Code::excess(place));
                }
            }
            sums[group] = std::accumulate(lanes, lanes + Code::kPerWord, 0.f);
        }
    }
    for (; first < stop; first += kPanelRows) {
        panel.find(first);
        for (Index token = 0; token < block.count; token++) {
            const Pair total = panel.multiply(&inputs[token * width], &inputs[token * width + depth]);
            for (Index at = first; at < std::min(stop, first + kPanelRows); at += kLanes) {
                const Floats offset = bias ? load(bias + at, stop - at) : Floats{};
                store(block.outputs[token] + at, (at == first ? total.low : total.high) + offset, stop - at);
            }
        }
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

inline void multiply(const TokenBlock& block, const Quantized& weights, const float* bias, Index first, Index stop) {
    const auto run = [&](auto code) {
        using Code = decltype(code);
        const bool are_few = block.count <= (std::is_same_v<Code, Int4> ? 3 : 1) && !weights.groups;
        (are_few ? multiply_codes<Code> : multiply_widened<Code>)(block, weights, bias, first, stop);
    };
    if (weights.code == 0) run(Int4());
    else if (weights.code == 1) run(E2m1());
    else run(E4m3());
}

Error quantized_linear(Matrix x, Weights words, Weights scales, Optional<Weights> zeros,
                       Optional<Tensor<float, 3>> factors, Optional<Tensor<int32_t, 3>> groups, Number<Index> code,
                       Number<Index> group_size, Optional<Vector<float>> bias, Matrix out) {
    const Quantized weights{words, scales, zeros, factors, groups, code, group_size};
    if (Error error = weights.check()) return error;
    return multiply_tokens(x, weights, bias, out);
}
