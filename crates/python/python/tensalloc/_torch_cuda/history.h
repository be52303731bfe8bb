// One device's pool as PyTorch's snapshots show it: its segments, and the events that led to them.
#pragma once

#include <algorithm>
#include <chrono>
#include <deque>
#include <iterator>
#include <set>
#include <unordered_map>

#include "forwarder.h"
#include "pools.h"

namespace tensalloc {

// Where a call came from. It is gathered before any lock is taken, since the stack needs the GIL.
struct Origin {
    std::shared_ptr<c10::GatheredContext> stack;
    string compile_context, metadata;
};

// What `torch.cuda.memory._record_memory_history` asked for.
struct Recording {
    bool is_on = false;
    size_t most_entries = 1;
    RecordContext when = RecordContext::NEVER;
    std::set<TraceEntry::Action> skipped;
};

class History {
  public:
    explicit History(DeviceIndex device) : device(device) {}

    void configure(const Recording &wanted, bool clear) {
        recording = wanted;
        if (clear || !recording.is_on) entries.clear();
        // A free that is not seen would leave its stack to the next block at that address.
        if (!recording.is_on) stacks.clear();
        mapped = recording.is_on ? mapped_ranges() : Ranges();
    }

    void attach(AllocatorTraceTracker tracker) { trackers.push_back(std::move(tracker)); }

    void allocated(const void *pointer, const Block &block, const Origin &origin) {
        if (origin.stack) stacks[pointer] = origin.stack;
        add(TraceEntry::ALLOC, size_t(pointer), block.requested, block.stream, origin);
    }

    // The block's stream may reuse it at once, so its free is complete too.
    void freed(const void *pointer, const Block &block, Origin origin) {
        if (auto made = stacks.extract(pointer); made && !origin.stack)
            origin.stack = made.mapped();
        add(TraceEntry::FREE_REQUESTED, size_t(pointer), block.requested, block.stream, origin);
        add(TraceEntry::FREE_COMPLETED, size_t(pointer), block.requested, block.stream, origin);
    }

    // Enters what the pool has mapped and unmapped since the last call.
    void remapped(void *stream, const Origin &origin) {
        if (!recording.is_on) return;
        const Ranges before = std::exchange(mapped, mapped_ranges());
        for (auto [start, end] : without(before, mapped))
            add(TraceEntry::SEGMENT_UNMAP, start, end - start, stream, origin);
        for (auto [start, end] : without(mapped, before))
            add(TraceEntry::SEGMENT_MAP, start, end - start, stream, origin);
    }

    void add(TraceEntry::Action action, size_t address, size_t size, void *stream,
             const Origin &origin) {
        using namespace std::chrono;
        TraceEntry entry(action, device, address, size, cudaStream_t(stream), {0, 0}, 0,
                         recording.when >= RecordContext::ALLOC ? origin.stack : nullptr,
                         origin.compile_context);
#if TORCH_MINOR >= 10
        entry.user_metadata_ = origin.metadata;
#endif
        entry.time_.t_ =
            duration_cast<microseconds>(system_clock::now().time_since_epoch()).count();
        for (const auto &tracker : trackers) tracker(entry);
        if (!recording.is_on || recording.skipped.contains(action)) return;
        entries.push_back(std::move(entry));
        if (entries.size() > recording.most_entries) entries.pop_front();
    }

    std::shared_ptr<c10::GatheredContext> stack_of(const void *pointer) const {
        const auto found = stacks.find(pointer);
        return found == stacks.end() ? nullptr : found->second;
    }

    // Adds the pool's events to those of PyTorch's own allocator, which end with the snapshot's.
    void merge_into(std::vector<TraceEntry> &trace) const {
        // Each allocator has a clock of its own, so this order is imposed.
        const bool is_marked = !trace.empty() && trace.back().action_ == TraceEntry::SNAPSHOT;
        std::vector<TraceEntry> all;
        std::merge(trace.begin(), trace.end() - is_marked, entries.begin(), entries.end(),
                   std::back_inserter(all),
                   [](auto &a, auto &b) { return a.time_.t_ < b.time_.t_; });
        if (is_marked) all.push_back(trace.back());
        trace.assign(all.end() - std::min(all.size(), recording.most_entries), all.end());
    }

    // A segment here may serve several streams. It shows that of its last live block.
    void append_segments(std::vector<SegmentInfo> &segments) const {
        for (const Piece &piece : pieces()) {
            if (piece.starts_segment) {
                SegmentInfo &segment = segments.emplace_back();
                segment.device = device;
                segment.address = piece.address;
                segment.is_large = piece.is_large;
                segment.is_expandable = true;
            }
            SegmentInfo &segment = segments.back();
            BlockInfo &info = segment.blocks.emplace_back();
            segment.total_size += info.size = piece.size;
            if (!piece.is_live) continue;
            // A block that was not asked for by pointer is a tensalloc.Storage's.
            const auto *pointer = reinterpret_cast<const void *>(piece.address);
            Block block{device, piece.size, segment.stream};
            pools->find(pointer, &block);
            info.allocated = info.active = true;
            info.context_when_allocated = stack_of(pointer);
            segment.stream = cudaStream_t(block.stream);
            segment.requested_size += info.requested_size = block.requested;
            segment.allocated_size += piece.size;
            segment.active_size += piece.size;
        }
    }

  private:
    // Starts and ends, in order and apart.
    using Ranges = std::vector<std::pair<uint64_t, uint64_t>>;

    std::vector<Piece> pieces() const {
        std::vector<Piece> all;
        pools->visit_pieces(device, &all, [](void *all, const Piece *piece) noexcept {
            static_cast<std::vector<Piece> *>(all)->push_back(*piece);
        });
        return all;
    }

    Ranges mapped_ranges() const {
        Ranges ranges;
        for (const Piece &piece : pieces()) {
            if (piece.starts_segment) ranges.emplace_back(piece.address, piece.address);
            ranges.back().second += piece.size;
        }
        return ranges;
    }

    static Ranges without(const Ranges &whole, const Ranges &cuts) {
        Ranges left;
        for (auto [start, end] : whole) {
            auto cut = std::partition_point(cuts.begin(), cuts.end(),
                                            [from = start](auto &it) { return it.second <= from; });
            for (; cut != cuts.end() && cut->first < end; start = cut++->second)
                if (start < cut->first) left.emplace_back(start, cut->first);
            if (start < end) left.emplace_back(start, end);
        }
        return left;
    }

    DeviceIndex device;
    Recording recording;
    std::deque<TraceEntry> entries;
    std::unordered_map<const void *, std::shared_ptr<c10::GatheredContext>> stacks;
    std::vector<AllocatorTraceTracker> trackers;
    Ranges mapped;
};

} // namespace tensalloc
