/* tensalloc for C99 and C++11 programs that keep their own malloc. Link with -ltensalloc, or dlopen
 * it. SPDX-License-Identifier: MIT OR Apache-2.0
 *
 * - Any thread may call any function. Nothing needs initialising, and no CUDA context need be
 *   current. The CUDA driver is loaded by the first call that uses a GPU.
 * - dlopen works at any time. dlclose leaves the library in place, so blocks stay valid.
 * - A call that fails changes nothing, sets its result to NULL, and leaves a message for
 *   tensalloc_last_error. Only two of the PyTorch hooks throw.
 * - A `stream` is a CUstream or a cudaStream_t, or NULL for the legacy default stream. It must stay
 *   valid until the memory that was allocated or recorded on it is freed. The host ignores it.
 *   A storage on the per-thread default stream is for that thread alone.
 * - A stream's host callback may not call the driver, and so may not use or free GPU memory here.
 * - A forked child may use host memory. If its parent had used a GPU, its frees there do nothing and
 *   its other calls there fail.
 * - A deferred cancellation of the thread waits for the call, and for any deleter that it runs. The
 *   PyTorch hooks are the exception: like PyTorch's own allocator, they must not be cancelled.
 * - Later releases only add: functions, statuses, flags, and fields at the end of a struct. A call
 *   that fills a struct takes its size, writes exactly that much, and zeroes fields that it lacks.
 */

#ifndef TENSALLOC_H
#define TENSALLOC_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Version and errors ---- */

/** This header's release, as major * 1000000 + minor * 1000 + patch. */
#define TENSALLOC_VERSION 1000

/** The loaded library's release, in the same form. */
uint32_t tensalloc_version(void);

/** TENSALLOC_OK, or why a call failed. Take any value that you do not know as a failure. */
typedef int32_t tensalloc_status;

enum {
    TENSALLOC_OK = 0,
    /** The device, or the limit, has no room, even after the caches were emptied. */
    TENSALLOC_OUT_OF_MEMORY = 1,
    /** A NULL, a range, an alignment, a flag or a pointer that cannot be right. */
    TENSALLOC_INVALID_ARGUMENT = 2,
    /** The storage is shared, read-only or not resizable; or a recording is under way. */
    TENSALLOC_NOT_PERMITTED = 3,
    /** There is no CUDA driver, or no such GPU. */
    TENSALLOC_NO_DEVICE = 4,
    /** The device or the memory's owner cannot do this. */
    TENSALLOC_UNSUPPORTED = 5,
    /** A call to the driver failed. */
    TENSALLOC_DRIVER_ERROR = 6,
    /** A bug in tensalloc, or a count past 2^31 - 1. */
    TENSALLOC_INTERNAL_ERROR = 7,
    /** A trace could not be made or written. */
    TENSALLOC_FILE_ERROR = 8
};

/** Why this thread's last failed call failed, in UTF-8; "" if none has. The next failure on the
 * thread overwrites it. */
const char *tensalloc_last_error(void);

/* ---- Host memory ---- */

/** A block of `size` bytes, or NULL. `align` is a power of two, or 0 for 64. Size 0 gives a unique
 * block. */
void *tensalloc_alloc(size_t size, size_t align);

/** tensalloc_alloc, with every byte zero. */
void *tensalloc_alloc_zeroed(size_t size, size_t align);

/** Resizes `block`, which may be NULL, and keeps the bytes that fit. Size 0 does not free. After
 * NULL the old block is intact. */
void *tensalloc_realloc(void *block, size_t size, size_t align);

/** Frees a block from the three calls above. NULL is ignored. A pointer that is not the heap's, or
 * a double free that is detected, aborts with a message. */
void tensalloc_free(void *block);

/** How many bytes the live block can hold, all of which you may use. 0 for a pointer that is not
 * the heap's. */
size_t tensalloc_usable_size(const void *block);

/* ---- The host heap's settings. Each overrides the environment variable of the same name ---- */

enum {
    /** As far as the program has been seen to fill them. The default. */
    TENSALLOC_HUGE_PAGES_AUTO = 0,
    TENSALLOC_HUGE_PAGES_NEVER = 1,
    /** For everything but big zeroed blocks, which may be sparse. */
    TENSALLOC_HUGE_PAGES_ALWAYS = 2
};

/** Chooses when the heap asks for transparent huge pages, for the memory that it takes from now on. */
tensalloc_status tensalloc_set_huge_pages(int32_t when);

