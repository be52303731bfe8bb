// A program that wraps functions of libc's, as tracers and RDMA libraries do.

#include "case.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>

static volatile int foreign_calls;
static volatile size_t purged;

// Not `gettid`: a thread that libc does not know must get this far without harm.
static long pass_on(long number, long a, long b, long c) {
    if (syscall(SYS_gettid) != syscall(SYS_getpid)) foreign_calls++;
    return syscall(number, a, b, c);
}

int clock_gettime(clockid_t clock, struct timespec *time) {
    return pass_on(SYS_clock_gettime, clock, (long)time, 0);
}

int close(int file) { return pass_on(SYS_close, file, 0, 0); }

int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*start)(void *), void *argument) {
    foreign_calls++;
    return EAGAIN;
}

CASE(no_wrapper_runs_on_the_reclaimer) {
    free(memset(malloc(64 * MIB), 1, 64 * MIB));
    for (int waited = 0; resident() > 16 * MIB; waited++) CHECK(waited < 50 && usleep(200000) == 0);
    CHECK(foreign_calls == 0);
}

#ifdef HOOKS
int madvise(void *start, size_t len, int advice) {
    if (advice == MADV_DONTNEED) purged += len;
    for (size_t size = 16; size < MIB; size *= 2) free(memset(malloc(size), 2, 16));
    return pass_on(SYS_madvise, (long)start, len, advice);
}
#endif

CASE(a_hook_that_allocates_sees_every_purge) {
    free(memset(malloc(64 * MIB), 1, 64 * MIB));
    CHECK(status_of("Threads:") == 1);
    CHECK(malloc_trim(0) && resident() < 16 * MIB && purged >= 64 * MIB && foreign_calls == 0);
}

CASE(naming_munmap_is_no_hook) {
    int (*volatile release)(void *, size_t) = munmap;
    CHECK(malloc(32 * MIB) && status_of("Threads:") == 2);
}
