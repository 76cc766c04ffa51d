// GEMMs of fp32 tokens with packed weights.
//
// A weight [rows, depth] is cut into panels of two vectors' worth of rows, and each panel is transposed where it lies.
// A GEMM then reads memory in order, and widens each column of a panel in registers. Every output is one chain of
// multiply-adds along the depth, so a token's result is the same in any batch and with any number of threads.
#pragma once

#include "tensor.h"
#include "thread_pool.h"

constexpr Index kPanelRows = 2 * kLanes;

// A weight format gives its element, the place of a row in a panel's column, and how to widen a column.
struct Fp32 {
    using Element = float;
    static Index place(Index row) { return row; }
    static INLINE Pair widen(const float* column) { return {load(column), load(column + kLanes)}; }
};

struct Fp16 {
    using Element = uint16_t;
    static Index place(Index row) { return row; }
    static INLINE Pair widen(const uint16_t* column) { return {load_fp16(column), load_fp16(column + kLanes)}; }
};

// A bf16 is the upper half of an fp32. Each 32-bit lane holds a row of either vector, so widening moves none across.
struct Bf16 {
    using Element = uint16_t;
    static Index place(Index row) { return row % kLanes * 2 + row / kLanes; }
    static INLINE Pair widen(const uint16_t* column) {
        const Bits both = read<Bits>(column);
        return {Floats(both << 16), Floats(both & 0xFFFF0000)};
    }
};

// A contiguous matrix, or a stack of them. The rows after a matrix's last whole panel are not packed.
struct Weights : Tensor<void, 3> {
    explicit Weights(const Argument& given) : Tensor(stacked(given)) {}

    static Argument stacked(const Argument& given) {
        const auto& [dtype, number, data, dims, size, stride] = given;
        return dims == 2 ? Argument{dtype, number, data, 3, {1, size[0], size[1]}, {0, stride[0], stride[1]}} : given;
    }

    static bool accepts(const Argument& given) {
        const Argument stack = stacked(given);
        const bool has_format = stack.dtype >= Dtype::kFp32 && stack.dtype <= Dtype::kFp16;
        return has_format && Tensor::accepts(stack) && (stack.stride[1] == stack.size[2] || stack.size[1] < 2);
    }

    Index matrices() const { return size[0]; }
    Index rows() const { return size[1]; }
    Index depth() const { return size[2]; }

    template <class Format>
    typename Format::Element* at(Index matrix, Index row) const {
        return static_cast<typename Format::Element*>(data) + matrix * stride[0] + row * depth();
    }

    template <class Body>
    void with_format(Body body) const {
        if (dtype == Dtype::kBf16) body(Bf16());
        else if (dtype == Dtype::kFp16) body(Fp16());
        else body(Fp32());
    }
};

template <class Format, class Element>
void pack_panel(const Element* rows, Index count, Index depth, Element* panel) {
    for (Index k = 0; k < depth; k++) {
        UNROLL for (Index row = 0; row < kPanelRows; row++)
            panel[k * kPanelRows + Format::place(row)] = row < count ? rows[row * depth + k] : 0;
    }
}

// The panel that begins at `row`. If it is not whole, it is packed into `spare`.
template <class Format, class Element = typename Format::Element>
const Element* panel_at(const Weights& weights, Index matrix, Index row, std::unique_ptr<Element[]>& spare) {
    if (row + kPanelRows <= weights.rows()) return weights.at<Format>(matrix, row);
    spare = scratch<Element>(kPanelRows * weights.depth());
    pack_panel<Format>(weights.at<Format>(matrix, row), weights.rows() - row, weights.depth(), spare.get());
    return spare.get();
}