/** Unless `enabled` is 0, idle pages are moved under new blocks, and by tensalloc_realloc. */
tensalloc_status tensalloc_set_move_pages(int enabled);

/** Unless `enabled` is 0, a large heap has a thread that gives unused memory back. After 0 that
 * thread has gone, and it is for you to call tensalloc_trim. */
tensalloc_status tensalloc_set_reclaim(int enabled);

/** For tensalloc_set_decay_time: keeps unused memory until a trim or a shortage. */
#define TENSALLOC_DECAY_NEVER (-1)

/** Chooses the time within which unused memory goes back to the kernel. The default is 10000. It
 * takes effect within a second. */
tensalloc_status tensalloc_set_decay_time(int64_t milliseconds);

/* ---- Recording the host heap's calls, for `tensalloc report` and `tensalloc replay` ---- */

/** Starts writing a trace to `path`, and replaces any file there. A forked child writes its own, to
 * `path`.PID. */
tensalloc_status tensalloc_start_recording(const char *path);

/** Marks the start of a step, such as a batch, if a trace is being written. */
void tensalloc_step(void);

/** Ends the recording, if there is one, also one that TENSALLOC_RECORD started. A failure says that
 * it had ended early, as when the disk fills. Either way, another can now start. */
tensalloc_status tensalloc_stop_recording(void);

/* ---- Sampling: which lines hold the memory ---- */

/** Starts taking the stack of one allocation in every `interval` bytes, on average. 0 means 1 MiB.
 * It fails while sampling is on, but under `tensalloc profile` it succeeds and changes nothing. */
tensalloc_status tensalloc_start_sampling(size_t interval);

/** Writes the profile so far to `path`, for `tensalloc report` and `go tool pprof`, and replaces any
 * file there. It fails while sampling is off. */
tensalloc_status tensalloc_write_profile(const char *path);

/** Stops sampling, and discards the samples. */
void tensalloc_stop_sampling(void);

/* ---- Devices, and what they hold ---- */

/** TENSALLOC_HOST or TENSALLOC_CUDA(ordinal), never a bare ordinal. */
typedef int32_t tensalloc_device;

/** Main memory, which Python and traces call "cpu". */
#define TENSALLOC_HOST 0
/** The GPU with this ordinal. */
#define TENSALLOC_CUDA(ordinal) (0x10000 + (ordinal))

/** What the heap or a GPU's pool holds, in bytes. */
typedef struct tensalloc_stats {
    /** In blocks that are not freed, at their rounded sizes. */
    size_t live;
    /** Free, and kept for reuse: `resident` less `live`. */
    size_t cached;
    /** Taken from the kernel or the driver. A limit caps this. */
    size_t resident;
    /** The most that `resident` has been. */
    size_t peak;
    /** The times that the host's heap has given pages back to the kernel, and the bytes in them. For
     * a GPU these and the next two are 0. */
    size_t purges, purged;
    /** The times that it has moved pages to another address, and the bytes in them. */
    size_t moves, moved;
} tensalloc_stats;

/** Fills `stats`, whose size is `stats_size`. A GPU that has not been used holds nothing. */
tensalloc_status tensalloc_get_stats(tensalloc_device device, tensalloc_stats *stats,
                                     size_t stats_size);

/** Makes `peak` what is resident now. Unsupported for a GPU. */
tensalloc_status tensalloc_reset_peak(tensalloc_device device);

/** What one thread has done with host memory, in usable bytes. */
typedef struct tensalloc_thread_stats {
    /** In the blocks that it has allocated. Resizing frees the old block and allocates the new. */
    uint64_t allocated;
    /** In the blocks that it has freed, whichever thread allocated them. */
    uint64_t freed;
} tensalloc_thread_stats;

/** Fills `stats`, whose size is `stats_size`, for the calling thread. Its first call starts the
 * counting and gives zeros. From then on its calls for small blocks take a few times as long. */
tensalloc_status tensalloc_get_thread_stats(tensalloc_thread_stats *stats, size_t stats_size);

/** Gives cached memory back, and says how many bytes unless `released` is NULL. On a GPU it waits
 * for work on freed blocks, or for all work, as cudaFree does. */
tensalloc_status tensalloc_trim(tensalloc_device device, size_t *released);

/** For tensalloc_set_limit: lifts the cap. */
#define TENSALLOC_NO_LIMIT SIZE_MAX

/** Caps the device's resident bytes. A cap below what is live takes nothing away. */
tensalloc_status tensalloc_set_limit(tensalloc_device device, size_t bytes);

/* ---- GPU memory: one stream-ordered pool for each GPU ---- */

