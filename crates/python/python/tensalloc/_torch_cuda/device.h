// One GPU, which the pool shares with PyTorch's own allocator: what each serves, and their joint
// books.
#pragma once

#include <c10/core/impl/GPUTrace.h>
#include <c10/cuda/CUDAGuard.h>

#include <atomic>
#include <mutex>
#include <optional>

#include "history.h"
#include "spin_lock.h"
#include "statistics.h"

namespace tensalloc {

// The mutex guards the books. PyTorch's allocator frees blocks with its own lock held, so it is
// never called with this one held. Neither is anything that waits for the device.
class Device {
  public:
    Device(CUDAAllocator &native, DeviceIndex index)
        : native(native), index(index), history(index) {}

    // Null if memory has run out. `origin` is null unless events are wanted.
    [[gnu::always_inline]] void *
    allocate(size_t size, cudaStream_t stream, bool share_streams, const Origin *origin) {
        void *pointer;
        uint64_t now;
        const Status status = pools->allocate(index, size, stream, share_streams, &pointer, &now);
        if (status != Status::Ok) [[unlikely]] {
            if (status == Status::OutOfMemory) return nullptr;
            check(status);
        }
        const Block block{index, size, stream};
        std::unique_lock lock(mutex);
        if (now != generation) [[unlikely]]
            update_pool(stream, origin ? *origin : Origin());
        statistics.count_allocation(block);
        if (origin) history.allocated(pointer, block, *origin);
        report(std::move(lock), pointer, int64_t(block.size()));
        return pointer;
    }

    [[gnu::always_inline]] void free(void *pointer, const Block &block, const Origin *origin) {
        // The books come first, since another thread may get the address once it is free.
        std::unique_lock lock(mutex);
        statistics.count_free(block);
        if (origin) history.freed(pointer, block, *origin);
        report(std::move(lock), pointer, -int64_t(block.size()));
        pools->free(index, pointer);
    }

    // Brings the books up to date, and calls `use` with them.
    auto with_books(auto use) {
        DeviceStats stats = native.getDeviceStats(index);
        const std::lock_guard lock(mutex);
        update_pool(nullptr, Origin());
        statistics.update_native(std::move(stats));
        return use(statistics, history);
    }

    void note_pool() {
        const std::lock_guard lock(mutex);
        update_pool(nullptr, Origin());
    }

    // Call it after PyTorch's allocator may have taken or freed a block.
    void note_native() {
        DeviceStats stats = native.getDeviceStats(index);
        std::unique_lock lock(mutex);
        const size_t before = statistics.reserved_by_native();
        statistics.update_native(std::move(stats));
        if (before != statistics.reserved_by_native() && allowed) limit_pool(std::move(lock));
    }

    bool may_be_claimed() const { return has_claims.load(std::memory_order_relaxed); }

    // Whether a graph's or a MemPool's filter claims what is allocated on `stream` now.
    bool is_claimed(cudaStream_t stream) {
        const std::lock_guard lock(mutex);
        return std::ranges::any_of(claims, [&](auto &claim) { return claim.second(stream); });
    }

    // PyTorch makes a claim before each capture, so the claims are also how captures are announced.
    void add_claim(MempoolId_t pool, Forwarder::Filter filter) {
        check(pools->announce_capture(index, true));
        const std::lock_guard lock(mutex);
        claims.emplace_back(pool, std::move(filter));
        has_claims = true;
    }

    void remove_claim(MempoolId_t pool) {
        const std::lock_guard lock(mutex);
        const auto claim = std::ranges::find(claims, pool, &Claim::first);
        if (claim == claims.end()) return;
        claims.erase(claim);
        has_claims = !claims.empty();
        check(pools->announce_capture(index, false));
    }

    double fraction() {
        const std::lock_guard lock(mutex);
        return allowed_fraction;
    }

    // Caps what both allocators hold together, as a fraction of the device's memory.
    void set_fraction(double fraction) {
        const size_t total = memory().second;
        std::unique_lock lock(mutex);
        allowed_fraction = fraction;
        allowed = size_t(fraction * double(total));
        total_bytes = total;
        limit_pool(std::move(lock));
    }

    // Call it before PyTorch's allocator may grow.
    void limit_native() {
        std::unique_lock lock(mutex);
        if (!allowed) return;
        update_pool(nullptr, Origin());
        const size_t in_pool = statistics.reserved() - statistics.reserved_by_native();
        const double left = double(*allowed - std::min(*allowed, in_pool)) / double(total_bytes);
        lock.unlock();
        native.setMemoryFraction(left, index);
    }

    // The device's free and total bytes.
    std::pair<size_t, size_t> memory() const {
        const c10::cuda::CUDAGuard guard(index);
        std::pair<size_t, size_t> bytes;
        C10_CUDA_CHECK(cudaMemGetInfo(&bytes.first, &bytes.second));
        return bytes;
    }

    // Whether PyTorch's allocator has served a block here, and whether one of its pools is a last
    // resort.
    std::atomic<bool> uses_native = false, has_spare_pool = false;
    std::once_flag first_use;

  private:
    using Claim = std::pair<MempoolId_t, Forwarder::Filter>;

    void update_pool(void *stream, const Origin &origin) {
        Usage usage;
        pools->usage(index, &usage);
        if (usage.generation == std::exchange(generation, usage.generation)) return;
        statistics.update_pool(usage);
        history.remapped(stream, origin);
    }

    void limit_pool(std::unique_lock<SpinLock> lock) {
        const size_t left = *allowed - std::min(*allowed, statistics.reserved_by_native());
        lock.unlock();
        check(pools->set_limit(index, left));
    }

    // Tells the profiler and the stream sanitizer of an allocation or, with a negative size, of a
    // free.
    [[gnu::always_inline]] void report(std::unique_lock<SpinLock> lock, void *pointer,
                                       int64_t size) {
        const size_t allocated = statistics.allocated(), reserved = statistics.reserved();
        lock.unlock();
        c10::reportMemoryUsageToProfiler(pointer, size, allocated, reserved, {c10::kCUDA, index});
        if (const auto *python = c10::impl::GPUTrace::get_trace()) {
            if (size > 0)
                (*python)->trace_gpu_memory_allocation(c10::kCUDA, uintptr_t(pointer));
            else
                (*python)->trace_gpu_memory_deallocation(c10::kCUDA, uintptr_t(pointer));
        }
    }

    CUDAAllocator &native;
    const DeviceIndex index;
    std::atomic<bool> has_claims = false;

    SpinLock mutex;
    uint64_t generation = 0;
    Statistics statistics;
    History history;
    std::vector<Claim> claims;
    double allowed_fraction = 1;
    std::optional<size_t> allowed;
    size_t total_bytes = 0;
};

} // namespace tensalloc
