// Tensors as they arrive from Python, and the checks that every kernel makes before it touches their memory.
#pragma once

#include <memory>

#include "vector.h"

using Error = const char*;  // null on success

#define REQUIRE(...) \
    if (!(__VA_ARGS__)) return "it needs " #__VA_ARGS__

// In the order of `_DTYPES` in library.py.
enum class Dtype : Index { kNone, kNumber, kFp32, kBf16, kFp16, kFp8, kInt32, kInt64, kBool, kOther };

template <class T> constexpr Dtype kDtypeOf = Dtype::kOther;
template <> constexpr Dtype kDtypeOf<float> = Dtype::kFp32;
template <> constexpr Dtype kDtypeOf<int32_t> = Dtype::kInt32;
template <> constexpr Dtype kDtypeOf<int64_t> = Dtype::kInt64;
template <> constexpr Dtype kDtypeOf<bool> = Dtype::kBool;

// One argument of a call: a tensor, a number or None.
struct Argument {
    Dtype dtype;
    double number;
    void* data;
    Index dims, size[4], stride[4];
};

// A tensor that is contiguous in its last dimension. With T = void it may have any dtype, which the kernel checks.
template <class T, int Dims>
struct Tensor {
    Dtype dtype;
    T* data;
    Index size[Dims], stride[Dims];

    static bool accepts(const Argument& given) {
        const bool is_typed = std::is_void_v<T> ? given.dtype > Dtype::kNumber : given.dtype == kDtypeOf<T>;
        if (!is_typed || given.dims != Dims) return false;
        const bool is_empty = std::count(given.size, given.size + Dims, 0);
        return is_empty || (given.data && (given.stride[Dims - 1] == 1 || given.size[Dims - 1] == 1));
    }

    explicit Tensor(const Argument& given) : dtype(given.dtype), data(static_cast<T*>(given.data)) {
        std::copy_n(given.size, Dims, size);
        std::copy_n(given.stride, Dims, stride);
    }

    template <class... Sizes>
    bool has_shape(Sizes... sizes) const {
        const Index wanted[Dims] = {sizes...};
        return std::equal(size, size + Dims, wanted);
    }

    // An element of a vector, a row of a matrix, or a head of a token.
    decltype(auto) operator[](Index at) const {
        if constexpr (Dims == 1) return data[at];
        else return data + at * stride[0];
    }
    T* operator()(Index token, Index head) const { return data + token * stride[0] + head * stride[1]; }
};

template <class T> using Vector = Tensor<T, 1>;
using Matrix = Tensor<float, 2>;

template <class Base>
struct Optional : Base {
    using Base::Base;
    static bool accepts(const Argument& given) { return given.dtype == Dtype::kNone || Base::accepts(given); }
    explicit operator bool() const { return this->dtype != Dtype::kNone; }
};

template <class T>
struct Number {
    T value;

    static bool accepts(const Argument& given) {
        return given.dtype == Dtype::kNumber && (std::is_floating_point_v<T> || std::abs(given.number) < 0x1p53);
    }
    explicit Number(const Argument& given) : value(static_cast<T>(given.number)) {}
    operator T() const { return value; }
};

// Whether every index is from `least` up to `stop`.
template <class T>
bool all_within(const T* indices, Index count, Index least, Index stop) {
    return std::all_of(indices, indices + count, [&](Index index) { return least <= index && index < stop; });
}

template <class T>
std::unique_ptr<T[]> scratch(Index count) { return std::unique_ptr<T[]>(new T[count]); }
