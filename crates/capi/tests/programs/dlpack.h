#include "check.h"

/* The layout that DLPack 1 specifies, with its nested structs flattened. */
struct DLManagedTensorVersioned {
    uint32_t major, minor;
    void *context;
    void (*deleter)(struct DLManagedTensorVersioned *);
    uint64_t flags;
    void *data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
};
enum { DL_CPU = 1, DL_FLOAT = 2, DL_READ_ONLY = 1 };
