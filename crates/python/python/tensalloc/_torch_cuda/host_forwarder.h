// A host allocator that passes every call on to PyTorch's own. TORCH_MINOR is x in PyTorch 2.x.
#pragma once

#include <ATen/core/CachingHostAllocator.h>

#include "forwarder.h"

namespace tensalloc {

class HostForwarder : public at::HostAllocator {
  public:
    explicit HostForwarder(at::HostAllocator &native) : native(native) {}

    FORWARD(DataPtr, allocate, (size_t size), (size))
    FORWARD(void, copy_data, (void *to, const void *from, size_t size) const, (to, from, size))
    FORWARD(bool, record_event, (void *pointer, void *context, c10::Stream stream),
            (pointer, context, stream))
    FORWARD(void, empty_cache, (), ())
    FORWARD(at::HostStats, get_stats, (), ())
    FORWARD(void, reset_accumulated_stats, (), ())
    FORWARD(void, reset_peak_stats, (), ())

#if TORCH_MINOR >= 11
    using Filter = std::function<bool(c10::Stream)>;
    FORWARD(void, begin_allocate_to_pool, (MempoolId_t pool, Filter filter), (pool, filter))
    FORWARD(void, end_allocate_to_pool, (MempoolId_t pool), (pool))
    FORWARD(void, release_pool, (MempoolId_t pool), (pool))
#endif
#if TORCH_MINOR >= 14
    FORWARD(void, record_history,
            (bool on, CreateContextFn recorder, size_t most, RecordContext when, bool clear),
            (on, recorder, most, when, clear))
    FORWARD(bool, is_history_enabled, () const, ())
    FORWARD(std::vector<at::HostSegmentInfo>, get_segments, (), ())
    FORWARD(std::vector<TraceEntry>, get_traces, (), ())
    FORWARD(void, record_external_register, (void *pointer, size_t size), (pointer, size))
    FORWARD(void, record_external_unregister, (void *pointer), (pointer))
#endif
#if TORCH_MINOR >= 16
    FORWARD(void, create_pool, (MempoolId_t pool), (pool))
    FORWARD(void, begin_allocate_current_thread_to_pool, (MempoolId_t pool), (pool))
    FORWARD(void, end_allocate_current_thread_to_pool, (MempoolId_t pool), (pool))
    FORWARD(int, get_pool_use_count, (MempoolId_t pool), (pool))
    FORWARD(bool, retain_pool, (MempoolId_t pool), (pool))
    FORWARD(bool, is_host_mem_pool, (MempoolId_t pool), (pool))
#endif

  protected:
    at::HostAllocator &native;
};

} // namespace tensalloc
