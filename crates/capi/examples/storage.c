/* Blocks, counted storages and stats from C.
 *
 *     cc storage.c -I../include -L../../../target/release -ltensalloc
 */

#include <stdio.h>
#include <stdlib.h>

#include <tensalloc.h>

static void check(int succeeded) {
    if (!succeeded) {
        fprintf(stderr, "tensalloc: %s\n", tensalloc_last_error());
        exit(EXIT_FAILURE);
    }
}

int main(void) {
    enum { ROWS = 1024, COLUMNS = 4096 };
    const size_t row_bytes = COLUMNS * sizeof(float);

    /* A plain block, aligned to 64 bytes. */
    float *scale = tensalloc_alloc(row_bytes, 0);
    check(scale != NULL);
    for (int i = 0; i < COLUMNS; i++) scale[i] = 0.5f * i;

    /* A matrix of zeros, and a view of its last row. */
    tensalloc_storage *matrix, *row;
    check(!tensalloc_storage_new(TENSALLOC_HOST, NULL, ROWS * row_bytes, 0, 0, &matrix));
    check(!tensalloc_storage_view(matrix, (ROWS - 1) * row_bytes, row_bytes, &row));

    /* Hand the block to a storage, which now frees it, and copy it into the row. */
    tensalloc_storage *source;
    check(!tensalloc_storage_foreign(TENSALLOC_HOST, NULL, scale, row_bytes, TENSALLOC_READ_ONLY,
                                  tensalloc_free, scale, &source));
    check(!tensalloc_storage_copy_from(row, source));
    tensalloc_storage_release(source);

    /* The view keeps the matrix's memory alive. */
    tensalloc_storage_release(matrix);
    const float *values = tensalloc_storage_data(row);
    printf("row[6] = %g\n", values[6]);

    tensalloc_stats stats;
    check(!tensalloc_get_stats(TENSALLOC_HOST, &stats, sizeof stats));
    printf("%zu MiB live\n", stats.live >> 20);

    tensalloc_storage_release(row);
    check(!tensalloc_trim(TENSALLOC_HOST, NULL));
    check(!tensalloc_get_stats(TENSALLOC_HOST, &stats, sizeof stats));
    printf("%zu MiB live after the last release\n", stats.live >> 20);
    return EXIT_SUCCESS;
}
