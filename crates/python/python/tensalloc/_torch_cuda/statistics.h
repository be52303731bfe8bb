// One device's counters, over the pool and PyTorch's own allocator together.
#pragma once

#include <algorithm>

#include "forwarder.h"
#include "pools.h"

namespace tensalloc {

// Totals are the sums of both allocators'. A peak is that of the sum, so it is kept here.
//
// An allocation or a free updates only a few recent counts. They are settled into PyTorch's form
// before that is read or PyTorch's own share changes.
class Statistics {
  public:
    int64_t retries = 0, shortages = 0;

    [[gnu::always_inline]] void count_allocation(const Block &block) {
        Recent &sized = recent[type_of(block)], &all = recent[AGGREGATE];
        const Amounts amounts = amounts_of(block);
#pragma GCC unroll 3
        for (size_t unit = 0; unit < UNITS; unit++) {
            sized.allocated[unit] += amounts[unit];
            sized.change[unit] += amounts[unit];
            all.change[unit] += amounts[unit];
            sized.highest[unit] = std::max(sized.highest[unit], sized.change[unit]);
            all.highest[unit] = std::max(all.highest[unit], all.change[unit]);
        }
    }

    void count_free(const Block &block) {
        Recent &sized = recent[type_of(block)], &all = recent[AGGREGATE];
        const Amounts amounts = amounts_of(block);
#pragma GCC unroll 3
        for (size_t unit = 0; unit < UNITS; unit++) {
            sized.change[unit] -= amounts[unit];
            all.change[unit] -= amounts[unit];
        }
    }

    void update_pool(const Usage &usage) {
        const auto change = [&](Type type, size_t now) {
            return std::pair(int64_t(now) - own.reserved_bytes[size_t(type)].current, type);
        };
        // Memory that moved between the two must leave one before it joins the other.
        const auto [first, second] = std::minmax({change(Type::SMALL_POOL, usage.reserved[0]),
                                                  change(Type::LARGE_POOL, usage.reserved[1])});
        add(&DeviceStats::reserved_bytes, first.second, first.first);
        add(&DeviceStats::reserved_bytes, second.second, second.first);
        own.num_device_alloc += first.first + second.first > 0;
        own.num_device_free += first.first + second.first < 0;
    }

    void update_native(DeviceStats stats) {
        settle();
        native = std::move(stats);
        for_each([&](Field field, size_t type) { add_to(field, type, 0); });
    }

    size_t allocated() const {
        return total(&DeviceStats::allocated_bytes, AGGREGATE) + recent[AGGREGATE].change[BYTES];
    }

    size_t reserved() const { return total(&DeviceStats::reserved_bytes, AGGREGATE); }
    size_t reserved_by_native() const { return native.reserved_bytes[AGGREGATE].current; }

    DeviceStats merged() {
        settle();
        DeviceStats all = native;
        for_each([&](Field field, size_t type) {
            auto &sum = (all.*field)[type];
            const auto &ours = (own.*field)[type];
            sum.current += ours.current;
            sum.allocated += ours.allocated;
            sum.freed += ours.freed;
            sum.peak = ours.peak;
        });
        all.num_device_alloc += own.num_device_alloc;
        all.num_device_free += own.num_device_free;
        all.num_alloc_retries += retries;
        // PyTorch's own count includes the shortages that trimming the pool has cured.
        all.num_ooms = shortages;
        return all;
    }

    void reset_peaks() {
        settle();
        for_each([&](Field field, size_t type) { (own.*field)[type].peak = total(field, type); });
    }

    void reset_totals() {
        settle();
        for_each([&](Field field, size_t type) { (own.*field)[type].reset_accumulated(); });
        own.num_device_alloc = own.num_device_free = retries = shortages = 0;
    }

  private:
    using Type = c10::CachingAllocator::StatType;
    using Field = c10::CachingAllocator::StatArray DeviceStats::*;

    static constexpr size_t AGGREGATE = size_t(Type::AGGREGATE);
    // Both allocators keep blocks up to this size apart from larger ones.
    static constexpr size_t SMALL_MAX = 1 << 20;

    enum Unit { BLOCKS, BYTES, REQUESTED_BYTES, UNITS };
    using Amounts = std::array<int64_t, UNITS>;

    // Since the last settling: the net change, its highest value, and what was allocated.
    struct Recent {
        Amounts change{}, highest{}, allocated{};
    };

    static size_t type_of(const Block &block) {
        return size_t(block.size() <= SMALL_MAX ? Type::SMALL_POOL : Type::LARGE_POOL);
    }

    static Amounts amounts_of(const Block &block) {
        return {1, int64_t(block.size()), int64_t(block.requested)};
    }

    void settle() {
        for (auto [field, unit] : {std::pair(&DeviceStats::allocation, BLOCKS),
                                   std::pair(&DeviceStats::active, BLOCKS),
                                   std::pair(&DeviceStats::allocated_bytes, BYTES),
                                   std::pair(&DeviceStats::active_bytes, BYTES),
                                   std::pair(&DeviceStats::requested_bytes, REQUESTED_BYTES)}) {
            recent[AGGREGATE].allocated[unit] = recent[size_t(Type::SMALL_POOL)].allocated[unit] +
                                                recent[size_t(Type::LARGE_POOL)].allocated[unit];
            for (size_t type = 0; type < recent.size(); type++) {
                auto &stat = (own.*field)[type];
                stat.peak = std::max(stat.peak, total(field, type) + recent[type].highest[unit]);
                stat.current += recent[type].change[unit];
                stat.allocated += recent[type].allocated[unit];
                stat.freed += recent[type].allocated[unit] - recent[type].change[unit];
            }
        }
        recent = {};
    }

    static void for_each(auto visit) {
        for (Field field : {&DeviceStats::allocation, &DeviceStats::active,
                            &DeviceStats::allocated_bytes, &DeviceStats::active_bytes,
                            &DeviceStats::requested_bytes, &DeviceStats::reserved_bytes})
            for (size_t type = 0; type < size_t(Type::NUM_TYPES); type++) visit(field, type);
    }

    int64_t total(Field field, size_t type) const {
        return (own.*field)[type].current + (native.*field)[type].current;
    }

    void add(Field field, Type type, int64_t amount) {
        add_to(field, AGGREGATE, amount);
        add_to(field, size_t(type), amount);
    }

    void add_to(Field field, size_t type, int64_t amount) {
        auto &stat = (own.*field)[type];
        stat.current += amount;
        if (amount < 0) {
            stat.freed -= amount;
        } else {
            stat.allocated += amount;
            stat.peak = std::max(stat.peak, total(field, type));
        }
    }

    std::array<Recent, size_t(Type::NUM_TYPES)> recent;
    DeviceStats own, native;
};

} // namespace tensalloc
