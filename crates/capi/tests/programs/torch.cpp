// Calls the PyTorch hooks as PyTorch does, on the simulator. With WITH_TORCH, it has the real libc10.

#include <functional>
#include <stdexcept>
#include <thread>
#include <vector>

#include <sys/wait.h>
#include <unistd.h>

#include "simulator.h"

#ifdef WITH_TORCH
#include <ATen/dlpack.h>
#include <c10/util/Exception.h>
using OutOfMemory = c10::OutOfMemoryError;
static_assert(sizeof(OutOfMemory) <= 512, "the room for the exception should keep a margin");
#else
using OutOfMemory = std::runtime_error;
#endif

static const std::function<void *(size_t, int, void *)> alloc = tensalloc_torch_alloc;
static const std::function<void(void *, size_t, int, void *)> release = tensalloc_torch_free;
static const std::function<void(void *, void *)> record_stream = tensalloc_torch_record_stream;

template <class Exception>
static bool throws(const char *start, size_t size, int device, void *stream = nullptr) {
    try {
        alloc(size, device, stream);
    } catch (const Exception &error) {
        return strstr(error.what(), start) == error.what();
    }
    return false;
}

static void a_new_thread_needs_no_context() {
    void *block = nullptr;
    std::thread([&] {
        CHECK(alloc(0, 0, nullptr) == nullptr);
        block = alloc(MIB, 0, nullptr);
        void *context;
        CHECK(!cuCtxGetCurrent(&context) && !context);
    }).join();
    CHECK(block && stats_of(GPU).live == MIB);
    std::thread([&] { release(block, MIB, 0, nullptr); }).join();
    release(nullptr, 0, 0, nullptr);
}

static void a_recorded_stream_delays_reuse() {
    void *own = new_stream(), *other = new_stream();
    record_stream(&own, other);
    for (int round = 0; round < 50; round++) {
        void *block = alloc(8 * MIB, 0, own);
        write_on(own, block, 8 * MIB, 1);
        CHECK(!cuStreamSynchronize(own));
        write_on(other, block, 8 * MIB, 2);
        record_stream(block, other);
        release(block, 8 * MIB, 0, own);
    }
}

// Each has a stream that no other is ordered with, though half of them call theirs by one handle.
static void threads_share_the_pool() {
    std::vector<std::thread> threads;
    for (size_t index = 0; index < 4; index++) {
        threads.emplace_back([index] {
            use_device(0);
            void *stream = index % 2 ? PER_THREAD_STREAM : new_stream();
            for (size_t round = 0; round < 200; round++) {
                size_t size = size_t(1000) << (round + index) % 15;
                void *block = alloc(size, 0, stream);
                write_on(stream, block, size, 1);
                release(block, size, 0, stream);
            }
        });
    }
    for (auto &thread : threads) thread.join();
}

// As torch.cuda.graph does: in the global mode, with frees during the capture, keeping only the
// executable graph.
static void a_graph_keeps_the_blocks_of_its_capture() {
    const size_t size = 40 * MIB;
    void *stream = new_stream(), *other = new_stream(), *graph, *executable;
    OK(tensalloc_trim(GPU, nullptr));
    void *older = alloc(MIB, 0, stream), *outside = alloc(MIB, 0, other), *output = nullptr;
    write_on(other, outside, MIB, 1);

    CHECK(!cuStreamBeginCapture_v2(stream, 0));
    CHECK(alloc(0, 0, stream) == nullptr);
    for (unsigned char layer = 1; layer <= 4; layer++) {
        void *input = output;
        output = alloc(size, 0, stream);
        write_on(stream, output, size, layer);
        release(input, size, 0, stream);
    }
    release(older, MIB, 0, stream);
    std::thread([&] { release(outside, MIB, 0, other); }).join();
    CHECK(throws<OutOfMemory>("CUDA out of memory. ", 4096 * MIB, 0, stream));
    CHECK(!cuStreamEndCapture(stream, &graph));
    CHECK(!cuGraphInstantiateWithFlags(&executable, graph, 0) && !cuGraphDestroy(graph));

    for (int round = 0; round < 3; round++) {
        CHECK(!cuGraphLaunch(executable, stream));
        void *block = alloc(size, 0, other);
        cudasim_expect_private((uintptr_t)block, size);
        write_on(other, block, size, 9);
        release(block, size, 0, other);
        OK(tensalloc_trim(GPU, nullptr));
        CHECK(holds(output, 4));
    }
    release(output, size, 0, stream);
    CHECK(!cuGraphLaunch(executable, stream) && !cuGraphExecDestroy(executable));
    CHECK(!cuCtxSynchronize());
    OK(tensalloc_trim(GPU, nullptr));
    CHECK(stats_of(GPU).resident == 0);
}

static void failures_throw() {
    for (int round = 0; round < 3; round++) {
        CHECK(throws<OutOfMemory>("CUDA out of memory. ", 4096 * MIB, 0));
        CHECK(throws<std::runtime_error>("tensalloc: ", MIB, 5));
    }
}

static void a_second_gpu_reaches_the_first() {
    void *first = alloc(MIB, 0, nullptr), *second = alloc(MIB, 1, nullptr);
    CHECK(!cuCtxSynchronize());
    use_device(1);
    CHECK(!cuCtxSynchronize());
    write_on(nullptr, first, MIB, 1);
    CHECK(!cuCtxSynchronize());
    use_device(0);
    write_on(nullptr, second, MIB, 1);
    CHECK(!cuCtxSynchronize());
    release(first, MIB, 0, nullptr);
    release(second, MIB, 1, nullptr);
}

// As a DataLoader's worker does with the tensors that it inherits.
static void a_forked_child_frees_in_silence() {
    void *block = alloc(MIB, 0, nullptr);
    if (fork() == 0) {
        release(block, MIB, 0, nullptr);
        _exit(throws<std::runtime_error>("tensalloc: ", 512 * MIB, 0) ? 0 : 1);
    }
    int status;
    CHECK(wait(&status) > 0 && status == 0);
    release(block, MIB, 0, nullptr);
}

#ifdef WITH_TORCH
static void the_header_fits_dlpacks_own() {
    const int64_t shape[] = {2, 3};
    tensalloc_storage *storage;
    DLManagedTensorVersioned *managed;
    OK(tensalloc_storage_new(TENSALLOC_CUDA(1), nullptr, 24, 0, 0, &storage));
    OK(tensalloc_storage_to_dlpack(storage, kDLFloat, 32, 2, shape, nullptr, 0, &managed));
    const DLTensor &tensor = managed->dl_tensor;
    CHECK(managed->version.major == DLPACK_MAJOR_VERSION && tensor.strides[0] == 3);
    CHECK(tensor.device.device_type == kDLCUDA && tensor.device.device_id == 1);
    tensalloc_storage_release(storage);
    managed->deleter(managed);
}
#endif

// Freed after the driver has shut down, as a global tensor is.
static struct Global {
    void *block;
    ~Global() { release(block, MIB, 0, nullptr); }
} global;

int main() {
    a_new_thread_needs_no_context();
    use_device(0);
    a_recorded_stream_delays_reuse();
    threads_share_the_pool();
    a_graph_keeps_the_blocks_of_its_capture();
    failures_throw();
    a_second_gpu_reaches_the_first();
    a_forked_child_frees_in_silence();
#ifdef WITH_TORCH
    the_header_fits_dlpacks_own();
#endif
    CHECK(stats_of(GPU).live == 0);
    global.block = alloc(MIB, 0, nullptr);
}
