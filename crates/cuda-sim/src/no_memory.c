// Rust aborts when `malloc` fails, and only a library that is never linked into a Rust program may
// have an allocator of its own. So the linker sends this library's calls here, and a simulator that
// has outgrown the process's memory ends it with a message and status 1.

#include <stddef.h>
#include <unistd.h>

#define HIDDEN __attribute__((visibility("hidden")))

void *__real_malloc(size_t size);
void *__real_calloc(size_t count, size_t size);
void *__real_realloc(void *block, size_t size);

static void *granted(void *block) {
    static const char message[] =
        "error: out of memory in the CUDA simulator: give it less work, or set `ulimit -v` higher\n";
    if (block == NULL) {
        // If standard error is closed, the exit status is all that is left.
        (void)!write(STDERR_FILENO, message, sizeof message - 1);
        _exit(1);
    }
    return block;
}

HIDDEN void *__wrap_malloc(size_t size) { return granted(__real_malloc(size)); }
HIDDEN void *__wrap_calloc(size_t count, size_t size) { return granted(__real_calloc(count, size)); }
HIDDEN void *__wrap_realloc(void *block, size_t size) { return granted(__real_realloc(block, size)); }
