/* Storages, owners, weak references and DLPack, on the host. */

#include <pthread.h>

#include "dlpack.h"

static void count(void *counter) { ++*(int *)counter; }

static tensalloc_storage *zeros(size_t size) {
    tensalloc_storage *storage;
    OK(tensalloc_storage_new(TENSALLOC_HOST, NULL, size, 0, 0, &storage));
    return storage;
}

static void views_share_and_count(void) {
    tensalloc_storage *whole, *view, *clone, *refused = zeros(0);
    OK(tensalloc_storage_new(TENSALLOC_HOST, NULL, 1000, 4096, 0, &whole));
    char *data = tensalloc_storage_data(whole);
    CHECK((uintptr_t)data % 4096 == 0 && is_all(data, 1000, 0) && tensalloc_storage_data(refused));
    OK(tensalloc_storage_view(whole, 100, 900, &view));
    OK(tensalloc_storage_clone(view, &clone));
    tensalloc_storage_info info = info_of(clone);
    CHECK(info.size == 900 && info.offset == 100 && info.strong_count == 3 && info.weak_count == 0);
    CHECK(info.device == TENSALLOC_HOST && !info.flags && tensalloc_storage_data(clone) == data + 100);

    FAILS(tensalloc_storage_copy_from(whole, refused), INVALID_ARGUMENT, "cannot copy 0 bytes");
    tensalloc_storage_release(refused);
    FAILS(tensalloc_storage_view(view, 1, SIZE_MAX, &refused), INVALID_ARGUMENT, "not a range");
    CHECK(refused == NULL);
    FAILS(tensalloc_storage_copy_from(view, clone), INVALID_ARGUMENT, "overlap");
    FAILS(tensalloc_storage_resize(view, 10), NOT_PERMITTED, "a view");
    FAILS(tensalloc_storage_resize(whole, 10), NOT_PERMITTED, "shared with 2");
    tensalloc_storage_release(view);
    tensalloc_storage_release(clone);

    memset(data, 5, 1000);
    OK(tensalloc_storage_resize(whole, MIB));
    data = tensalloc_storage_data(whole);
    CHECK((uintptr_t)data % 4096 == 0 && is_all(data, 1000, 5) && is_all(data + 1000, MIB - 1000, 0));
    tensalloc_storage_release(whole);
}

static void an_owner_goes_with_the_last_strong_reference(void) {
    char bytes[8] = "tensors";
    int released = 0;
    tensalloc_storage *wrapped, *view, *upgraded, *other = zeros(8);
    tensalloc_weak *weak;
    OK(tensalloc_storage_foreign(TENSALLOC_HOST, NULL, bytes, 8, TENSALLOC_READ_ONLY, count, &released, &wrapped));
    FAILS(tensalloc_storage_copy_from(wrapped, other), NOT_PERMITTED, "read-only");
    OK(tensalloc_storage_copy_from(other, wrapped));
    CHECK(!strcmp(tensalloc_storage_data(other), "tensors"));
    tensalloc_storage_release(other);

    OK(tensalloc_storage_downgrade(wrapped, &weak));
    OK(tensalloc_storage_view(wrapped, 2, 2, &view));
    tensalloc_storage_release(wrapped);
    OK(tensalloc_weak_upgrade(weak, &upgraded));
    CHECK(tensalloc_storage_data(upgraded) == bytes && info_of(upgraded).weak_count == 1);
    CHECK(info_of(upgraded).flags == TENSALLOC_READ_ONLY);
    tensalloc_storage_release(upgraded);
    CHECK(released == 0);
    tensalloc_storage_release(view);
    OK(tensalloc_weak_upgrade(weak, &upgraded));
    CHECK(released == 1 && upgraded == NULL);
    tensalloc_weak_release(weak);

    FAILS(tensalloc_storage_foreign(TENSALLOC_HOST, NULL, bytes, SIZE_MAX, 0, count, &released, &view),
          INVALID_ARGUMENT, "cannot lay out");
    FAILS(tensalloc_storage_foreign(TENSALLOC_HOST, NULL, NULL, 1, 0, count, &released, &view),
          INVALID_ARGUMENT, "data is NULL");
    OK(tensalloc_storage_foreign(TENSALLOC_HOST, NULL, NULL, 0, 0, NULL, NULL, &view));
    tensalloc_storage_release(view);
    CHECK(released == 1);
}

