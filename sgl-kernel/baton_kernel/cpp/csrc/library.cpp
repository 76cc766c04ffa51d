// The library's entry points. It runs lists of calls, and knows neither Python nor torch.
#include <new>

#include "decode_attention.h"
#include "experts.h"
#include "prefill_attention.h"
#include "sampling.h"

// In a list, each call is this header and then its arguments.
struct Call {
    char kernel[24];
    Index count;
};

template <class... Parameters, size_t... At>
Error call_with(Error (*kernel)(Parameters...), const Argument* arguments, std::index_sequence<At...>) {
    if (!(Parameters::accepts(arguments[At]) && ...)) return "an argument has the wrong dtype, dimensions or strides";
    return kernel(Parameters(arguments[At])...);
}

template <class... Parameters>
Error call_with(Error (*kernel)(Parameters...), const Argument* arguments, Index count) {
    if (count != sizeof...(Parameters)) return "it has the wrong number of arguments";
    return call_with(kernel, arguments, std::index_sequence_for<Parameters...>());
}

static Error run(const Call& call, const Argument* arguments) {
#define KERNEL(name) \
    if (!std::strncmp(call.kernel, #name, sizeof call.kernel)) return call_with(name, arguments, call.count)
    KERNEL(linear);
    KERNEL(quantized_linear);
    KERNEL(add_rms_norm);
    KERNEL(activate_and_mul);
    KERNEL(rope_and_cache);
    KERNEL(decode_attention);
    KERNEL(prefill_attention);
    KERNEL(route);
    KERNEL(expert_linear);
    KERNEL(quantized_experts);
    KERNEL(clamped_swiglu);
    KERNEL(sum_choices);
    KERNEL(embedding);
    KERNEL(penalize);
    KERNEL(sample);
    KERNEL(softmax_statistics);
    KERNEL(pack);
    return "there is no such kernel";
}

// A forked child has none of the pool's threads.
[[maybe_unused]] static const int kOnFork = pthread_atfork(nullptr, nullptr, [] { new (&pool) ThreadPool; });

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT Index baton_panel_rows() { return kPanelRows; }

// Runs the calls in order. If one is refused, it stops there, sets `failed` to the kernel's name, and returns why.
EXPORT Error baton_run(const char* calls, Index size_bytes, Index threads, const char** failed) {
    Error error = nullptr;
    pool.acquire(threads);
    for (const char* end = calls + size_bytes; calls < end && !error;) {
        const Call& call = *reinterpret_cast<const Call*>(calls);
        *failed = call.kernel;
        error = run(call, reinterpret_cast<const Argument*>(&call + 1));
        calls += sizeof call + call.count * sizeof(Argument);
    }
    pool.release();
    return error;
}