// Packs weights in place, or with `undoes` unpacks them.
Error pack(Weights weights, Number<bool> undoes) {
    const Index panels = weights.rows() / kPanelRows, depth = weights.depth();
    weights.with_format([&](auto format) {
        using Format = decltype(format);
        for_each_row(weights.size[0] * panels, kPanelRows * depth, [&](Index task) {
            auto* panel = weights.at<Format>(task / panels, task % panels * kPanelRows);
            const auto before = scratch<typename Format::Element>(kPanelRows * depth);
            std::copy_n(panel, kPanelRows * depth, before.get());
            if (!undoes) return pack_panel<Format>(before.get(), kPanelRows, depth, panel);
            for (Index row = 0; row < kPanelRows; row++)
                for (Index k = 0; k < depth; k++) panel[row * depth + k] = before[k * kPanelRows + Format::place(row)];
        });
    });
    return nullptr;
}

// Tokens that go through one matrix: where the input of each lies, and where its output goes.
struct TokenBlock {
    Index matrix, count;
    const float* const* inputs;
    float* const* outputs;
};

// One register tile: `Rows` tokens by `Panels` panels, which begin at the weight's row `first` and end by `stop`.
// Meanwhile it prefetches from `ahead`, `step` bytes for each column.
template <class Format, int Rows, int Panels>
NOINLINE void gemm_tile(const float* const* inputs, float* const* outputs, const float* bias,
                        const typename Format::Element* panels, Index depth, Index first, Index stop, uintptr_t ahead,
                        Index step) {
    Pair sums[Rows][Panels] = {};
    const float* x[Rows];
    UNROLL for (int row = 0; row < Rows; row++) x[row] = inputs[row];
    const Index panel_elements = depth * kPanelRows;
    multiply_tile(sums, depth, [&](int row, Index k) { return x[row][k]; }, [&](int panel, Index k) {
        for (Index line = 0; line < Index(kPanelRows * sizeof *panels); line += kCacheLine)
            __builtin_prefetch((const void*)(ahead + panel * panel_elements * sizeof *panels + k * step + line));
        return Format::widen(panels + panel * panel_elements + k * kPanelRows);
    });
    Pair results[Rows][Panels];  // so that the loop below does not keep the sums in memory
    UNROLL for (int row = 0; row < Rows; row++)
        UNROLL for (int panel = 0; panel < Panels; panel++) results[row][panel] = sums[row][panel];
    for (Index at = first; at < std::min(stop, first + Panels * kPanelRows); at += kLanes) {
        const Floats offset = bias ? load(bias + at, stop - at) : Floats{};
        for (int row = 0; row < Rows; row++)
            store(outputs[row] + at, load((float*)results[row] + (at - first)) + offset, stop - at);
    }
}

// Multiplies a block of tokens by the weight's rows from `first` up to `stop`.
template <class Format>
void gemm_block(const TokenBlock& block, const Weights& weights, const float* bias, Index first, Index stop) {
    constexpr Index kColumnBytes = kPanelRows * sizeof(typename Format::Element), kLeadBytes = 1024;
    const Index depth = weights.depth(), tiles = cdiv(block.count, kTileRows);
    // Few tokens take two panels at once, or each multiply-add would wait for the one before it.
    for (; block.count <= kTileRows / 2 && first + 2 * kPanelRows <= stop; first += 2 * kPanelRows) {
        const auto* panels = weights.at<Format>(block.matrix, first);
        with_constant<kTileRows / 2>(block.count, [&](auto rows) {
            gemm_tile<Format, rows, 2>(block.inputs, block.outputs, bias, panels, depth, first, stop,
                                       uintptr_t(panels) + kLeadBytes, kColumnBytes);
        });
    }
    for (std::unique_ptr<typename Format::Element[]> spare; first < stop; first += kPanelRows) {
        const auto* panel = panel_at<Format>(weights, block.matrix, first, spare);
        // Several tiles share out the prefetching of the next panel, so that memory and arithmetic overlap.
        const Index step = cdiv(kColumnBytes, tiles);
        uintptr_t ahead = uintptr_t(panel) + (tiles > 1 ? depth * kColumnBytes : kLeadBytes);
        for_each_tile(block.count, [&](auto rows, Index token) {
            gemm_tile<Format, rows, 1>(block.inputs + token, block.outputs + token, bias, panel, depth, first, stop,
                                       ahead, step);
            ahead += depth * step;
        });
    }
}

