/* Says whether malloc and the library have the same heap. */

#include "check.h"

int main(void) {
    void *own = calloc(64, MIB);
    int is_counted = stats_of(TENSALLOC_HOST).live >= 64 * MIB;
    CHECK(own && is_counted == (tensalloc_usable_size(own) >= 64 * MIB));
    free(own);
    puts(is_counted ? "one heap" : "two heaps");
    return 0;
}
