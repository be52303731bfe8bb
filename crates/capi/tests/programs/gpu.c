/* Pools, storages on a GPU, and Lite's and CuPy's hooks, on the simulator. */

#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "simulator.h"

static void *pool_alloc(void *stream, size_t size) {
    void *block;
    OK(tensalloc_pool_alloc(GPU, stream, size, &block));
    return block;
}

static void blocks_are_reused_in_stream_order(void) {
    void *own = new_stream(), *other = new_stream();
    CHECK(pool_alloc(own, 0) == NULL);
    OK(tensalloc_pool_free(NULL));
    void *block = pool_alloc(own, 8 * MIB);
    CHECK((uintptr_t)block % 512 == 0 && stats_of(GPU).live == 8 * MIB);
    OK(tensalloc_pool_free(block));
    FAILS(tensalloc_pool_free(block), INVALID_ARGUMENT, "not a live block");

    /* Were the other stream's write forgotten, the next round's would race with it. */
    for (int round = 0; round < 50; round++) {
        block = pool_alloc(own, 8 * MIB);
        write_on(own, block, 8 * MIB, 1);
        CHECK(!cuStreamSynchronize(own));
        OK(tensalloc_pool_record_stream(block, other));
        write_on(other, block, 8 * MIB, 2);
        OK(tensalloc_pool_free(block));
    }
    size_t released, resident = stats_of(GPU).resident;
    OK(tensalloc_trim(GPU, &released));
    CHECK(released == resident && released >= 8 * MIB && stats_of(GPU).resident == 0);
}

static void failures_are_told_apart(void) {
    void *block;
    OK(tensalloc_set_limit(GPU, 64 * MIB));
    FAILS(tensalloc_pool_alloc(GPU, NULL, 100 * MIB, &block), OUT_OF_MEMORY, "cuda:0");
    OK(tensalloc_set_limit(GPU, TENSALLOC_NO_LIMIT));
    FAILS(tensalloc_pool_alloc(GPU, NULL, SIZE_MAX / 4, &block), OUT_OF_MEMORY, "cuda:0");
    CHECK(tensalloc_pool_alloc(GPU, NULL, SIZE_MAX, &block) != TENSALLOC_OK && !block);
    CHECK(!cudasim_fail("calls=cuMemMap,cuMemAlloc* error=999"));
    FAILS(tensalloc_pool_alloc(GPU, NULL, 100 * MIB, &block), DRIVER_ERROR, "CUDA_ERROR_UNKNOWN");
    cudasim_fail(NULL);
    FAILS(tensalloc_set_limit(TENSALLOC_CUDA(2), MIB), NO_DEVICE, "2");
    OK(tensalloc_pool_free(pool_alloc(NULL, 100 * MIB)));
}

static void a_storage_goes_to_the_gpu_and_back(void) {
    void *own = new_stream(), *other = new_stream();
    char bytes[4096];
    tensalloc_storage *host, *device;
    OK(tensalloc_storage_foreign(TENSALLOC_HOST, NULL, bytes, sizeof bytes, 0, NULL, NULL, &host));
    OK(tensalloc_storage_new(GPU, own, sizeof bytes, 0, 0, &device));
    CHECK(info_of(device).device == GPU && info_of(device).stream == own);
    OK(tensalloc_storage_copy_from(host, device));
    CHECK(is_all(bytes, sizeof bytes, 0));

    write_on(own, tensalloc_storage_data(device), sizeof bytes, 8);
    OK(tensalloc_storage_record_use(device, other));
    write_on(other, tensalloc_storage_data(device), sizeof bytes, 9);
    OK(tensalloc_storage_copy_from(host, device));
    CHECK(is_all(bytes, sizeof bytes, 9));
    tensalloc_storage_release(host);
    tensalloc_storage_release(device);
}

/* Before anything else has made that GPU's pool. */
static void wrapped_memory_is_copied(void) {
    char bytes[64];
    uint64_t address;
    tensalloc_storage *host, *wrapped;
    CHECK(!cuMemAlloc_v2(&address, sizeof bytes));
    void *data = (void *)(uintptr_t)address;
    OK(tensalloc_storage_foreign(TENSALLOC_HOST, NULL, memset(bytes, 4, 64), 64, 0, NULL, NULL, &host));
    OK(tensalloc_storage_foreign(GPU, NULL, data, sizeof bytes, 0, NULL, NULL, &wrapped));
    OK(tensalloc_storage_copy_from(wrapped, host));
    CHECK(holds(data, 4));
    FAILS(tensalloc_storage_record_use(wrapped, new_stream()), UNSUPPORTED, "foreign");
    tensalloc_storage_release(host);
    tensalloc_storage_release(wrapped);
    CHECK(!cuMemFree_v2(address));
}