static void *share(void *storage) {
    for (int i = 0; i < 20000; i++) {
        tensalloc_storage *clone;
        OK(tensalloc_storage_clone(storage, &clone));
        tensalloc_storage_release(clone);
    }
    return NULL;
}

static void threads_share_a_handle(void) {
    tensalloc_storage *storage = zeros(8);
    pthread_t threads[4];
    for (int i = 0; i < 4; i++) CHECK(!pthread_create(&threads[i], NULL, share, storage));
    for (int i = 0; i < 4; i++) CHECK(!pthread_join(threads[i], NULL));
    CHECK(info_of(storage).strong_count == 1);
    tensalloc_storage_release(storage);
}

static void a_tensor_is_lent(void) {
    tensalloc_storage *storage = zeros(28);
    struct DLManagedTensorVersioned *tensor;
    const int64_t shape[] = {2, 3}, transposed[] = {1, 2};
    FAILS(tensalloc_storage_to_dlpack(storage, DL_FLOAT, 32, 2, shape, NULL, 8, &tensor), INVALID_ARGUMENT, "reaches");
    FAILS(tensalloc_storage_to_dlpack(storage, DL_FLOAT, 32, 2, NULL, NULL, 0, &tensor), INVALID_ARGUMENT, "shape");
    for (int strided = 0; strided < 2; strided++) {
        OK(tensalloc_storage_to_dlpack(storage, DL_FLOAT, 32, 2, shape, strided ? transposed : NULL, 4, &tensor));
        CHECK(tensor->major == 1 && tensor->flags == 0 && tensor->device_type == DL_CPU);
        CHECK(tensor->code == DL_FLOAT && tensor->bits == 32 && tensor->lanes == 1);
        CHECK(tensor->ndim == 2 && tensor->shape[1] == 3 && tensor->strides[0] == (strided ? 1 : 3));
        CHECK(tensor->data == (char *)tensalloc_storage_data(storage) + 4);
        CHECK(info_of(storage).strong_count == 2);
        tensor->deleter(tensor);
    }
    OK(tensalloc_storage_resize(storage, 64));
    tensalloc_storage_release(storage);
}

static void count_deletion(struct DLManagedTensorVersioned *tensor) { count(tensor->context); }

static void a_tensor_is_deleted_once_whatever_happens(void) {
    float values[6] = {0};
    int64_t shape[] = {6};
    int deleted = 0;
    struct DLManagedTensorVersioned *scalar, tensor = {
        1, 0, &deleted, count_deletion, DL_READ_ONLY, values, DL_CPU, 0, 1, DL_FLOAT, 32, 1, shape, NULL, 0};
    tensalloc_storage *storage;
    OK(tensalloc_storage_from_dlpack(&tensor, NULL, &storage));
    CHECK(tensalloc_storage_data(storage) == values && info_of(storage).size == sizeof values);
    OK(tensalloc_storage_to_dlpack(storage, DL_FLOAT, 32, 0, NULL, NULL, 0, &scalar));
    tensalloc_storage_release(storage);
    CHECK(scalar->flags == DL_READ_ONLY && deleted == 0);
    scalar->deleter(scalar);

    FAILS(tensalloc_storage_from_dlpack(&tensor, NULL, NULL), INVALID_ARGUMENT, "is NULL");
    tensor.device_type = 8;
    FAILS(tensalloc_storage_from_dlpack(&tensor, NULL, &storage), UNSUPPORTED, "type 8");
    tensor.major = 2;
    FAILS(tensalloc_storage_from_dlpack(&tensor, NULL, &storage), INVALID_ARGUMENT, "version");
    CHECK(deleted == 4);
}

