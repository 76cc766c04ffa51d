// The thread pool. The calling thread works too, and waits only for tasks that another has begun. So a thread that is
// asleep, or whose core is taken, holds up no kernel.
#pragma once

#include <pthread.h>
#include <sched.h>
#include <signal.h>

#include <atomic>
#include <chrono>

#include "vector.h"

// A place where threads wait for a condition. They spin for the length of a gap between kernels, and then sleep.
class Waiters {
  public:
    template <class Condition>
    void wait_until(Condition holds) {
        using Clock = std::chrono::steady_clock;
        for (const auto until = Clock::now() + std::chrono::microseconds(200); Clock::now() < until; sched_yield()) {
            for (int spins = 0; spins < 256; spins++, spin_pause())
                if (holds()) return;
        }
        pthread_mutex_lock(&mutex_);
        for (sleepers_++; !holds();) pthread_cond_wait(&woken_, &mutex_);
        sleepers_--;
        pthread_mutex_unlock(&mutex_);
    }

    void wake() {
        if (!sleepers_) return;
        pthread_mutex_lock(&mutex_);  // a sleeper holds it from its last look at the condition until it sleeps
        pthread_mutex_unlock(&mutex_);
        pthread_cond_broadcast(&woken_);
    }

  private:
    pthread_mutex_t mutex_ = PTHREAD_MUTEX_INITIALIZER;
    pthread_cond_t woken_ = PTHREAD_COND_INITIALIZER;
    std::atomic<int> sleepers_{0};
};

class ThreadPool {
  public:
    Index threads() const { return threads_; }

    // Takes the pool for one caller. If the system grants fewer threads, those do all the work.
    void acquire(Index threads) {
        pthread_mutex_lock(&caller_);
        while (started_ < threads && start_thread()) started_++;
        threads_ = std::clamp<Index>(threads, 1, started_);
    }

    void release() { pthread_mutex_unlock(&caller_); }

    // Calls body(begin, end) on ranges that cover `count` tasks. Ranges start at `longest`, and shrink toward the end.
    template <class Body>
    void run(Index count, Index longest, const Body& body) {
        if (threads_ == 1 || count <= 1) return count > 0 ? body(0, count) : void();
        body_ = &body;
        call_ = [](const void* erased, Index begin, Index end) { (*static_cast<const Body*>(erased))(begin, end); };
        count_ = count;
        longest_.store(longest, std::memory_order_relaxed);
        unfinished_.store(count, std::memory_order_relaxed);
        unclaimed_ = count;
        idle_.wake();
        work();
        finishing_.wait_until([&] { return !unfinished_; });
    }

  private:
    // A claim is a valid one even if the job has changed since `left` was read, and no job ends while one is out.
    void work() {
        for (Index left = unclaimed_; left > 0; left = unclaimed_) {
            const Index taken = std::clamp<Index>(left / (2 * threads_), 1, longest_);
            if (!unclaimed_.compare_exchange_strong(left, left - taken)) continue;
            call_(body_, count_ - left, count_ - left + taken);
            if (unfinished_.fetch_sub(taken) == taken) finishing_.wake();
        }
    }

    static void* serve(void* erased) {
        ThreadPool& pool = *static_cast<ThreadPool*>(erased);
        for (const Index number = ++pool.numbered_;; pool.work())
            pool.idle_.wait_until([&] { return pool.unclaimed_ > 0 && number < pool.threads_; });
    }

    bool start_thread() {
        sigset_t all, before;  // signals are for the program's own threads
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &before);
        pthread_t thread;
        const bool has_started = !pthread_create(&thread, nullptr, serve, this) && !pthread_detach(thread);
        pthread_sigmask(SIG_SETMASK, &before, nullptr);
#if defined(__linux__)
        if (has_started) pthread_setname_np(thread, "baton-kernels");
#endif
        return has_started;
    }

    pthread_mutex_t caller_ = PTHREAD_MUTEX_INITIALIZER;
    Index started_ = 1;
    std::atomic<Index> threads_{1}, numbered_{0};
    Waiters idle_, finishing_;

    alignas(kCacheLine) std::atomic<Index> unclaimed_{0};
    std::atomic<Index> longest_{1};
    const void* body_ = nullptr;
    void (*call_)(const void*, Index, Index) = nullptr;
    Index count_ = 0;
    alignas(kCacheLine) std::atomic<Index> unfinished_{0};
};

inline ThreadPool pool;

// Calls body(task) for tasks that are long, or of unequal length.
template <class Body>
void for_each_task(Index count, Body body) {
    pool.run(count, 1, [&](Index begin, Index end) { while (begin < end) body(begin++); });
}

// Calls body(row) for rows of about `elements` each. Little work is quicker on one thread.
template <class Body>
void for_each_row(Index count, Index elements, Body body) {
    const auto rows = [&](Index begin, Index end) { while (begin < end) body(begin++); };
    if (count * elements < 16384) rows(0, count);
    else pool.run(count, count, rows);
}