/** A block of `size` bytes, aligned to 512, for work queued on `stream` from now on. Size 0 gives
 * NULL. Any thread may free it, even if `stream` is a per-thread default stream. A block that is
 * allocated during a capture stays reserved until the graph and its executable copies are destroyed. */
tensalloc_status tensalloc_pool_alloc(tensalloc_device device, void *stream, size_t size,
                                      void **block);

/** Frees `block` without waiting. Its own stream may reuse it after the work now on the recorded
 * streams. Another gets it only after a trim or a shortage has waited for the whole GPU, so a stream
 * that was not recorded may be using it if its own stream waits for that one. NULL is ignored. */
tensalloc_status tensalloc_pool_free(void *block);

/** Notes that `stream` uses `block` too. This only delays reuse: making `stream` wait for the
 * block's own stream before the first use is up to you. A NULL stream is the default one of each GPU
 * in use. A NULL block is ignored. */
tensalloc_status tensalloc_pool_record_stream(void *block, void *stream);

/** Gives the GPU blocks that this thread allocates from now on, here or through a hook, the UTF-8
 * `tag`; NULL gives them none. Storages have none. A GPU has room for 16 tags. */
tensalloc_status tensalloc_set_region(const char *tag);

enum {
    /** For tensalloc_pause: keep the bytes in the host's memory. Without it they are lost. */
    TENSALLOC_KEEP_CONTENTS = 1
};

/** Waits for the GPUs, and gives them the memory of every block with this tag. Until it is resumed,
 * the blocks may be freed but not used, and allocating with the tag fails. After a failure, some of
 * the memory may be paused: call this again, or tensalloc_resume. */
tensalloc_status tensalloc_pause(const char *tag, uint32_t flags);

/** Puts memory behind the tag's blocks again, at the same addresses, so that graphs still run. What
 * does not fit stays paused, and loses nothing. */
tensalloc_status tensalloc_resume(const char *tag);

/* ---- Storages: counted memory on any device ---- */

/** One reference to a range of bytes. The memory goes with the last reference. Threads may share a
 * handle for the calls that take it as const. Ordering accesses to the bytes is up to you. */
typedef struct tensalloc_storage tensalloc_storage;

enum {
    /** For tensalloc_storage_new: do not zero the bytes. */
    TENSALLOC_UNINITIALIZED = 1,
    /** For tensalloc_storage_foreign, and in tensalloc_storage_info: do not write the bytes. */
    TENSALLOC_READ_ONLY = 2
};

/** `size` zero bytes, aligned to at least 64. `align` is a power of two, or 0. They are zeroed,
 * resized and freed on `stream`. */
tensalloc_status tensalloc_storage_new(tensalloc_device device, void *stream, size_t size,
                                       size_t align, uint32_t flags, tensalloc_storage **storage);

/** A storage for memory that something else owns, and that is ready on `stream`. `data` may be NULL
 * if `size` is 0. Unless it is NULL, `release(owner)` is called once, on the thread that drops the
 * last reference, and must not throw. If this call fails, the memory stays yours. */
tensalloc_status tensalloc_storage_foreign(tensalloc_device device, void *stream, void *data,
                                           size_t size, uint32_t flags,
                                           void (*release)(void *owner), void *owner,
                                           tensalloc_storage **storage);

/** Another reference to the same bytes. */
tensalloc_status tensalloc_storage_clone(const tensalloc_storage *storage,
                                         tensalloc_storage **clone);

/** A reference to `size` bytes from `offset`, which keeps all the memory alive. */
tensalloc_status tensalloc_storage_view(const tensalloc_storage *storage, size_t offset,
                                        size_t size, tensalloc_storage **view);

/** Drops the reference, and ends the handle. NULL is ignored. */
void tensalloc_storage_release(tensalloc_storage *storage);

/** The first byte, in its device's address space. NULL only if `storage` is. */
void *tensalloc_storage_data(const tensalloc_storage *storage);

/** What a storage is, at the time of asking. */
typedef struct tensalloc_storage_info {
    /** In bytes. */
    size_t size;
    /** Where a view starts in the whole memory. */
    size_t offset;
    /** The storages and DLPack tensors that share the memory, this one included. */
    size_t strong_count;
    /** The weak references to the memory. */
    size_t weak_count;
    /** The stream that it was made on. */
    void *stream;
    /** Where the bytes are. */
    tensalloc_device device;
    /** TENSALLOC_READ_ONLY, or 0. Ignore any flag that you do not know. */
    uint32_t flags;
} tensalloc_storage_info;

