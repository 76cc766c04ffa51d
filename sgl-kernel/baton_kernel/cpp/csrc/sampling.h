// Penalties, sampling and the statistics of logprobs. The references in the kernels' folders define all three.
#pragma once

#include "tensor.h"
#include "thread_pool.h"

// One token's logits. Vectors past the end are filled with -inf.
struct Logits {
    const float* data;
    Index size;

    INLINE Floats operator[](Index at) const { return load(data + at, size - at, -INFINITY); }

    float peak() const {
        Floats peaks = splat(-INFINITY);
        for (Index at = 0; at < size; at += kLanes) peaks = max(peaks, (*this)[at]);
        return max_lane(peaks);
    }

    // The sum of term(first token) over the vectors. It adds in runs, since one long sum would lose the small terms.
    template <class Term>
    float sum(Term term) const {
        double total = 0;
        for (Index first = 0; first < size; first += 64 * kLanes) {
            Floats sums = {};
            for (Index at = first; at < std::min(size, first + 64 * kLanes); at += kLanes) sums += term(at);
            total += sum_lanes(sums);
        }
        return total;
    }

    // The largest threshold at which the logits that reach it weigh `wanted` or more. It bisects the floats themselves,
    // in the order of their bits, and so needs no sort.
    template <class Weight>
    float threshold(float peak, float wanted, Weight weight) const {
        const auto to_float = [](Index rank) {
            const uint32_t bits = rank < 0 ? 0x80000000 | -rank : rank;
            return read<float>(&bits);
        };
        const Index size_bits = read<uint32_t>(&peak) & 0x7FFFFFFF;
        Index low = -0x7F800000, high = peak < 0 ? -size_bits : size_bits;
        while (low < high) {
            const Index middle = high - (high - low) / 2;
            const float least = to_float(middle);
            if (sum([&](Index at) { return (*this)[at] >= least ? weight(at) : Floats{}; }) >= wanted) low = middle;
            else high = middle - 1;
        }
        return to_float(low);
    }

    // The logit below which tokens are dropped by top-k, then top-p of the rest, then min-p.
    float cutoff(float peak, float temperature, Index top_k, float top_p, float min_p) const {
        float least = -INFINITY;
        if (top_k > 0 && top_k < size) least = threshold(peak, top_k, [](Index) { return splat(1); });
        if (top_p < 1) {
            const auto weights = scratch<Floats>(cdiv(size, kLanes));
            const float total = sum([&](Index at) {
                return weights[at / kLanes] = (*this)[at] >= least ? exp(((*this)[at] - peak) / temperature) : Floats{};
            });
            least = std::max(least, threshold(peak, top_p * total, [&](Index at) { return weights[at / kLanes]; }));
        }
        return min_p > 0 ? std::max(least, peak + temperature * std::log(std::min(min_p, 1.f))) : least;
    }
};

// The noise of sample/noise.py, bit for bit.
inline uint64_t mix64(uint64_t x) {
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    x = (x ^ x >> 27) * 0x94D049BB133111EB;
    return x ^ x >> 31;
}

INLINE Bits mix32(Bits x) {
    x = (x ^ x >> 16) * 0x85EBCA6B;
    x = (x ^ x >> 13) * 0xC2B2AE35;
    return x ^ x >> 16;
}

INLINE Floats uniform_noise(uint64_t state, Index first_token) {
    const Bits tokens = mix32(Bits(lane_numbers()) + uint32_t(first_token));
    const Bits keyed = (tokens ^ uint32_t(state)) * uint32_t(state >> 32 | 1);
    return (__builtin_convertvector(Ints(mix32(keyed) & 0x7FFFFFFF), Floats) + 0.5f) * 0x1.fffffep-32f;
}

inline Index first_equal(const Logits& logits, float value) {
    const float* last = logits.data + logits.size - 1;
    for (Index at = 0; at < logits.size; at += kLanes)
        if (any(logits[at] == value)) return std::find(logits.data + at, last, value) - logits.data;
    return 0;
}

