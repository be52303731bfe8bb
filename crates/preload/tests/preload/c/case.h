// What every program of cases shares. `main` calls the function that its argument names.

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <dlfcn.h>
#include <errno.h>
#include <malloc.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#ifdef __cplusplus
#define CASE(name) extern "C" void name(void)
#else
#define CASE(name) void name(void)
#endif

#define CHECK(condition) \
    ((condition) ? (void)0 \
                 : (fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), _exit(1)))
#define FAILS(call, code) (errno = 0, CHECK((call) == NULL), CHECK(errno == (code)))
#define ALIGNED(block, align) ((block) != NULL && (uintptr_t)(block) % (align) == 0)
#define COUNT(array) (sizeof(array) / sizeof(*(array)))
#define MIB ((size_t)1 << 20)

static int all_are(const void *block, int byte, size_t size) {
    const unsigned char *bytes = (const unsigned char *)block;
    return size == 0 || (bytes[0] == byte && memcmp(bytes, bytes + 1, size - 1) == 0);
}

// The number after `key` in /proc/self/status.
static size_t status_of(const char *key) {
    char line[256];
    size_t value = 0;
    FILE *file = fopen("/proc/self/status", "r");
    CHECK(file);
    while (fgets(line, sizeof line, file))
        if (strncmp(line, key, strlen(key)) == 0) value = strtoul(line + strlen(key), NULL, 10);
    fclose(file);
    return value;
}

static size_t resident(void) { return status_of("RssAnon:") << 10; }

static void limit_address_space(size_t more) {
    rlim_t bytes = (status_of("VmSize:") << 10) + more;
    struct rlimit limit = {bytes, bytes};
    CHECK(setrlimit(RLIMIT_AS, &limit) == 0);
}

int main(int count, char **arguments) {
    // C promises this, and constructors have run.
    CHECK(errno == 0);
    // A hang is a failure too.
    alarm(60);
    Dl_info module;
    CHECK(dladdr(dlsym(RTLD_DEFAULT, "malloc"), &module));
    CHECK(!strstr(module.dli_fname, "tensalloc_preload") == !getenv("LD_PRELOAD"));
    void (*run)(void) = (void (*)(void))dlsym(RTLD_DEFAULT, arguments[count - 1]);
    CHECK(run);
    run();
    return 0;
}
