// GQA for one query a sequence, which is bound by memory. The heads that share a KV head read it together, and the
// lanes of a vector have its dimensions.
#pragma once

#include "attention.h"

constexpr Index kDecodeKeys = 32;
using DecodeBlock = KeyBlock<kDecodeKeys>;

// One query's running softmax over a part of its context. Two threads' must not share a cache line.
struct alignas(kCacheLine) Partial {
    float peak, total;
    Floats* sums;

    // Turns the scores of `count` keys into weights. Returns the factor by which the earlier weights shrink.
    INLINE float weigh(Floats* scores, Index count) {
        Floats peaks = splat(peak), totals = {};
        for (Index at = 0; at * kLanes < count; at++) {
            scores[at] = lane_numbers() < int32_t(count - at * kLanes) ? scores[at] : splat(-INFINITY);
            peaks = max(peaks, scores[at]);
        }
        const float before = peak;
        if (any(peaks > peak)) peak = max_lane(peaks);
        for (Index at = 0; at * kLanes < count; at++) totals += scores[at] = exp2(scores[at] - peak);
        const float kept = peak == before ? 1 : exp2_of(before - peak);
        total = total * kept + sum_lanes(totals);
        return kept;
    }
};

// Prefetches rows four vectors at a time. It goes in the order of memory, which sets off the CPU's own prefetcher too.
struct Prefetcher {
    const float* const* rows;
    Index vectors, at = 0;

    INLINE void advance() {
        UNROLL for (Index line = 0; line < 4 * kLanes; line += kCacheLine / 4) prefetch(*rows + at * kLanes + line);
        if ((at += 4) >= vectors) rows++, at = 0;
    }
};

// The products of `Heads` queries with a vector's worth of keys, into every `step`th of `scores`.
template <int Heads>
INLINE void score_keys(const Floats* q, Index vectors, const float* const* keys, Floats* scores, Index step,
                       Prefetcher& ahead) {
    Floats folded[Heads][kLanes / 4];
    for (Index four = 0; four < kLanes / 4; four++, keys += 4) {
        Floats products[Heads][4] = {};
        for (Index at = 0; at < vectors; at++) {
            ahead.advance();
            UNROLL for (int key = 0; key < 4; key++) {
                const Floats part = load(keys[key] + at * kLanes);
                UNROLL for (int head = 0; head < Heads; head++) products[head][key] += q[head * vectors + at] * part;
            }
        }
        UNROLL for (int head = 0; head < Heads; head++) folded[head][four] = sum_each<4>(products[head]);
    }
    UNROLL for (int head = 0; head < Heads; head++) scores[head * step] = sum_each<kLanes / 4, 4>(folded[head]);
}

// Adds the weighted values to `Width` vectors of each head's sums, from `first` on.
template <int Heads, int Width>
INLINE void gather_values(const DecodeBlock& block, const float* weights, const float* kept, Index first,
                          Partial* partials, Prefetcher& ahead) {
    Floats sums[Heads][Width];
    UNROLL for (int head = 0; head < Heads; head++)
        UNROLL for (int at = 0; at < Width; at++) sums[head][at] = partials[head].sums[first + at] * kept[head];
    for (Index key = 0; key < block.count; key++) {
        ahead.advance();
        UNROLL for (int at = 0; at < Width; at++) {
            const Floats part = load(block.values[key] + (first + at) * kLanes);
            UNROLL for (int head = 0; head < Heads; head++) sums[head][at] += weights[head * kDecodeKeys + key] * part;
        }
    }
    UNROLL for (int head = 0; head < Heads; head++)
        UNROLL for (int at = 0; at < Width; at++) partials[head].sums[first + at] = sums[head][at];
}

// Adds a block to the softmax of `Heads` queries. With its keys it prefetches its values, and with those the next keys.
template <int Heads>
NOINLINE void decode_block(const Floats* q, Index vectors, const DecodeBlock& block, const DecodeBlock& next,
                           Partial* partials) {
    constexpr Index kStep = kDecodeKeys / kLanes;
    Floats weights[Heads * kStep];
    Prefetcher values{block.values, vectors}, next_keys{next.keys, vectors};
    for (Index key = 0; key < block.count; key += kLanes)
        score_keys<Heads>(q, vectors, block.keys + key, weights + key / kLanes, kStep, values);
    float kept[Heads];
    for (int head = 0; head < Heads; head++) kept[head] = partials[head].weigh(weights + head * kStep, block.count);
    for_each_tile<4>(vectors, [&](auto width, Index first) __attribute__((always_inline)) {
        gather_values<Heads, width>(block, reinterpret_cast<const float*>(weights), kept, first, partials, next_keys);
    });
}