/** Fills `info`, whose size is `info_size`. */
tensalloc_status tensalloc_storage_get_info(const tensalloc_storage *storage,
                                            tensalloc_storage_info *info, size_t info_size);

/** Changes the size, keeping the bytes that fit and adding zeros. The address may change. It needs
 * the only reference, strong or weak, to the whole of a storage from tensalloc_storage_new. */
tensalloc_status tensalloc_storage_resize(tensalloc_storage *storage, size_t size);

/** Copies between storages of one size that do not overlap, on any devices. A copy to or from the
 * host is complete on return; another is queued on the stream of `to`. */
tensalloc_status tensalloc_storage_copy_from(const tensalloc_storage *to,
                                             const tensalloc_storage *from);

/** Call this before queueing work that uses the storage on another stream than its own. That work
 * then comes after the storage's earlier uses, and before the memory's reuse. Unsupported for
 * foreign GPU memory. */
tensalloc_status tensalloc_storage_record_use(const tensalloc_storage *storage, void *stream);

/** Refers to a storage without keeping its memory or its owner alive. */
typedef struct tensalloc_weak tensalloc_weak;

/** A weak reference to the same bytes. While it exists, the storage cannot be resized. */
tensalloc_status tensalloc_storage_downgrade(const tensalloc_storage *storage,
                                             tensalloc_weak **weak);

/** A new reference to the same bytes; or NULL, with TENSALLOC_OK, if they are gone. */
tensalloc_status tensalloc_weak_upgrade(const tensalloc_weak *weak, tensalloc_storage **storage);

/** Ends the handle. NULL is ignored. */
void tensalloc_weak_release(tensalloc_weak *weak);

/* ---- DLPack 1: tensors to and from frameworks, without a copy ---- */

struct DLManagedTensorVersioned;

/** Lends the storage as a tensor, which holds a reference until its deleter is called. `code` and
 * `bits` are a DLDataType's. `strides` count elements; NULL means row-major. The first element is
 * `offset` bytes in, and all must lie inside. Order the consumer's stream after the storage's. */
tensalloc_status tensalloc_storage_to_dlpack(const tensalloc_storage *storage, uint8_t code,
                                             uint8_t bits, size_t ndim, const int64_t *shape,
                                             const int64_t *strides, size_t offset,
                                             struct DLManagedTensorVersioned **tensor);

/** Takes over `tensor`, whose memory is ready on `stream`. The storage spans its lowest element to
 * its highest. Its deleter is called once: with the last reference, or at once if this fails. */
tensalloc_status tensalloc_storage_from_dlpack(struct DLManagedTensorVersioned *tensor,
                                               void *stream, tensalloc_storage **storage);

/* ---- Frameworks' hooks. Devices are bare ordinals, and failures also go to standard error ---- */

/* PyTorch's and CuPy's blocks are reused as tensalloc_pool_free says. They may outlive the stream that
 * they were allocated on, since their free does not call it. Once two GPUs have been used, each is
 * given access to the other's pool, because a framework's own peer access does not cover that. */

/** For MegEngine Lite's LITE_set_memory_allocator. `device_type` is 0 for the CPU and 1 for CUDA.
 * GPU -1 is GPU 0, as in Lite. Lite names no stream, so on a GPU these wait as cudaMalloc and
 * cudaFree do. On a GPU, `align` is at most 512, and `device_id` is taken as the CUDA ordinal,
 * whatever MegEngine's device map says. NULL on failure. */
void *tensalloc_lite_alloc(int device_type, int device_id, size_t size, size_t align);
void tensalloc_lite_free(int device_type, int device_id, void *block);

/** For PyTorch's CUDAPluggableAllocator and its set_record_stream_fn. PyTorch does not check for
 * NULL, so out of memory throws c10::OutOfMemoryError. Other failures to allocate or record throw
 * std::runtime_error, as that one does without PyTorch. Call these only from C++ that is linked to
 * libstdc++.so: without it they abort where they would throw. */
void *tensalloc_torch_alloc(size_t size, int device, void *stream);
void tensalloc_torch_free(void *block, size_t size, int device, void *stream);
void tensalloc_torch_record_stream(void *block, void *stream);

/** For CuPy's CFunctionAllocator, whose `param` is the stream that the arrays are used on. NULL on
 * failure. */
void *tensalloc_cupy_alloc(void *stream, size_t size, int device);
void tensalloc_cupy_free(void *stream, void *block, int device);

#ifdef __cplusplus
}
#endif

#endif
