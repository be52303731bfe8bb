/* Under the preloaded library, malloc is the heap too, and a limit refuses the library's records. */

#include "dlpack.h"

int main(void) {
    const int64_t shape[] = {2, 3}, negative[] = {-1};
    struct DLManagedTensorVersioned *tensor, *refused;
    tensalloc_storage *storage, *imported;
    OK(tensalloc_storage_new(TENSALLOC_HOST, NULL, 24, 0, 0, &storage));
    OK(tensalloc_set_limit(TENSALLOC_HOST, 0));
    for (size_t size = 4096; size > 0; size--) {
        static void *volatile block;
        do block = malloc(size);
        while (block);
    }

    OK(tensalloc_storage_to_dlpack(storage, DL_FLOAT, 32, 2, shape, NULL, 0, &tensor));
    CHECK(tensor->shape[1] == 3 && tensor->strides[0] == 3);
    FAILS(tensalloc_storage_to_dlpack(storage, DL_FLOAT, 32, 1, negative, NULL, 0, &refused), INVALID_ARGUMENT, "negative");
    FAILS(tensalloc_storage_from_dlpack(tensor, NULL, &imported), OUT_OF_MEMORY, "on cpu");
    CHECK(info_of(storage).strong_count == 1);
    CHECK(!tensalloc_lite_alloc(0, 0, MIB, 0) && SAYS("out of memory"));
    tensalloc_storage_release(storage);
    return 0;
}
