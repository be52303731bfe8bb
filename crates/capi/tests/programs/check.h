/* What the test programs share. Each stops at its first failed check. */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <tensalloc.h>

#define MIB ((size_t)1 << 20)

#define CHECK(condition) \
    do { \
        if (!(condition)) { \
            fprintf(stderr, "%s:%d: %s\nlast error: %s\n", __FILE__, __LINE__, #condition, \
                    tensalloc_last_error()); \
            exit(1); \
        } \
    } while (0)

#define OK(call) CHECK((call) == TENSALLOC_OK)
#define SAYS(words) (strstr(tensalloc_last_error(), words) != NULL)
#define FAILS(call, status, words) CHECK((call) == TENSALLOC_##status && SAYS(words))

static inline tensalloc_stats stats_of(tensalloc_device device) {
    tensalloc_stats stats;
    OK(tensalloc_get_stats(device, &stats, sizeof stats));
    return stats;
}

static inline tensalloc_storage_info info_of(const tensalloc_storage *storage) {
    tensalloc_storage_info info;
    OK(tensalloc_storage_get_info(storage, &info, sizeof info));
    return info;
}

static inline int is_all(const void *bytes, size_t size, unsigned char byte) {
    while (size > 0 && ((const unsigned char *)bytes)[size - 1] == byte) size--;
    return size == 0;
}