inline TokenBlock prepare(const TokenBlock& block, const Weights&) { return block; }

inline void multiply(const TokenBlock& block, const Weights& weights, const float* bias, Index first, Index stop) {
    weights.with_format([&](auto format) { gemm_block<decltype(format)>(block, weights, bias, first, stop); });
}

// A GEMM whose tokens are sorted by matrix. `starts` has the first token of each, and where the last ends.
template <class Stack>
void grouped_gemm(const float* const* inputs, float* const* outputs, const Index* starts, const Stack& weights,
                  const float* bias, Index bias_stride) {
    // A block's inputs stay in the L2 cache while the weight streams past them.
    const Index most = std::clamp<Index>((64 << 10) / (weights.depth() + 1) / kTileRows * kTileRows, 48, 192);
    using Block = decltype(prepare(TokenBlock(), weights));
    const auto blocks = scratch<Block>(starts[weights.matrices()] / most + weights.matrices());
    Index count = 0;
    for (Index matrix = 0; matrix < weights.matrices(); matrix++) {
        for (Index at = starts[matrix], stop = starts[matrix + 1]; at < stop; at += blocks[count++].count) {
            const Index even = cdiv(cdiv(stop - at, cdiv(stop - at, most)), kTileRows) * kTileRows;
            blocks[count] = prepare(TokenBlock{matrix, std::min(even, stop - at), inputs + at, outputs + at}, weights);
        }
    }
    constexpr Index kTaskRows = 2 * kPanelRows;
    const Index tasks = cdiv(weights.rows(), kTaskRows);  // for each block
    pool.run(count * tasks, tasks, [&](Index begin, Index end) {
        for (Index block = begin / tasks; block * tasks < end; block++) {
            const Index first = std::max<Index>(0, begin - block * tasks) * kTaskRows;
            const Index stop = std::min(weights.rows(), (end - block * tasks) * kTaskRows);
            multiply(blocks[block], weights, bias ? bias + blocks[block].matrix * bias_stride : nullptr, first, stop);
        }
    });
}

template <class Stack>
Error multiply_tokens(Matrix x, const Stack& weights, Optional<Vector<float>> bias, Matrix out) {
    const Index tokens = x.size[0], starts[] = {0, tokens};
    REQUIRE(weights.matrices() == 1 && x.size[1] == weights.depth() && out.has_shape(tokens, weights.rows()));
    REQUIRE(!bias || bias.has_shape(weights.rows()));
    const auto rows = scratch<float*>(2 * tokens);
    for (Index token = 0; token < tokens; token++) rows[token] = x[token], rows[tokens + token] = out[token];
    grouped_gemm(rows.get(), rows.get() + tokens, starts, weights, bias.data, 0);
    return nullptr;
}

Error linear(Matrix x, Weights weights, Optional<Vector<float>> bias, Matrix out) {
    return multiply_tokens(x, weights, bias, out);
}

Error embedding(Vector<int32_t> tokens, Weights weights, Matrix out) {
    REQUIRE(weights.size[0] == 1 && out.has_shape(tokens.size[0], weights.depth()));
    REQUIRE(all_within(tokens.data, tokens.size[0], 0, weights.rows()));
    weights.with_format([&](auto format) {
        using Format = decltype(format);
        for_each_row(tokens.size[0], kPanelRows * weights.depth(), [&](Index token) {
            std::unique_ptr<typename Format::Element[]> spare;
            const Index row = tokens[token] % kPanelRows;
            const auto* panel = panel_at<Format>(weights, 0, tokens[token] - row, spare);
            for (Index k = 0; k < weights.depth(); k++) {
                const Pair column = Format::widen(panel + k * kPanelRows);
                out[token][k] = (row < kLanes ? column.low : column.high)[row % kLanes];
            }
        });
    });
    return nullptr;
}
