// GQA for many queries a sequence. Each lane of a vector has a query, so the softmax needs no sums across lanes, and
// both products broadcast single elements of the cache.
#pragma once

#include "attention.h"

constexpr Index kPrefillKeys = 96, kTileQueries = 2 * kLanes, kTaskQueries = 128;

// Two vectors of queries, and their running softmax.
struct QueryTile {
    Pair *queries, *sums;  // a pair for each dimension
    Pair peaks, totals;
    int32_t firsts[kTileQueries], positions[kTileQueries];  // the first and last key that each sees; both ascend

    void add(const KeyBlock<kPrefillKeys>& block, Index first_key, Index dim) {
        const Index count = std::min(block.count, positions[kTileQueries - 1] + 1 - first_key);
        if (count <= 0 || first_key + count <= firsts[0]) return;
        Pair scores[kPrefillKeys];
        for_each_tile(count, [&](auto rows, Index key) { score<rows>(block.keys + key, dim, scores + key); });
        const bool all_are_seen = firsts[kTileQueries - 1] <= first_key && first_key + count - 1 <= positions[0];
        if (!all_are_seen) mask(scores, count, first_key);
        const Pair kept = weigh(scores, count);
        for_each_tile(dim, [&](auto rows, Index at) { gather<rows>(block.values, scores, count, at, kept); });
    }

    template <int Rows>
    NOINLINE void score(const float* const* keys, Index dim, Pair* scores) const {
        Pair tile[Rows][1] = {};
        multiply_tile(tile, dim, [&](int key, Index at) { return keys[key][at]; },
                      [&](int, Index at) { return queries[at]; });
        UNROLL for (int key = 0; key < Rows; key++) scores[key] = tile[key][0];
    }

    void mask(Pair* scores, Index count, int32_t key) const {
        const auto masked = [&](Floats values, Index lane) {
            const Ints is_seen = (key >= read<Ints>(firsts + lane)) & (key <= read<Ints>(positions + lane));
            return is_seen ? values : splat(-INFINITY);
        };
        for (Index at = 0; at < count; at++, key++)
            scores[at] = {masked(scores[at].low, 0), masked(scores[at].high, kLanes)};
    }

    // Turns scores into weights. Returns the factors by which the earlier weights shrink.
    Pair weigh(Pair* scores, Index count) {
        Pair peak = peaks, total = {};
        for (Index key = 0; key < count; key++)
            peak = {max(peak.low, scores[key].low), max(peak.high, scores[key].high)};
        _Pragma("GCC unroll 2") for (Index key = 0; key < count; key++) {
            total.low += scores[key].low = exp2(scores[key].low - peak.low);
            total.high += scores[key].high = exp2(scores[key].high - peak.high);
        }
        const Pair kept = {exp2(peaks.low - peak.low), exp2(peaks.high - peak.high)};
        peaks = peak, totals = {totals.low * kept.low + total.low, totals.high * kept.high + total.high};
        return kept;
    }

    // Adds the weighted values to the dimensions from `at` on.
    template <int Rows>
    NOINLINE void gather(const float* const* values, const Pair* weights, Index count, Index at, const Pair& kept) {
        Pair tile[Rows][1];
        UNROLL for (int row = 0; row < Rows; row++)
            tile[row][0] = {sums[at + row].low * kept.low, sums[at + row].high * kept.high};
        multiply_tile(tile, count, [&](int row, Index key) { return (values[key] + at)[row]; },
                      [&](int, Index key) { return weights[key]; });
        UNROLL for (int row = 0; row < Rows; row++) sums[at + row] = tile[row][0];
    }
};

INLINE float& lane_of(Pair& pair, Index lane) { return reinterpret_cast<float*>(&pair)[lane]; }

