/* The few calls of the driver and of its simulator that the test programs make. The simulator
 * aborts at the first race or misuse, and runs work only when the host waits for it. */

#include "check.h"

#ifdef __cplusplus
extern "C" {
#endif
int cuInit(unsigned flags);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxSetCurrent(void *context);
int cuCtxSynchronize(void);
int cuStreamCreate(void **stream, unsigned flags);
int cuStreamSynchronize(void *stream);
int cuMemsetD8Async(uint64_t address, unsigned char byte, size_t size, void *stream);
int cuCtxGetCurrent(void **context);
int cuStreamDestroy_v2(void *stream);
int cuMemAlloc_v2(uint64_t *address, size_t size);
int cuMemFree_v2(uint64_t address);
int cuStreamBeginCapture_v2(void *stream, int mode);
int cuStreamEndCapture(void *stream, void **graph);
int cuGraphInstantiateWithFlags(void **executable, void *graph, unsigned long long flags);
int cuGraphLaunch(void *executable, void *stream);
int cuGraphDestroy(void *graph);
int cuGraphExecDestroy(void *executable);
int cudasim_fail(const char *rule);
int cudasim_peek(uint64_t address, void *out, size_t size);
void cudasim_expect_private(uint64_t address, size_t size);
#ifdef __cplusplus
}
#endif

#define GPU TENSALLOC_CUDA(0)
#define PER_THREAD_STREAM ((void *)2)

static inline void use_device(int ordinal) {
    void *context;
    CHECK(!cuInit(0) && !cuDevicePrimaryCtxRetain(&context, ordinal) && !cuCtxSetCurrent(context));
}

/* One that is not ordered with the legacy stream. */
static inline void *new_stream(void) {
    void *stream;
    CHECK(!cuStreamCreate(&stream, 1));
    return stream;
}

static inline void write_on(void *stream, void *block, size_t size, unsigned char byte) {
    CHECK(!cuMemsetD8Async((uintptr_t)block, byte, size, stream));
}

/* Whether the GPU's memory starts with `byte`, once its work is done. */
static inline int holds(void *block, unsigned char byte) {
    unsigned char bytes[64];
    CHECK(!cuCtxSynchronize() && !cudasim_peek((uintptr_t)block, bytes, sizeof bytes));
    return is_all(bytes, sizeof bytes, byte);
}