static void a_malformed_tensor_is_refused(void) {
    float values[6];
    int64_t shape[] = {6}, strides[] = {INT64_MIN};
    const struct DLManagedTensorVersioned good = {
        1, 99, NULL, NULL, 0, values, DL_CPU, 0, 1, DL_FLOAT, 32, 1, shape, NULL, 0};
    struct DLManagedTensorVersioned tensors[] = {good, good, good, good, good, good, good};
    tensors[1].ndim = -1;
    tensors[2].shape = NULL;
    tensors[3].strides = strides;
    tensors[4].data = NULL;
    tensors[5].byte_offset = UINT64_MAX;
    tensors[6].lanes = 0;
    for (size_t i = 0; i < sizeof tensors / sizeof *tensors; i++) {
        tensalloc_storage *storage;
        tensalloc_status status = tensalloc_storage_from_dlpack(&tensors[i], NULL, &storage);
        CHECK(status == (i ? TENSALLOC_INVALID_ARGUMENT : TENSALLOC_OK));
        tensalloc_storage_release(storage);
    }
}

static void release_storage(void *storage) { tensalloc_storage_release(storage); }

static void an_owner_may_call_the_library(void) {
    tensalloc_storage *inner = zeros(8), *outer;
    tensalloc_weak *weak;
    OK(tensalloc_storage_downgrade(inner, &weak));
    OK(tensalloc_storage_foreign(TENSALLOC_HOST, NULL, tensalloc_storage_data(inner), 8, 0, release_storage, inner, &outer));
    tensalloc_storage_release(outer);
    OK(tensalloc_weak_upgrade(weak, &inner));
    CHECK(inner == NULL);
    tensalloc_weak_release(weak);
}

static void nulls_and_unknown_flags_are_refused(void) {
    tensalloc_storage *storage;
    FAILS(tensalloc_storage_new(TENSALLOC_HOST, NULL, 8, 0, 4, &storage), INVALID_ARGUMENT, "no flag 0x4");
    FAILS(tensalloc_storage_new(TENSALLOC_HOST, NULL, 8, 3, 0, &storage), INVALID_ARGUMENT, "power of two");
    FAILS(tensalloc_storage_new(TENSALLOC_CUDA(200), NULL, 8, 0, 0, &storage), NO_DEVICE, "");
    FAILS(tensalloc_storage_clone(NULL, &storage), INVALID_ARGUMENT, "storage is NULL");
    FAILS(tensalloc_weak_upgrade(NULL, &storage), INVALID_ARGUMENT, "weak is NULL");
    FAILS(tensalloc_storage_from_dlpack(NULL, NULL, &storage), INVALID_ARGUMENT, "tensor is NULL");
    CHECK(tensalloc_storage_data(NULL) == NULL);
    tensalloc_storage_release(NULL);
    tensalloc_weak_release(NULL);
}

static void a_full_heap_fails_and_never_aborts(void) {
    enum { MOST = 1 << 18 };
    static tensalloc_storage *clones[MOST];
    tensalloc_storage *storage = zeros(8), *refused;
    int made = 0, released = 0;
    OK(tensalloc_set_limit(TENSALLOC_HOST, 0));
    while (made < MOST && tensalloc_storage_clone(storage, &clones[made]) == TENSALLOC_OK) made++;
    CHECK(made < MOST && SAYS("out of memory"));
    FAILS(tensalloc_storage_new(TENSALLOC_HOST, NULL, MIB, 0, 0, &refused), OUT_OF_MEMORY, "on cpu");
    FAILS(tensalloc_storage_foreign(TENSALLOC_HOST, NULL, &made, 1, 0, count, &released, &refused), OUT_OF_MEMORY, "");
    while (made > 0) tensalloc_storage_release(clones[--made]);
    CHECK(released == 0 && info_of(storage).strong_count == 1);
}

int main(void) {
    views_share_and_count();
    an_owner_goes_with_the_last_strong_reference();
    threads_share_a_handle();
    a_tensor_is_lent();
    a_tensor_is_deleted_once_whatever_happens();
    a_malformed_tensor_is_refused();
    an_owner_may_call_the_library();
    nulls_and_unknown_flags_are_refused();
    a_full_heap_fails_and_never_aborts();
    return 0;
}
