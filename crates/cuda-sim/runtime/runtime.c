/* As much of the CUDA runtime as PyTorch needs, over the simulated driver. It is preloaded in
 * front of the real libcudart, which does not start on the simulator.
 *
 * Kernels do nothing. Fills and copies go to the simulator, which checks their order and keeps
 * their bytes; Tensor.zero_ and Tensor.copy_ make those. The two APIs number their errors and flags
 * alike. */

#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

enum { MOST_DEVICES = 16 };

static _Thread_local int current;
static CUcontext _Atomic primaries[MOST_DEVICES];

static CUcontext primary(int device) {
    CUcontext context = primaries[device];
    if (!context && !cuInit(0) && !cuDevicePrimaryCtxRetain(&context, device))
        primaries[device] = context;
    return context;
}

/* A runtime call that is one driver call in the current device's primary context. */
#define ON_DEVICE(name, parameters, call)                                                          \
    cudaError_t name parameters {                                                                  \
        CUcontext context = primary(current);                                                      \
        CUresult entered = context ? cuCtxSetCurrent(context) : CUDA_ERROR_NOT_INITIALIZED;        \
        return (cudaError_t)(entered ? entered : (call));                                          \
    }

/* One that needs no driver, and always succeeds. */
#define LOCAL(name, parameters, effect)                                                            \
    cudaError_t name parameters {                                                                  \
        effect;                                                                                    \
        return cudaSuccess;                                                                        \
    }

typedef cudaStream_t Stream;
typedef cudaEvent_t Event;
typedef CUdeviceptr Address;

/* ---- Devices ---- */

cudaError_t cudaGetDeviceCount(int *count) {
    CUresult started = cuInit(0);
    return (cudaError_t)(started ? started : cuDeviceGetCount(count));
}

cudaError_t cudaSetDevice(int device) {
    current = device;
    return (cudaError_t)cuCtxSetCurrent(primary(device));
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) {
    *flags = 0;
    *is_active = primaries[device] != NULL;
    return CUDA_SUCCESS;
}

static CUresult describe(struct cudaDeviceProp *properties, int device) {
    *properties = (struct cudaDeviceProp){
        .major = 9,
        .multiProcessorCount = 132,
        .warpSize = 32,
        .maxThreadsPerBlock = 1024,
        .maxThreadsPerMultiProcessor = 2048,
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {0x7fffffff, 0xffff, 0xffff},
        .sharedMemPerBlock = 48 << 10,
    };
    cuDeviceGetName(properties->name, sizeof properties->name, device);
    return cuDeviceTotalMem(&properties->totalGlobalMem, device);
}

LOCAL(cudaGetDevice, (int *device), *device = current)
LOCAL(cudaDriverGetVersion, (int *version), *version = CUDA_VERSION)
LOCAL(cudaRuntimeGetVersion, (int *version), *version = CUDA_VERSION)
LOCAL(cudaGetLastError, (void), )
LOCAL(cudaPeekAtLastError, (void), )
ON_DEVICE(cudaGetDeviceProperties, (struct cudaDeviceProp *properties, int device),
          describe(properties, device))
ON_DEVICE(cudaDeviceGetAttribute, (int *value, enum cudaDeviceAttr which, int device),
          cuDeviceGetAttribute(value, (int)which, device))
ON_DEVICE(cudaDeviceCanAccessPeer, (int *can, int device, int peer),
          cuDeviceCanAccessPeer(can, device, peer))
ON_DEVICE(cudaDeviceEnablePeerAccess, (int peer, unsigned flags),
          cuCtxEnablePeerAccess(primary(peer), flags))
ON_DEVICE(cudaDeviceSynchronize, (void), cuCtxSynchronize())

static CUresult unsupported(void) { return CUDA_ERROR_NOT_SUPPORTED; }

/* PyTorch looks many calls up at once, and fails unless it finds them all. */
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *result) {
    char second_version[256];
    snprintf(second_version, sizeof second_version, "%s_v2", name);
    *function = dlsym(RTLD_DEFAULT, second_version);
    if (!*function) *function = dlsym(RTLD_DEFAULT, name);
    if (!*function) *function = unsupported;
    if (result) *result = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

/* ---- Memory ---- */

/* On a card this waits for the device before it frees, and PyTorch's allocator depends on that. */
static CUresult wait_and_free(Address block) {
    Address other;
    if (!cuMemAlloc(&other, 1)) cuMemFree(other);
    else cuCtxSynchronize();
    return cuMemFree(block);
}

static CUresult copy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind,
                     Stream stream) {
    switch (kind) {
    case cudaMemcpyHostToDevice: return cuMemcpyHtoDAsync((Address)to, from, size, stream);
    case cudaMemcpyDeviceToHost: return cuMemcpyDtoHAsync(to, (Address)from, size, stream);
    default: return cuMemcpyDtoDAsync((Address)to, (Address)from, size, stream);
    }
}

/* It tells only pinned memory from the rest. */
static CUresult classify(struct cudaPointerAttributes *attributes, void *pointer) {
    Address on_device;
    memset(attributes, 0, sizeof *attributes);
    if (!cuMemHostGetDevicePointer(&on_device, pointer, 0)) {
        attributes->type = cudaMemoryTypeHost;
        attributes->hostPointer = pointer;
        attributes->devicePointer = (void *)on_device;
    }
    return CUDA_SUCCESS;
}

ON_DEVICE(cudaPointerGetAttributes, (struct cudaPointerAttributes *attributes, const void *pointer),
          classify(attributes, (void *)pointer))
