// The routing and the GEMMs of an MoE layer.
#pragma once

#include <numeric>

#include "elementwise.h"
#include "quantized_gemm.h"

using Ids = Tensor<int64_t, 2>;

inline float logistic(float x) { return 1 / (1 + std::exp(-x)); }

enum : Index { kSoftmax, kSigmoid, kSqrtSoftplus };  // in the order of `Scoring`

inline float score(Index scoring, float logit, float peak) {
    if (scoring == kSqrtSoftplus) return std::sqrt(std::max(logit, 0.f) + std::log1p(std::exp(-std::abs(logit))));
    return scoring == kSigmoid ? logistic(logit) : std::exp(logit - peak);
}

// Writes the indices of the `wanted` largest of `count` merits to the start of `order`, best first.
inline void choose_best(const float* merits, Index count, Index wanted, Index* order) {
    std::iota(order, order + count, 0);
    std::partial_sort(order, order + wanted, order + count, [&](Index a, Index b) {
        return merits[a] > merits[b] || (merits[a] == merits[b] && a < b);
    });
}

// Bars the experts outside the `kept` best groups. A group is ranked by the sum of its `best` best.
inline void keep_best_groups(float* merits, Index experts, Index groups, Index kept, Index best, Index* order) {
    const Index size = experts / groups;
    const auto sums = scratch<float>(groups);
    for (Index group = 0; group < groups; group++) {
        choose_best(merits + group * size, size, best, order);
        sums[group] = 0;
        for (Index rank = 0; rank < best; rank++) sums[group] += merits[group * size + order[rank]];
        if (std::isnan(sums[group])) sums[group] = -INFINITY;
    }
    choose_best(sums.get(), groups, kept, order);
    for (Index rank = kept; rank < groups; rank++) std::fill_n(merits + order[rank] * size, size, -INFINITY);
}

Error route(Matrix logits, Optional<Vector<float>> bias, Number<Index> top_k, Number<Index> scoring,
            Number<bool> normalizes, Number<float> scale, Number<Index> groups, Number<Index> top_groups,
            Number<Index> group_best, Number<bool> has_shared, Optional<Matrix> shared_gate,
            Optional<Vector<bool>> live, Ids ids, Matrix weights) {
    const Index tokens = logits.size[0], experts = logits.size[1], choices = top_k + has_shared;
    REQUIRE(top_k > 0 && top_k <= experts && ids.has_shape(tokens, choices) && weights.has_shape(tokens, choices));
    REQUIRE(top_groups >= groups ||
            (top_groups > 0 && experts % groups == 0 && group_best > 0 && group_best <= experts / groups));
    REQUIRE((!bias || bias.has_shape(experts)) && (!live || live.has_shape(tokens)));
    REQUIRE(!shared_gate || (has_shared && shared_gate.has_shape(tokens, 1)));
    for_each_row(tokens, 32 * experts, [&](Index token) {
        const auto scores = scratch<float>(experts), merits = scratch<float>(experts);
        const auto order = scratch<Index>(experts);
        const float* x = logits[token];
        const float peak = *std::max_element(x, x + experts);
        for (Index at = 0; at < experts; at++) scores[at] = score(scoring, x[at], peak);
        const float total = scoring == kSoftmax ? std::accumulate(&scores[0], &scores[0] + experts, 0.f) : 1;
        for (Index at = 0; at < experts; at++) {
            merits[at] = (scores[at] /= total) + (bias ? bias[at] : 0);
            if (std::isnan(merits[at])) merits[at] = INFINITY;  // it is chosen, and so shows in the result
        }
        if (top_groups < groups) keep_best_groups(merits.get(), experts, groups, top_groups, group_best, order.get());
        choose_best(merits.get(), experts, top_k, order.get());
        float chosen = 1e-20f;  // sigmoids may all underflow to zero
        for (Index rank = 0; rank < top_k; rank++) chosen += scores[ids[token][rank] = order[rank]];
        const float divisor = normalizes ? chosen : 1;
        for (Index rank = 0; rank < top_k; rank++) weights[token][rank] = scores[order[rank]] / divisor * scale;
        if (has_shared) {
            ids[token][top_k] = experts;
            weights[token][top_k] = shared_gate ? logistic(shared_gate[token][0]) : 1;
        }
        if (live && !live[token]) std::fill_n(ids[token], choices, -1);
    });
    return nullptr;
}

// Multiplies each choice by its expert's matrix. `x` has a row for each token or for each choice, and `out` the latter.
// A choice with a negative id gives zeros.
template <class Stack>
Error multiply_choices(Matrix x, Ids ids, const Stack& weights, Optional<Matrix> bias, Matrix out) {
    const Index tokens = ids.size[0], each = ids.size[1], experts = weights.matrices();
    REQUIRE(!bias || bias.has_shape(experts, weights.rows()));
    REQUIRE(x.has_shape(tokens, weights.depth()) || x.has_shape(tokens * each, weights.depth()));
    REQUIRE(out.has_shape(tokens * each, weights.rows()));
    const std::unique_ptr<Index[]> starts(new Index[experts + 2]());
    for (Index token = 0; token < tokens; token++) {
        REQUIRE(all_within(ids[token], each, INT64_MIN, experts));
        for (Index choice = 0; choice < each; choice++)
            if (ids[token][choice] >= 0) starts[ids[token][choice] + 2]++;
    }
    // A counting sort. Placing an expert's choices moves the entry after its own from its start to its end.
    std::partial_sum(&starts[0], &starts[0] + experts + 2, &starts[0]);
    const auto inputs = scratch<float*>(tokens * each), outputs = scratch<float*>(tokens * each);
    for (Index row = 0; row < tokens * each; row++) {
        if (const Index expert = ids[row / each][row % each]; expert >= 0) {
            const Index place = starts[expert + 1]++;
            inputs[place] = x[x.size[0] == tokens ? row / each : row], outputs[place] = out[row];
        } else {
            std::fill_n(out[row], weights.rows(), 0);
        }
    }
    grouped_gemm(inputs.get(), outputs.get(), starts.get(), weights, bias.data, bias ? bias.stride[0] : 0);
    return nullptr;
}

Error expert_linear(Matrix x, Ids ids, Weights weights, Optional<Matrix> bias, Matrix out) {
    return multiply_choices(x, ids, weights, bias, out);
}

Error quantized_experts(Matrix x, Ids ids, Weights words, Weights scales, Optional<Weights> zeros,
                        Optional<Tensor<float, 3>> factors, Optional<Tensor<int32_t, 3>> groups, Number<Index> code,
                        Number<Index> group_size, Optional<Matrix> bias, Matrix out) {
    const Quantized weights{words, scales, zeros, factors, groups, code, group_size};
    if (Error error = weights.check()) return error;
    return multiply_choices(x, ids, weights, bias, out);
}

// Sums each token's choices by their weights, but for those with a negative id.
Error sum_choices(Matrix x, Ids ids, Matrix weights, Matrix out) {
    const Index tokens = ids.size[0], each = ids.size[1], width = x.size[1];
    REQUIRE(x.size[0] == tokens * each && weights.has_shape(tokens, each) && out.has_shape(tokens, width));
    for_each_row(tokens, each * width, [&](Index token) {
        std::fill_n(out[token], width, 0);
        for (Index at = 0; at < each; at++)
            if (ids[token][at] >= 0) add_scaled(out[token], x[token * each + at], weights[token][at], width);
    });
    return nullptr;
}
