// An allocator that passes every call on to PyTorch's own. TORCH_MINOR is x in PyTorch 2.x.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

namespace tensalloc {

using namespace c10::cuda::CUDACachingAllocator;
using c10::DataPtr;
using c10::DeviceIndex;
using c10::cuda::CUDAStream;
using std::string;
#if TORCH_MINOR >= 9
using c10::MempoolId_t;
#else
using c10::cuda::MempoolId_t;
#endif

// The trailing parameters that later versions added.
#if TORCH_MINOR >= 11
#define SINCE_11(...) , __VA_ARGS__
#else
#define SINCE_11(...)
#endif

#define FORWARD(result, name, parameters, arguments)                                               \
    result name parameters override { return native.name arguments; }

class Forwarder : public CUDAAllocator {
  public:
    explicit Forwarder(CUDAAllocator &native) : native(native) {}

    using Annotation = std::vector<std::pair<string, string>>;
    using Filter = std::function<bool(cudaStream_t)>;
    using State = std::shared_ptr<AllocatorState>;

    FORWARD(string, name, (), ())
    FORWARD(void, init, (int count), (count))
    FORWARD(bool, initialized, (), ())
    FORWARD(void, enable, (bool on), (on))
    FORWARD(bool, isEnabled, () const, ())

    FORWARD(DataPtr, allocate, (size_t size), (size))
    FORWARD(void *, raw_alloc, (size_t size), (size))
    FORWARD(void *, raw_alloc_with_stream, (size_t size, cudaStream_t stream), (size, stream))
    FORWARD(void, raw_delete, (void *pointer), (pointer))
    FORWARD(c10::DeleterFnPtr, raw_deleter, () const, ())
    FORWARD(void, recordStream, (const DataPtr &data, CUDAStream stream), (data, stream))
    FORWARD(void *, getBaseAllocation, (void *pointer, size_t *size), (pointer, size))
    FORWARD(void, emptyCache, (MempoolId_t pool), (pool))
    FORWARD(void, cacheInfo, (DeviceIndex device, size_t *largest), (device, largest))
    FORWARD(double, getMemoryFraction, (DeviceIndex device), (device))
    FORWARD(void, setMemoryFraction, (double fraction, DeviceIndex device), (fraction, device))

    FORWARD(void, copy_data, (void *to, const void *from, size_t size) const, (to, from, size))
    FORWARD(void, enablePeerAccess, (DeviceIndex device, DeviceIndex peer), (device, peer))
    FORWARD(cudaError_t, memcpyAsync,
            (void *to, int to_device, const void *from, int from_device, size_t size,
             cudaStream_t stream, bool are_peers),
            (to, to_device, from, from_device, size, stream, are_peers))
    FORWARD(ShareableHandle, shareIpcHandle, (void *pointer), (pointer))
    FORWARD(std::shared_ptr<void>, getIpcDevPtr, (string handle), (handle))

    FORWARD(DeviceStats, getDeviceStats, (DeviceIndex device), (device))
    FORWARD(void, resetAccumulatedStats, (DeviceIndex device), (device))
    FORWARD(void, resetPeakStats, (DeviceIndex device), (device))
    FORWARD(SnapshotInfo, snapshot, (MempoolId_t pool SINCE_11(bool traces)),
            (pool SINCE_11(traces)))
    FORWARD(bool, isHistoryEnabled, (), ())
    FORWARD(void, recordHistory,
            (bool on, CreateContextFn recorder, size_t most, RecordContext when,
             bool clear SINCE_11(const std::vector<string> &skipped)),
            (on, recorder, most, when, clear SINCE_11(skipped)))
    FORWARD(void, recordAnnotation, (const Annotation &annotation), (annotation))
    FORWARD(void, pushCompileContext, (string & context), (context))
    FORWARD(void, popCompileContext, (), ())
    FORWARD(void, attachOutOfMemoryObserver, (OutOfMemoryObserver observer), (observer))
    FORWARD(void, attachAllocatorTraceTracker, (AllocatorTraceTracker tracker), (tracker))

    FORWARD(void, beginAllocateToPool, (DeviceIndex device, MempoolId_t pool, Filter filter),
            (device, pool, filter))
    FORWARD(void, endAllocateToPool, (DeviceIndex device, MempoolId_t pool), (device, pool))
    FORWARD(void, releasePool, (DeviceIndex device, MempoolId_t pool), (device, pool))
    FORWARD(int, getPoolUseCount, (DeviceIndex device, MempoolId_t pool), (device, pool))
    FORWARD(void, setUseOnOOM, (DeviceIndex device, MempoolId_t pool SINCE_11(bool on)),
            (device, pool SINCE_11(on)))
    FORWARD(bool, checkPoolLiveAllocations,
            (DeviceIndex device, MempoolId_t pool, const std::unordered_set<void *> &live),
            (device, pool, live))
    FORWARD(State, getCheckpointState, (DeviceIndex device, MempoolId_t pool), (device, pool))
    FORWARD(CheckpointDelta, setCheckpointPoolState, (DeviceIndex device, State state),
            (device, state))

#if TORCH_MINOR >= 10
    FORWARD(std::vector<StreamSegmentSize>, getExpandableSegmentSizes, (DeviceIndex device),
            (device))
    FORWARD(void, setNoSplit, (DeviceIndex device, MempoolId_t pool), (device, pool))
    FORWARD(void, setUserMetadata, (const string &metadata), (metadata))
    FORWARD(string, getUserMetadata, (), ())
#endif
#if TORCH_MINOR >= 11
    using PoolSource = std::shared_ptr<CUDAAllocator>;
#else
    using PoolSource = CUDAAllocator *;
#endif
    FORWARD(void, createOrIncrefPool, (DeviceIndex device, MempoolId_t pool, PoolSource source),
            (device, pool, source))
#if TORCH_MINOR >= 12
    FORWARD(std::shared_ptr<c10::GatheredContext>, getContextForPointer, (const void *pointer),
            (pointer))
    FORWARD(void, attachOomRejectionObserver, (OomRejectionObserver observer), (observer))
#endif
#if TORCH_MINOR >= 13
    FORWARD(void, markCaptureBegin, (DeviceIndex device), (device))
    FORWARD(void, markCaptureEnd, (DeviceIndex device), (device))
    FORWARD(DataPtr, allocateWithAddress, (size_t size, void *address), (size, address))
#endif
#if TORCH_MINOR >= 14
    FORWARD(bool, supportsUserMetadata, (), ())
    FORWARD(void, annotateMemory, (const void *pointer, const string &metadata),
            (pointer, metadata))
#endif
#if TORCH_MINOR >= 16
    using Ranges = std::vector<std::pair<size_t, size_t>>;
    FORWARD(bool, isCaptureContext, (DeviceIndex device), (device))
    FORWARD(std::optional<c10::AllocationStreamInfo>, allocation_stream_info,
            (const void *pointer) const, (pointer))
    FORWARD(void, restoreExpandableSegment,
            (DeviceIndex device, cudaStream_t stream, MempoolId_t pool, bool is_small,
             size_t address, size_t reserved, size_t unit, Expandable_Segments_Handle_Type type,
             const Ranges &mapped),
            (device, stream, pool, is_small, address, reserved, unit, type, mapped))
#endif

  protected:
    CUDAAllocator &native;
};

} // namespace tensalloc