static void a_storage_grows_and_crosses_to_another_gpu(void) {
    void *own = new_stream();
    tensalloc_storage *first, *second;
    OK(tensalloc_storage_new(GPU, own, 0, 0, 0, &first));
    OK(tensalloc_storage_resize(first, 64));
    write_on(own, tensalloc_storage_data(first), 64, 6);
    OK(tensalloc_storage_resize(first, 3 * MIB));
    OK(tensalloc_storage_new(TENSALLOC_CUDA(1), NULL, 3 * MIB, 0, TENSALLOC_UNINITIALIZED, &second));
    OK(tensalloc_storage_copy_from(second, first));
    tensalloc_storage_release(first);
    use_device(1);
    char *data = tensalloc_storage_data(second);
    CHECK(holds(data, 6) && holds(data + 64, 0));
    use_device(0);
    tensalloc_storage_release(second);
    CHECK(stats_of(TENSALLOC_CUDA(1)).live == 0);
}

/* A new stream gets the handle of the last, whose work has yet to run. */
static void a_stream_is_destroyed_after_its_blocks(void) {
    for (int round = 0; round < 20; round++) {
        void *stream = new_stream(), *block = pool_alloc(stream, 4 * MIB);
        write_on(stream, block, 4 * MIB, 1);
        OK(tensalloc_pool_free(block));
        CHECK(!cuStreamDestroy_v2(stream));
    }
    OK(tensalloc_trim(GPU, NULL));
}

static void lite_uses_streams_that_it_never_names(void) {
    void *streams[] = {new_stream(), new_stream()};
    for (int round = 0; round < 20; round++) {
        /* The pool's next block is one that still has work queued. */
        void *block = pool_alloc(NULL, 4 * MIB);
        write_on(NULL, block, 4 * MIB, 1);
        OK(tensalloc_pool_free(block));
        CHECK((block = tensalloc_lite_alloc(1, 0, 4 * MIB, 256)));
        write_on(streams[round % 2], block, 4 * MIB, 2);
        tensalloc_lite_free(1, 0, block);
    }
    void *empty = tensalloc_lite_alloc(1, 0, 0, 0);
    CHECK(empty);
    tensalloc_lite_free(1, 0, empty);
    CHECK(!tensalloc_lite_alloc(1, 0, 100, 1024) && SAYS("aligned to 512"));
    CHECK(!tensalloc_lite_alloc(1, -2, 100, 64) && SAYS("ordinal"));
}

/* A model that names no GPU, as "gpux" does. */
static void lites_unnumbered_gpu_is_the_first(void) {
    void *block = tensalloc_lite_alloc(1, -1, MIB, 512);
    CHECK(block && stats_of(GPU).live == MIB);
    tensalloc_lite_free(1, -1, block);
    CHECK(stats_of(GPU).live == 0);
}

static void *write_on_this_threads_stream(void *block) {
    use_device(0);
    *(void **)block = pool_alloc(PER_THREAD_STREAM, 4 * MIB);
    write_on(PER_THREAD_STREAM, *(void **)block, 4 * MIB, 1);
    return NULL;
}

/* The handle names another stream on the thread that frees. */
static void a_block_outlives_its_threads_stream(void) {
    for (int round = 0; round < 10; round++) {
        void *block;
        pthread_t thread;
        CHECK(!pthread_create(&thread, NULL, write_on_this_threads_stream, &block));
        CHECK(!pthread_join(thread, NULL));
        OK(tensalloc_pool_free(block));
        write_on_this_threads_stream(&block);
        OK(tensalloc_pool_free(block));
    }
    OK(tensalloc_trim(GPU, NULL));
    CHECK(stats_of(GPU).resident == 0);
}