// Attends with the queries that share a KV head, over the keys from `first` up to `stop`.
inline void decode_task(const Attention& call, Index sequence, Index head, Index first, Index stop, Partial* partials) {
    const Index dim = call.keys.dim(), vectors = cdiv(dim, kLanes), group = call.group();
    const auto queries = scratch<Floats>(group * vectors);
    for (Index query = 0; query < group; query++) {
        const float* q = call.q(sequence, head * group + query);
        for (Index at = 0; at < dim; at += kLanes)
            queries[query * vectors + at / kLanes] = load(q + at, dim - at) * call.log2_scale();
    }
    DecodeBlock blocks[] = {{call, sequence, head}, {call, sequence, head}};
    if (first < stop) blocks[0].find(first, stop);
    for (int now = 0; first < stop; now ^= 1) {
        const int next = now ^ ((first += blocks[now].count) < stop);
        if (next != now) blocks[next].find(first, stop);
        for_each_tile<kTileRows / 2>(group, [&](auto heads, Index query) {
            decode_block<heads>(&queries[query * vectors], vectors, blocks[now], blocks[next], partials + query);
        });
    }
}

// Joins the parts of one query's softmax, which lie `step` apart.
inline void merge(const Partial* parts, Index count, Index step, Index dim, float* out) {
    float peak = -FLT_MAX, total = 0;
    for (Index part = 0; part < count; part++) peak = std::max(peak, parts[part * step].peak);
    const auto kept = [&](Index part) { return exp2_of(parts[part * step].peak - peak); };
    for (Index part = 0; part < count; part++) total += parts[part * step].total * kept(part);
    std::fill_n(out, dim, 0);
    for (Index part = 0; part < count; part++)
        add_scaled(out, reinterpret_cast<const float*>(parts[part * step].sums), kept(part) / total, dim);
}

Error decode_attention(Tensor<float, 3> q, Cache keys, Cache values, Tensor<int32_t, 2> table, Vector<int64_t> rows,
                       Vector<int64_t> lengths, Number<float> scale, Number<Index> window,
                       Optional<Vector<int64_t>> firsts, Tensor<float, 3> out, Optional<Vector<float>> sinks) {
    const Attention call{q, keys, values, table, rows, lengths, scale, window, firsts, out, sinks};
    if (Error error = call.check()) return error;
    REQUIRE(q.size[0] == call.sequences());
    Index longest = 0;
    for (Index sequence = 0; sequence < call.sequences(); sequence++) {
        if (Error error = call.check(sequence, 1)) return error;
        longest = std::max(longest, lengths[sequence] - call.first_seen(sequence, lengths[sequence] - 1));
    }
    if (!longest) return nullptr;
    // Contexts are split until every thread has two tasks.
    const Index sequences = call.sequences(), group = call.group(), vectors = cdiv(keys.dim(), kLanes);
    const Index splits = std::min(cdiv(2 * pool.threads(), sequences * keys.heads()), cdiv(longest, 2 * kDecodeKeys));
    const Index tasks = keys.heads() * sequences * splits;
    const auto partials = scratch<Partial>(tasks * group);
    const auto sums = scratch<Floats>(tasks * group * vectors);
    for_each_task(tasks, [&](Index task) {
        const Index head = task / splits / sequences, sequence = task / splits % sequences, split = task % splits;
        const Index first = call.first_seen(sequence, lengths[sequence] - 1), seen = lengths[sequence] - first;
        std::fill_n(&sums[task * group * vectors], group * vectors, Floats{});
        const bool has_sink = sinks && !split;
        for (Index query = 0, at = task * group; query < group; query++, at++)
            partials[at] = {has_sink ? call.sink(head * group + query) : -FLT_MAX, 1.f * has_sink, &sums[at * vectors]};
        const Index begin = first + seen * split / splits, end = first + seen * (split + 1) / splits;
        decode_task(call, sequence, head, begin, end, &partials[task * group]);
    });
    for_each_row(sequences, splits * q.size[1] * keys.dim(), [&](Index sequence) {
        for (Index head = 0; head < q.size[1]; head++) {
            const Partial* parts = &partials[(head / group * sequences + sequence) * splits * group + head % group];
            merge(parts, splits, group, keys.dim(), out(sequence, head));
        }
    });
    return nullptr;
}