ON_DEVICE(cudaMalloc, (void **block, size_t size), cuMemAlloc((Address *)block, size))
ON_DEVICE(cudaFree, (void *block), block ? wait_and_free((Address)block) : CUDA_SUCCESS)
ON_DEVICE(cudaHostAlloc, (void **block, size_t size, unsigned flags),
          cuMemHostAlloc(block, size, flags))
ON_DEVICE(cudaFreeHost, (void *block), cuMemFreeHost(block))
ON_DEVICE(cudaMemGetInfo, (size_t *free, size_t *total), cuMemGetInfo(free, total))
ON_DEVICE(cudaMemsetAsync, (void *to, int byte, size_t size, Stream stream),
          cuMemsetD8Async((Address)to, byte, size, stream))
ON_DEVICE(cudaMemcpyAsync, (void *to, const void *from, size_t size, enum cudaMemcpyKind kind,
              Stream stream),
          copy(to, from, size, kind, stream))
ON_DEVICE(cudaMemcpyPeerAsync, (void *to, int taker, const void *from, int giver, size_t size,
              Stream stream),
          cuMemcpyPeerAsync((Address)to, primary(taker), (Address)from, primary(giver), size,
              stream))

/* ---- Streams and events ---- */

ON_DEVICE(cudaDeviceGetStreamPriorityRange, (int *least, int *greatest),
          cuCtxGetStreamPriorityRange(least, greatest))
ON_DEVICE(cudaStreamCreate, (Stream *stream), cuStreamCreate(stream, CU_STREAM_DEFAULT))
ON_DEVICE(cudaStreamCreateWithPriority, (Stream *stream, unsigned flags, int priority),
          cuStreamCreateWithPriority(stream, flags, priority))
ON_DEVICE(cudaStreamDestroy, (Stream stream), cuStreamDestroy(stream))
ON_DEVICE(cudaStreamQuery, (Stream stream), cuStreamQuery(stream))
ON_DEVICE(cudaStreamSynchronize, (Stream stream), cuStreamSynchronize(stream))
ON_DEVICE(cudaStreamWaitEvent, (Stream stream, Event event, unsigned flags),
          cuStreamWaitEvent(stream, event, flags))
ON_DEVICE(cudaEventCreateWithFlags, (Event *event, unsigned flags), cuEventCreate(event, flags))
ON_DEVICE(cudaEventDestroy, (Event event), cuEventDestroy(event))
ON_DEVICE(cudaEventRecord, (Event event, Stream stream), cuEventRecord(event, stream))
ON_DEVICE(cudaEventRecordWithFlags, (Event event, Stream stream, unsigned flags),
          cuEventRecord(event, stream))
ON_DEVICE(cudaEventQuery, (Event event), cuEventQuery(event))
ON_DEVICE(cudaEventSynchronize, (Event event), cuEventSynchronize(event))

/* An event can be sent only to this same process, which gets one that is complete. */
LOCAL(cudaIpcGetEventHandle, (cudaIpcEventHandle_t *handle, Event event),
      memset(handle, 0, sizeof *handle))
ON_DEVICE(cudaIpcOpenEventHandle, (Event *event, cudaIpcEventHandle_t handle),
          cuEventCreate(event, CU_EVENT_DISABLE_TIMING))

/* ---- Graphs and kernels ---- */

ON_DEVICE(cudaThreadExchangeStreamCaptureMode, (enum cudaStreamCaptureMode *mode),
          cuThreadExchangeStreamCaptureMode((CUstreamCaptureMode *)mode))
ON_DEVICE(cudaStreamBeginCapture, (Stream stream, enum cudaStreamCaptureMode mode),
          cuStreamBeginCapture(stream, (int)mode))
ON_DEVICE(cudaStreamEndCapture, (Stream stream, cudaGraph_t *graph),
          cuStreamEndCapture(stream, graph))
ON_DEVICE(cudaStreamIsCapturing, (Stream stream, enum cudaStreamCaptureStatus *status),
          cuStreamIsCapturing(stream, (CUstreamCaptureStatus *)status))
ON_DEVICE(cudaStreamGetCaptureInfo, (Stream stream, enum cudaStreamCaptureStatus *status,
              unsigned long long *id, cudaGraph_t *graph, const cudaGraphNode_t **nodes,
              const cudaGraphEdgeData **edges, size_t *count),
          cuStreamGetCaptureInfo(stream, (CUstreamCaptureStatus *)status, (cuuint64_t *)id, graph,
              nodes, (const CUgraphEdgeData **)edges, count))
ON_DEVICE(cudaGraphInstantiate, (cudaGraphExec_t *executable, cudaGraph_t graph,
              unsigned long long flags),
          cuGraphInstantiateWithFlags(executable, graph, 0))
ON_DEVICE(cudaGraphInstantiateWithFlags, (cudaGraphExec_t *executable, cudaGraph_t graph,
              unsigned long long flags),
          cuGraphInstantiateWithFlags(executable, graph, 0))
ON_DEVICE(cudaGraphLaunch, (cudaGraphExec_t executable, Stream stream),
          cuGraphLaunch(executable, stream))
ON_DEVICE(cudaGraphDestroy, (cudaGraph_t graph), cuGraphDestroy(graph))
ON_DEVICE(cudaGraphExecDestroy, (cudaGraphExec_t executable), cuGraphExecDestroy(executable))

/* PyTorch counts the nodes to warn of an empty graph. None can be listed. */
LOCAL(cudaGraphGetNodes, (cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count),
      *count = nodes ? 0 : 1)
LOCAL(cudaLaunchKernel, (const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared,
          Stream stream),
      )
LOCAL(cudaLaunchKernelExC, (const cudaLaunchConfig_t *config, const void *kernel, void **arguments),
      )

/* `kernel<<<...>>>(...)` launches only if this returns 0. */
unsigned __cudaPushCallConfiguration(void) { return 1; }
