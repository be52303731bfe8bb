// Each case prints a pointer and then misuses it, with blocks of $SIZE bytes.

#include "case.h"

#include <sys/mman.h>

static size_t size;

static void *fresh(void) { return memset(malloc(size), 1, size < 64 ? size : 64); }

// Opens the thread's bin if $WARM_UP asks, and keeps a neighbour alive so that the span stays.
static char *first(void) {
    static void *blocks[100];
    int count = atoi(getenv("WARM_UP"));
    size = atol(getenv("SIZE"));
    for (int i = 0; i < count && size < MIB; i++) blocks[i] = fresh();
    for (int i = 0; i < count; i++) free(blocks[i]);
    fresh();
    return fresh();
}

static void *shown(void *pointer) {
    char text[32];
    struct rlimit no_core = {0, 0};
    setrlimit(RLIMIT_CORE, &no_core);
    write(STDOUT_FILENO, text, sprintf(text, "%p", pointer));
    return pointer;
}

CASE(free_stack) {
    char *local = first();
    free(shown(&local));
}

CASE(free_while_cancelled) {
    char *local = first();
    shown(&local);
    pthread_cancel(pthread_self());
    free(&local);
}

CASE(realloc_stack) {
    char *local = first();
    realloc(shown(&local), 10);
}

CASE(free_static) {
    first();
    free(shown(&size));
}

CASE(free_mapping) {
    first();
    free(shown(mmap(NULL, MIB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)));
}

CASE(free_wild) {
    first();
    free(shown((void *)0xdeadbeefdeadbeef));
}

CASE(free_inside) { free(shown(first() + 8)); }

CASE(free_a_page_inside) { free(shown(first() + 8192)); }

CASE(free_twice) {
    void *block = first();
    free(block);
    free(shown(block));
}

static void *freed_before(int count) {
    static void *others[2000];
    void *block = first();
    for (int i = 0; i < count; i++) others[i] = fresh();
    free(block);
    for (int i = 0; i < count; i++) free(others[i]);
    return shown(block);
}

CASE(free_twice_around_others) { free(freed_before(3)); }

// By now the block has left the bin.
CASE(free_twice_far_apart) { free(freed_before(atol(getenv("SIZE")) < 10000 ? 2000 : 100)); }

static void *allocate_and_free(void *unused) {
    void *block = first();
    free(block);
    return block;
}

CASE(free_after_owner_exits) {
    pthread_t thread;
    void *block;
    free(first());
    CHECK(pthread_create(&thread, NULL, allocate_and_free, NULL) == 0);
    CHECK(pthread_join(thread, &block) == 0);
    free(shown(block));
}

CASE(realloc_freed) {
    void *block = freed_before(3);
    realloc(block, size);
}
