// The library's one entry point. __init__.py compiles it against the PyTorch that is in use.

#include "allocator.h"
#include "host_allocator.h"

// Puts allocators in front of PyTorch's own: two that serve GPU and pinned tensors from the pools,
// or else one that only receives tensors from other processes. It makes no CUDA call, so workers
// may still be forked.
extern "C" __attribute__((visibility("default"))) void
tensalloc_install(const tensalloc::Pools *pools, bool serves, bool share_streams) noexcept {
    using namespace tensalloc;
    tensalloc::pools = pools;
    CUDAAllocator &native = *allocator.load();
    CUDAAllocator *ours = serves ? new Allocator(native, share_streams) : new Receiver(native);
    allocator.store(ours);
    // PyTorch registers its own at this priority.
    c10::SetAllocator(c10::kCUDA, ours, 1);
    if (serves)
        at::setHostAllocator(at::kCUDA, new HostAllocator(*at::getHostAllocator(at::kCUDA)), 1);
}