static void a_forked_child_may_only_free(void) {
    void *block = pool_alloc(NULL, MIB), *lites = tensalloc_lite_alloc(1, 0, MIB, 0), *refused;
    tensalloc_storage *storage;
    int status;
    OK(tensalloc_storage_new(GPU, new_stream(), MIB, 0, 0, &storage));
    pid_t child = fork();
    OK(tensalloc_pool_free(block));
    tensalloc_lite_free(1, 0, lites);
    tensalloc_storage_release(storage);
    if (child == 0) {
        FAILS(tensalloc_pool_alloc(GPU, NULL, MIB, &refused), DRIVER_ERROR, "fork");
        FAILS(tensalloc_storage_new(GPU, NULL, MIB, 0, 0, &storage), DRIVER_ERROR, "fork");
        FAILS(tensalloc_set_limit(GPU, MIB), DRIVER_ERROR, "fork");
        FAILS(tensalloc_trim(GPU, NULL), DRIVER_ERROR, "fork");
        tensalloc_stats stats;
        FAILS(tensalloc_get_stats(GPU, &stats, sizeof stats), DRIVER_ERROR, "fork");
        OK(tensalloc_storage_new(TENSALLOC_HOST, NULL, MIB, 0, 0, &storage));
        _exit(0);
    }
    CHECK(wait(&status) == child && status == 0);
}

static void cupy_passes_its_stream_as_the_parameter(void) {
    void *streams[] = {NULL, new_stream()};
    for (int round = 0; round < 20; round++) {
        void *stream = streams[round % 2], *block = tensalloc_cupy_alloc(stream, 4 * MIB, 0);
        CHECK(block && stats_of(GPU).live == 4 * MIB);
        write_on(stream, block, 4 * MIB, 1);
        tensalloc_cupy_free(stream, block, 0);
    }
    CHECK(!tensalloc_cupy_alloc(NULL, 4096 * MIB, 0) && SAYS("out of memory"));
}

static void a_region_is_paused_and_resumed(void) {
    OK(tensalloc_trim(GPU, NULL));
    OK(tensalloc_set_region("weights"));
    if (strstr(getenv("CUDA_SIM"), "vmm=0")) {
        void *refused;
        FAILS(tensalloc_pool_alloc(GPU, NULL, MIB, &refused), UNSUPPORTED, "virtual memory");
        return;
    }
    void *tagged = pool_alloc(new_stream(), 64 * MIB), *hooked = tensalloc_cupy_alloc(NULL, MIB, 0);
    OK(tensalloc_set_region(NULL));
    void *plain = pool_alloc(NULL, 8 * MIB);
    write_on(NULL, tagged, 64 * MIB, 3);

    FAILS(tensalloc_pause("weigths", 0), INVALID_ARGUMENT, "no region has the tag");
    FAILS(tensalloc_pause("weights", 2), INVALID_ARGUMENT, "flags");
    FAILS(tensalloc_resume(NULL), INVALID_ARGUMENT, "NULL");
    OK(tensalloc_pause("weights", TENSALLOC_KEEP_CONTENTS));
    CHECK(stats_of(GPU).live == 8 * MIB && stats_of(GPU).resident < 16 * MIB);
    tensalloc_cupy_free(NULL, hooked, 0);
    OK(tensalloc_set_limit(GPU, 70 * MIB));
    FAILS(tensalloc_resume("weights"), OUT_OF_MEMORY, "cuda:0");
    OK(tensalloc_pool_free(plain));
    OK(tensalloc_resume("weights"));
    CHECK(holds(tagged, 3) && stats_of(GPU).live == 64 * MIB);
    OK(tensalloc_pool_free(tagged));
    OK(tensalloc_set_limit(GPU, TENSALLOC_NO_LIMIT));
}

int main(void) {
    use_device(0);
    wrapped_memory_is_copied();
    blocks_are_reused_in_stream_order();
    failures_are_told_apart();
    a_storage_goes_to_the_gpu_and_back();
    a_storage_grows_and_crosses_to_another_gpu();
    a_stream_is_destroyed_after_its_blocks();
    lite_uses_streams_that_it_never_names();
    lites_unnumbered_gpu_is_the_first();
    a_block_outlives_its_threads_stream();
    a_forked_child_may_only_free();
    cupy_passes_its_stream_as_the_parameter();
    a_region_is_paused_and_resumed();
    CHECK(!cuCtxSynchronize() && stats_of(GPU).live == 0);
    return 0;
}
