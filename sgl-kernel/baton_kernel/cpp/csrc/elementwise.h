// RMSNorm with its residual, and the gated activations.
#pragma once

#include "tensor.h"
#include "thread_pool.h"

inline void rms_norm(const float* x, const float* weight, Index width, float eps, float* out) {
    Floats squares = {};
    for (Index at = 0; at < width; at += kLanes) squares += load(x + at, width - at) * load(x + at, width - at);
    const float mean = sum_lanes(squares) / width + eps;
    const float scale = std::isinf(mean) ? NAN : 1 / std::sqrt(mean);  // zeros would hide the overflow
    for (Index at = 0; at < width; at += kLanes)
        store(out + at, load(x + at, width - at) * scale * load(weight + at, width - at), width - at);
}

inline void add_scaled(float* sum, const float* x, float scale, Index width) {
    for (Index at = 0; at < width; at += kLanes)
        store(sum + at, load(sum + at, width - at) + load(x + at, width - at) * scale, width - at);
}

Error add_rms_norm(Matrix x, Optional<Matrix> residual, Vector<float> weight, Number<float> eps, Matrix out) {
    const Index tokens = x.size[0], width = x.size[1];
    REQUIRE(weight.has_shape(width) && out.has_shape(tokens, width));
    REQUIRE(!residual || residual.has_shape(tokens, width));
    for_each_row(tokens, width, [&](Index token) {
        if (residual) add_scaled(residual[token], x[token], 1, width);
        rms_norm(residual ? residual[token] : x[token], weight.data, width, eps, out[token]);
    });
    return nullptr;
}

// SiLU is x * sigmoid(x), and GELU by the tanh approximation is x * sigmoid(a cubic of x).
Error activate_and_mul(Matrix x, Number<bool> is_gelu, Matrix out) {
    const Index width = out.size[1];
    REQUIRE(x.has_shape(out.size[0], 2 * width));
    for_each_row(x.size[0], 4 * width, [&](Index token) {
        for (Index at = 0; at < width; at += kLanes) {
            const Floats gate = load(x[token] + at, width - at), up = load(x[token] + width + at, width - at);
            const Floats steep = is_gelu ? float(M_2_SQRTPI * M_SQRT2) * (gate + 0.044715f * gate * gate * gate) : gate;
            store(out[token] + at, gate * sigmoid(steep) * up, width - at);
        }
    });
    return nullptr;
}

// Unlike min and max, the comparisons keep a NaN.
Error clamped_swiglu(Matrix x, Number<float> limit, Number<float> alpha, Number<float> up_offset, Matrix out) {
    const Index width = out.size[1];
    REQUIRE(x.has_shape(out.size[0], 2 * width));
    const Floats most = splat(limit);
    for_each_row(x.size[0], 4 * width, [&](Index token) {
        for (Index at = 0; at < width; at += kLanes) {
            Floats gate = load(x[token] + at, width - at), up = load(x[token] + width + at, width - at);
            gate = gate > most ? most : gate, up = up > most ? most : up < -most ? -most : up;
            store(out[token] + at, gate * sigmoid(alpha.value * gate) * (up + up_offset.value), width - at);
        }
    });
    return nullptr;
}
