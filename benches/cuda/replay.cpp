// Performs a trace's calls on whichever allocator PyTorch has. pytorch.py compiles and calls it.

#include <c10/cuda/CUDAGuard.h>

#include <chrono>
#include <vector>

// Each call is a slot, a size or 0 for a free, and the index of a stream. Stream 0 is the default
// one. With `writes`, each block is filled. Returns the nanoseconds that the last of `passes` took.
extern "C" __attribute__((visibility("default"))) double
replay(const int64_t (*calls)[3], size_t count, int streams, int passes, bool writes) {
    std::vector<c10::cuda::CUDAStream> all{c10::cuda::getDefaultCUDAStream()};
    while (int(all.size()) < streams) all.push_back(c10::cuda::getStreamFromPool());
    c10::Allocator *allocator = c10::GetAllocator(c10::kCUDA);
    const c10::cuda::CUDAStreamGuard restores(all[0]);
    std::vector<c10::DataPtr> blocks(count);
    std::chrono::duration<double, std::nano> time{};
    for (int64_t current = 0; passes-- > 0;) {
        const auto start = std::chrono::steady_clock::now();
        for (size_t index = 0; index < count; index++) {
            const auto [slot, size, stream] = calls[index];
            if (size == 0) {
                blocks[slot].clear();
                continue;
            }
            if (stream != current) c10::cuda::setCurrentCUDAStream(all[current = stream]);
            blocks[slot] = allocator->allocate(size);
            if (writes) C10_CUDA_CHECK(cudaMemsetAsync(blocks[slot].get(), 1, size, all[stream]));
        }
        time = std::chrono::steady_clock::now() - start;
    }
    return time.count();
}
