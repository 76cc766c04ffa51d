// What the attention kernels share. Both keep an online softmax, in powers of two. They read pages where they lie, and
// only the entries that some query sees.
#pragma once

#include <cfloat>

#include "kv_cache.h"

// The arguments that both kernels share, as in the reference.
struct Attention {
    Tensor<float, 3> q;
    Cache keys, values;
    Tensor<int32_t, 2> table;
    Vector<int64_t> rows, lengths;
    float scale;
    Index window;  // 0 for none
    Optional<Vector<int64_t>> firsts;
    Tensor<float, 3> out;
    Optional<Vector<float>> sinks;

    Index sequences() const { return rows.size[0]; }
    Index group() const { return q.size[1] / keys.heads(); }
    float log2_scale() const { return scale * M_LOG2E; }

    // A head's sink: a logit that joins the softmax without a value. A softmax starts from its weight of 1.
    float sink(Index head) const { return sinks ? sinks[head] * M_LOG2E : -FLT_MAX; }

    // The first position that a query at `position` sees.
    Index first_seen(Index sequence, Index position) const {
        return std::max(firsts ? firsts[sequence] : 0, window ? position - window + 1 : 0);
    }

    Error check() const {
        REQUIRE(keys.is_like(values) && q.size[2] == keys.dim() && q.size[1] > 0 && q.size[1] % keys.heads() == 0);
        REQUIRE(out.has_shape(q.size[0], q.size[1], q.size[2]) && window >= 0);
        REQUIRE(!sinks || sinks.has_shape(q.size[1]));
        REQUIRE(lengths.has_shape(sequences()) && (!firsts || firsts.has_shape(sequences())));
        REQUIRE(all_within(rows.data, sequences(), 0, table.size[0]));
        const Index room = std::min<Index>(table.size[1] * keys.page_size(), 1 << 30);
        REQUIRE(all_within(lengths.data, sequences(), 0, room + 1));
        return nullptr;
    }

    Error check(Index sequence, Index queries) const {
        const Index length = lengths[sequence], cached = length - queries, page_size = keys.page_size();
        REQUIRE(cached >= 0 && (!firsts || all_within(&firsts[sequence], 1, 0, cached + 1)));
        const Index first_page = first_seen(sequence, cached) / page_size, pages = cdiv(length, page_size) - first_page;
        REQUIRE(all_within(table[rows[sequence]] + first_page, pages, 0, keys.blocks()));
        return nullptr;
    }
};

// A run of up to `Size` keys and values of one head, as pointers to fp32 rows that are whole vectors long.
template <int Size>
class KeyBlock {
  public:
    Index count = 0;
    const float *keys[Size], *values[Size];

    KeyBlock(const Attention& call, Index sequence, Index head)
        : call_(call), blocks_(call.table[call.rows[sequence]]), head_(head),
          width_(cdiv(call.keys.dim(), kLanes) * kLanes) {
        if (call.keys.dtype != Dtype::kFp32 || width_ != call.keys.dim()) copies_ = scratch<float>(2 * Size * width_);
    }

    // Takes the keys from `first` on, which is before `stop`. The pointers after `count` repeat the last.
    void find(Index first, Index stop) {
        count = std::min<Index>(Size, stop - first);
        find(call_.keys, first, keys, 0);
        find(call_.values, first, values, Size);
    }

  private:
    void find(const Cache& cache, Index first, const float** rows, Index first_copy) const {
        const Index page_size = cache.page_size(), step_bytes = cache.stride[2] * cache.element_bytes();
        for (Index key = 0, page = first / page_size, place = first % page_size; key < count; page++, place = 0) {
            const uint8_t* entry = cache.at(blocks_[page], head_, place);
            for (Index stop = std::min(count, key + page_size - place); key < stop; key++, entry += step_bytes)
                rows[key] = reinterpret_cast<const float*>(entry);
        }
        for (Index key = 0; copies_ && key < count; key++) {
            float* copy = &copies_[(first_copy + key) * width_];
            cache.widen(reinterpret_cast<const uint8_t*>(rows[key]), copy);
            rows[key] = copy;
        }
        std::fill(rows + count, rows + Size, rows[count - 1]);
    }

    const Attention& call_;
    const int32_t* blocks_;
    const Index head_, width_;
    std::unique_ptr<float[]> copies_;
};
