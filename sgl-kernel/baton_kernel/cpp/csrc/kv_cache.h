// The paged KV cache, in fp32 or FP8, and the kernel that writes it after RoPE.
#pragma once

#include "elementwise.h"

// FP8 e4m3 has a bias of 7, denormals in steps of 2^-9, no infinity, and NaN where its other seven bits are set.
INLINE Floats from_fp8(Ints codes) {
    const Ints size = codes & 0x7F;
    const Floats value = size < 8 ? __builtin_convertvector(size, Floats) * 0x1p-9f : Floats((size + (120 << 3)) << 20);
    return Floats(Bits(value) | Bits(size == 0x7F) | Bits(codes & 0x80) << 24);
}

// Saturates, and rounds to the nearest even.
inline uint8_t to_fp8(float value) {
    if (std::isnan(value)) return 0x7F;
    const float size = std::min(std::abs(value), 448.f);
    const uint32_t bits = read<uint32_t>(&size), rounded = (bits + 0x7FFFF + (bits >> 20 & 1)) >> 20;
    return (size < 0x1p-6f ? uint32_t(std::nearbyint(size * 0x1p9f)) : rounded - (120 << 3)) | std::signbit(value) << 7;
}

// One layer's keys or values: [blocks, heads, page_size, dim].
struct Cache : Tensor<void, 4> {
    using Tensor::Tensor;

    static bool accepts(const Argument& given) {
        const bool has_type = given.dtype == Dtype::kFp32 || given.dtype == Dtype::kFp8;
        return has_type && Tensor::accepts(given) && !std::count(given.size, given.size + 4, 0);
    }

    Index blocks() const { return size[0]; }
    Index heads() const { return size[1]; }
    Index page_size() const { return size[2]; }
    Index dim() const { return size[3]; }
    Index element_bytes() const { return dtype == Dtype::kFp8 ? 1 : 4; }
    bool is_like(const Cache& other) const { return dtype == other.dtype && std::equal(size, size + 4, other.size); }

    uint8_t* at(Index block, Index head, Index place) const {
        return (uint8_t*)data + (block * stride[0] + head * stride[1] + place * stride[2]) * element_bytes();
    }

    void write(Index slot, Index head, const float* values) const {
        uint8_t* entry = at(slot / page_size(), head, slot % page_size());
        if (dtype == Dtype::kFp8) std::transform(values, values + dim(), entry, to_fp8);
        else std::memcpy(entry, values, 4 * dim());
    }

    // Copies an entry into whole vectors of fp32.
    void widen(const uint8_t* entry, float* values) const {
        for (Index at = 0, stop = dim(); at < stop; at += kLanes) {
            if (dtype == Dtype::kFp8) store(values + at, from_fp8(load_bytes(entry + at, stop - at)));
            else store(values + at, load(reinterpret_cast<const float*>(entry) + at, stop - at));
        }
    }
};

// Rotates the first 2 * `pairs` dimensions of a head in place.
inline void rotate(float* head, const float* cos_sin, Index pairs) {
    for (Index at = 0; at < pairs; at += kLanes) {
        const Index left = pairs - at;
        const Floats cos = load(cos_sin + at, left), sin = load(cos_sin + pairs + at, left);
        const Floats first = load(head + at, left), second = load(head + pairs + at, left);
        store(head + at, first * cos - second * sin, left);
        store(head + pairs + at, second * cos + first * sin, left);
    }
}

Error rope_and_cache(Matrix qkv, Vector<int64_t> positions, Matrix cos_sin, Optional<Vector<float>> q_norm,
                     Optional<Vector<float>> k_norm, Number<float> eps, Cache keys, Cache values,
                     Vector<int64_t> slots, Tensor<float, 3> q) {
    const Index tokens = q.size[0], heads = q.size[1], dim = q.size[2], kv_heads = keys.heads();
    REQUIRE(keys.is_like(values) && keys.dim() == dim && qkv.has_shape(tokens, (heads + 2 * kv_heads) * dim));
    REQUIRE((!q_norm || q_norm.has_shape(dim)) && (!k_norm || k_norm.has_shape(dim)));
    REQUIRE(cos_sin.size[1] <= dim && cos_sin.size[1] % 2 == 0);
    REQUIRE(positions.has_shape(tokens) && all_within(positions.data, tokens, 0, cos_sin.size[0]));
    REQUIRE(slots.has_shape(tokens) && all_within(slots.data, tokens, INT64_MIN, keys.blocks() * keys.page_size()));
    for_each_row(tokens, 2 * qkv.size[1], [&](Index token) {
        const auto prepare = [&](Index head, const Optional<Vector<float>>& norm, float* out) {
            if (norm) rms_norm(qkv[token] + head * dim, norm.data, dim, eps, out);
            else std::copy_n(qkv[token] + head * dim, dim, out);
            rotate(out, cos_sin[positions[token]], cos_sin.size[1] / 2);
        };
        for (Index head = 0; head < heads; head++) prepare(head, q_norm, q(token, head));
        const auto key = scratch<float>(dim);
        for (Index head = 0; head < kv_heads && slots[token] >= 0; head++) {
            prepare(heads + head, k_norm, key.get());
            keys.write(slots[token], head, key.get());
            values.write(slots[token], head, qkv[token] + (heads + kv_heads + head) * dim);
        }
    });
    return nullptr;
}
