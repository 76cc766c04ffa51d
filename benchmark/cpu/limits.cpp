// Prints the bytes a second that this many threads can read, and their fp32 operations a second. It shares no code with
// Baton's kernels.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#if defined(__AVX512F__)
constexpr long kLanes = 16;
#elif defined(__AVX2__)
constexpr long kLanes = 8;
#else
constexpr long kLanes = 4;
#endif
using Floats = float __attribute__((vector_size(4 * kLanes)));

constexpr long kChains = kLanes == 8 ? 12 : 24, kRounds = 10'000'000;
volatile float sink = 1e-9f;

template <class Work>
double median_s(long threads, Work work) {
    std::vector<double> times_s;
    for (int repeat = 0; repeat < 7; repeat++) {
        const auto began = std::chrono::steady_clock::now();
        std::vector<std::thread> running;
        for (long thread = 0; thread < threads; thread++) running.emplace_back(work, thread);
        for (std::thread& each : running) each.join();
        times_s.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count());
    }
    std::sort(times_s.begin(), times_s.end());
    return times_s[3];
}

template <long Streams>
double read_s(const Floats* memory, long each, long threads) {
    return median_s(threads, [=](long thread) {
        Floats sums[2 * Streams] = {};
        for (long at = thread * each; at < thread * each + each / Streams; at += 2) {
#pragma GCC unroll 8
            for (long sum = 0; sum < 2 * Streams; sum++) sums[sum] += memory[at + sum / 2 * (each / Streams) + sum % 2];
        }
        for (const Floats& sum : sums) sink = sum[0];
    });
}

int main(int, char** arguments) {
    const long threads = std::atol(arguments[1]), size_bytes = std::atol(arguments[2]);
    const long each = size_bytes / sizeof(Floats) / threads / 8 * 8;
    auto* memory = static_cast<Floats*>(std::aligned_alloc(2 << 20, size_bytes));
#if defined(MADV_HUGEPAGE)
    madvise(memory, size_bytes, MADV_HUGEPAGE);
#endif
    std::fill_n(memory, each * threads, Floats{} + 1e-9f);
    double reading_s = 1e9;
    for (auto read : {read_s<1>, read_s<2>, read_s<4>}) reading_s = std::min(reading_s, read(memory, each, threads));
    const double computing_s = median_s(threads, [](long) {
        Floats sums[kChains];
        for (Floats& sum : sums) sum = Floats{} + sink;
        const Floats half = Floats{} + (0.5f + 0 * sink);
        for (long round = 0; round < kRounds; round++) {
#pragma GCC unroll 24
            for (long chain = 0; chain < kChains; chain++) sums[chain] = sums[chain] * half + half;
        }
#pragma GCC unroll 24
        for (long chain = 1; chain < kChains; chain++) sums[0] += sums[chain];
        for (long lane = 0; lane < kLanes; lane++) sink = sums[0][lane];
    });
    std::printf("%g %g\n", size_bytes / reading_s, 2. * threads * kRounds * kChains * kLanes / computing_s);
}