// Attends with some of the queries that share a KV head. They are numbered by token, and then by head in the group.
inline void prefill_task(const Attention& call, Index sequence, Index start, Index tokens, Index head, Index first,
                         Index seen_together) {
    const Index dim = call.keys.dim(), group = call.group(), cached = call.lengths[sequence] - tokens;
    const Index count = std::min(kTaskQueries, tokens * group - first), used = cdiv(count, kTileQueries);
    const std::unique_ptr<Pair[]> memory(new Pair[2 * used * dim]());
    const float scale = call.log2_scale();
    QueryTile tiles[kTaskQueries / kTileQueries];
    for (Index number = 0; number < used; number++) {
        QueryTile& tile = tiles[number];
        tile.queries = &memory[2 * number * dim], tile.sums = tile.queries + dim;
        for (Index lane = 0; lane < kTileQueries; lane++) {
            const Index query = first + std::min(number * kTileQueries + lane, count - 1);  // padding repeats the last
            const float* q = call.q(start + query / group, head * group + query % group);
            const Index block_end = cdiv(cached + query / group + 1, seen_together) * seen_together;
            tile.positions[lane] = std::min(block_end, cached + tokens) - 1;
            tile.firsts[lane] = call.first_seen(sequence, tile.positions[lane]);
            lane_of(tile.peaks, lane) = call.sink(head * group + query % group);
            lane_of(tile.totals, lane) = bool(call.sinks);
            for (Index at = 0; at < dim; at++) lane_of(tile.queries[at], lane) = q[at] * scale;
        }
    }
    KeyBlock<kPrefillKeys> block(call, sequence, head);
    const Index stop = tiles[used - 1].positions[kTileQueries - 1] + 1;
    for (Index key = tiles[0].firsts[0]; key < stop; key += block.count) {
        block.find(key, stop);
        for (Index number = 0; number < used; number++) tiles[number].add(block, key, dim);
    }
    for (Index query = first; query < first + count; query++) {
        QueryTile& tile = tiles[(query - first) / kTileQueries];
        const Index lane = (query - first) % kTileQueries;
        const float share = 1 / lane_of(tile.totals, lane);
        float* out = call.out(start + query / group, head * group + query % group);
        for (Index at = 0; at < dim; at++) out[at] = lane_of(tile.sums[at], lane) * share;
    }
}

Error prefill_attention(Tensor<float, 3> q, Cache keys, Cache values, Tensor<int32_t, 2> table, Vector<int64_t> rows,
                        Vector<int64_t> lengths, Vector<int64_t> starts, Number<float> scale, Number<Index> window,
                        Optional<Vector<int64_t>> firsts, Tensor<float, 3> out, Optional<Vector<float>> sinks,
                        Number<Index> block) {
    const Attention call{q, keys, values, table, rows, lengths, scale, window, firsts, out, sinks};
    if (Error error = call.check()) return error;
    REQUIRE(block >= 1);
    REQUIRE(starts.has_shape(call.sequences() + 1) && std::is_sorted(starts.data, starts.data + starts.size[0]));
    REQUIRE(all_within(starts.data, starts.size[0], 0, q.size[0] + 1));
    struct Part {
        Index sequence, first;
    };
    const auto parts = scratch<Part>(q.size[0] * call.group() / kTaskQueries + call.sequences());
    Index count = 0;
    for (Index sequence = 0; sequence < call.sequences(); sequence++) {
        const Index tokens = starts[sequence + 1] - starts[sequence];
        if (Error error = call.check(sequence, tokens)) return error;
        for (Index first = 0; first < tokens * call.group(); first += kTaskQueries) parts[count++] = {sequence, first};
    }
    // The earliest queries see the fewest keys. They go last, so that the threads end together.
    for_each_task(count * keys.heads(), [&](Index task) {
        const auto [sequence, first] = parts[count - 1 - task % count];
        const Index tokens = starts[sequence + 1] - starts[sequence];
        prefill_task(call, sequence, starts[sequence], tokens, task / count, first, block);
    });
    return nullptr;
}
