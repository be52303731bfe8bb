// The pinned pool's counters, in the terms of PyTorch's host allocator.
#pragma once

#include <ATen/core/CachingHostAllocator.h>

#include "pools.h"

namespace tensalloc {

class HostStatistics {
  public:
    using Stats = at::HostStats;

    void allocated(size_t size) {
        (own.*BLOCKS).increase(1);
        (own.*BLOCK_BYTES).increase(size);
    }

    void freed(size_t size) {
        (own.*BLOCKS).decrease(1);
        (own.*BLOCK_BYTES).decrease(size);
    }

    // Enters what the pool has pinned or unpinned, in a call that took `microseconds`.
    void update(PinnedUsage usage, int64_t microseconds) {
        const int64_t more = int64_t(usage.chunks) - (own.*CHUNKS).current;
        set(own.*CHUNKS, usage.chunks);
        set(own.*CHUNK_BYTES, usage.bytes);
        for (int64_t left = std::abs(more); left > 0; left--) {
            (more > 0 ? own.num_host_alloc : own.num_host_free)++;
            (more > 0 ? own.host_alloc_time : own.host_free_time)
                .increase(microseconds / std::abs(more));
        }
    }

    // Peaks are added too, as PyTorch adds those of its size classes.
    Stats added_to(Stats all) const {
        for (auto field : COUNTS) {
            (all.*field).current += (own.*field).current;
            (all.*field).peak += (own.*field).peak;
            (all.*field).allocated += (own.*field).allocated;
            (all.*field).freed += (own.*field).freed;
        }
        for (auto field : TIMES) {
            auto &sum = all.*field;
            const auto &ours = own.*field;
            sum.total += ours.total;
            sum.count += ours.count;
            sum.max = std::max(sum.max, ours.max);
            // 0 stands for none.
            if (ours.min != 0 && (sum.min == 0 || ours.min < sum.min)) sum.min = ours.min;
        }
        all.num_host_alloc += own.num_host_alloc;
        all.num_host_free += own.num_host_free;
        return all;
    }

    void reset_peaks() {
        for (auto field : COUNTS) (own.*field).reset_peak();
        for (auto field : TIMES) (own.*field).reset_peak();
    }

    void reset_totals() {
        for (auto field : COUNTS) (own.*field).reset_accumulated();
        for (auto field : TIMES) (own.*field).reset_accumulated();
        own.num_host_alloc = own.num_host_free = 0;
    }

  private:
    // Version 2.10 renamed these, and gave `allocated_bytes` another meaning.
#if TORCH_MINOR >= 10
    static constexpr auto BLOCKS = &Stats::active_requests, BLOCK_BYTES = &Stats::active_bytes,
                          CHUNKS = &Stats::allocations, CHUNK_BYTES = &Stats::allocated_bytes;
#else
    static constexpr auto BLOCKS = &Stats::allocation, BLOCK_BYTES = &Stats::allocated_bytes,
                          CHUNKS = &Stats::segment, CHUNK_BYTES = &Stats::reserved_bytes;
#endif
    static constexpr std::array COUNTS{BLOCKS, BLOCK_BYTES, CHUNKS, CHUNK_BYTES};
    static constexpr std::array TIMES{&Stats::host_alloc_time, &Stats::host_free_time};

    static void set(at::Stat &stat, size_t value) {
        if (const auto before = size_t(stat.current); value >= before)
            stat.increase(value - before);
        else
            stat.decrease(before - value);
    }

    Stats own;
};

} // namespace tensalloc