// Gumbel-max. The noise is below -log(uniform), which its exponent bounds, so few tokens need the logarithms.
inline Index draw(const Logits& logits, float temperature, float cutoff, uint64_t state) {
    Index winner = 0;
    float best = -INFINITY;
    for (Index at = 0; at < logits.size; at += kLanes) {
        const Floats values = logits[at], uniform = uniform_noise(state, at);
        const Floats bounds = __builtin_convertvector(128 - (Ints(uniform) >> 23), Floats) * float(M_LN2);
        const Ints may_win = (values >= cutoff) & (values + bounds * temperature > best);
        for (Index lane = any(may_win) ? 0 : kLanes; lane < std::min(kLanes, logits.size - at); lane++) {
            if (!may_win[lane]) continue;
            const float score = values[lane] - std::log(-std::log1p(-uniform[lane])) * temperature;
            if (score > best) best = score, winner = at + lane;
        }
    }
    return winner;
}

Error sample(Matrix logits, Vector<float> temperature, Vector<int64_t> top_k, Vector<float> top_p, Vector<float> min_p,
             Vector<int64_t> keys, Vector<int64_t> positions, Number<bool> truncates, Vector<int64_t> out) {
    const Index batch = logits.size[0];
    REQUIRE(temperature.has_shape(batch) && top_k.has_shape(batch) && top_p.has_shape(batch) && min_p.has_shape(batch));
    REQUIRE(keys.has_shape(batch) && positions.has_shape(batch) && out.has_shape(batch) && logits.size[1] > 0);
    for_each_row(batch, logits.size[1], [&](Index row) {
        const Logits own{logits[row], logits.size[1]};
        const float peak = own.peak(), heat = temperature[row];
        if (heat > 0 && std::isfinite(peak)) {
            const float cutoff = truncates ? own.cutoff(peak, heat, top_k[row], top_p[row], min_p[row]) : -INFINITY;
            const uint64_t step = (positions[row] + uint64_t(1)) * 0x9E3779B97F4A7C15;
            out[row] = draw(own, heat, cutoff, mix64(mix64(keys[row]) + step));
        } else {
            out[row] = first_equal(own, peak);
        }
    });
    return nullptr;
}

Error softmax_statistics(Matrix logits, Vector<float> temperature, Vector<int64_t> tokens, Matrix out) {
    const Index batch = logits.size[0];
    REQUIRE(temperature.has_shape(batch) && out.has_shape(batch, 3));
    REQUIRE(tokens.has_shape(batch) && all_within(tokens.data, batch, 0, logits.size[1]));
    for_each_row(batch, logits.size[1], [&](Index row) {
        const Logits own{logits[row], logits.size[1]};
        const float peak = own.peak();
        out[row][0] = logits[row][tokens[row]], out[row][1] = peak;
        out[row][2] = std::log(own.sum([&](Index at) { return exp((own[at] - peak) / temperature[row]); }));
    });
    return nullptr;
}

Error penalize(Matrix logits, Tensor<int32_t, 2> history, Vector<int64_t> rows, Vector<int64_t> lengths,
               Vector<int64_t> prompt_lengths, Vector<float> frequency, Vector<float> presence,
               Vector<float> repetition, Matrix out) {
    const Index batch = logits.size[0], vocab = logits.size[1];
    REQUIRE(frequency.has_shape(batch) && presence.has_shape(batch) && repetition.has_shape(batch));
    REQUIRE(prompt_lengths.has_shape(batch) && out.has_shape(batch, vocab));
    REQUIRE(rows.has_shape(batch) && all_within(rows.data, batch, 0, history.size[0]));
    REQUIRE(lengths.has_shape(batch) && all_within(lengths.data, batch, 0, history.size[1] + 1));
    const auto counted = [&](Index row) {
        return frequency[row] != 0 || presence[row] != 0 || repetition[row] != 1 ? lengths[row] : 0;
    };
    for (Index row = 0; row < batch; row++) REQUIRE(all_within(history[rows[row]], counted(row), 0, vocab));
    for_each_row(batch, vocab, [&](Index row) {
        std::copy_n(logits[row], vocab, out[row]);
        if (!counted(row)) return;
        const int32_t* tokens = history[rows[row]];
        const std::unique_ptr<int32_t[]> counts(new int32_t[vocab]());
        for (Index at = 0; at < lengths[row]; at++) counts[tokens[at]] += at >= prompt_lengths[row];
        for (Index at = 0; at < lengths[row]; at++) {
            const float logit = logits[row][tokens[at]], count = counts[tokens[at]];
            const float scaled = logit > 0 ? logit / repetition[row] : logit * repetition[row];
            out[row][tokens[at]] = scaled - frequency[row] * count - presence[row] * (count > 0);
        }
    });
    return nullptr;
}
