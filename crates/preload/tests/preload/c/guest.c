// What programs and libraries count on glibc's allocator for, besides allocating.

#include "case.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>

static char *written(size_t size) {
    char *block = malloc(size);
    CHECK(block);
    return memset(block, 1, size);
}

static char *mapped(size_t size) {
    char *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(start != MAP_FAILED);
    return start;
}

CASE(a_deep_bound_plugin_shares_the_heap) {
    char *(*trade)(char *) = dlsym(dlopen(PLUGIN, RTLD_LAZY | RTLD_DEEPBIND), "trade");
    char *from_plugin = trade(strdup("a setting"));
    CHECK(strcmp(from_plugin, "a setting") == 0 && malloc_usable_size(from_plugin) >= 100000);
    free(from_plugin);
}

CASE(libcs_own_handle_leads_to_the_heap) {
    void *libc = dlopen("libc.so.6", RTLD_NOW);
    const char *names[] = {"malloc", "calloc", "realloc", "free", "posix_memalign", "malloc_trim"};
    for (size_t i = 0; i < COUNT(names); i++) CHECK(dlsym(libc, names[i]) == dlsym(RTLD_DEFAULT, names[i]));
    free(written(64 * MIB));
    ((int (*)(size_t))dlsym(libc, "malloc_trim"))(0);
    CHECK(resident() < 16 * MIB);
}

// Growth, a mapping and a fork each make the heap give up or move pages otherwise.
CASE(every_page_is_kept) {
    unsigned char is_resident[32 * MIB / 4096];
    char *registered = aligned_alloc(MIB, 32 * MIB);
    memset(registered, 1, 32 * MIB);
    written(40 * MIB);
    free(registered);
    written(64 * MIB);
    mapped(64 * MIB);
    if (fork() == 0) _exit(0);
    wait(NULL);
    CHECK(mincore(registered, 32 * MIB, is_resident) == 0);
    CHECK(all_are(is_resident, 1, 32 * MIB / getpagesize()));
}

CASE(mallopt_keeps_every_page) {
    CHECK(mallopt(M_MMAP_MAX, 0) && mallopt(M_TRIM_THRESHOLD, -1));
    every_page_is_kept();
    CHECK(mallopt(M_MMAP_MAX, 65536) && mallopt(M_TRIM_THRESHOLD, 128 << 10));
    free(written(64 * MIB));
    malloc_trim(0);
    CHECK(resident() < 112 * MIB);
}

CASE(free_memory_yields_to_mmap) {
    char *blocks[32];
    for (size_t i = 0; i < COUNT(blocks); i++) blocks[i] = written(8 * MIB);
    for (size_t i = 0; i < COUNT(blocks); i++) free(blocks[i]);
    for (int i = 0; i < 256; i++) memset(mapped(MIB), 1, MIB);
    CHECK(status_of("VmHWM:") << 10 < 280 * MIB);
}

// The limit comes only after the free, and by a call that libc does not see.
CASE(mmap_gets_the_addresses_of_free_memory) {
    free(written(300 * MIB));
    CHECK(syscall(SYS_prlimit64, 0, RLIMIT_AS, &(struct rlimit){400 * MIB, 400 * MIB}, NULL) == 0);
    mapped(300 * MIB);
}

CASE(a_huge_block_grows_under_an_address_limit) {
    limit_address_space(512 * MIB);
    char *block = written(300 * MIB);
    written(MIB);
    CHECK((block = realloc(block, 480 * MIB)) && all_are(block, 1, 300 * MIB));
    CHECK(malloc_usable_size(block) >= 480 * MIB);
    FAILS(realloc(block, 600 * MIB), ENOMEM);
    CHECK((block = realloc(block, 100)) && all_are(block, 1, 100));
    free(block);
    mapped(480 * MIB);
}

// It takes root to try.
CASE(no_thread_keeps_root) {
    written(32 * MIB);
    if (setuid(65534) != 0) return;
    CHECK(status_of("Threads:") == 1);
}

CASE(dlopen_leaves_libc_alone) {
    void *before = dlsym(RTLD_DEFAULT, "free");
    CHECK(dlopen(getenv("LIBRARY"), RTLD_NOW) && dlsym(RTLD_DEFAULT, "free") == before);
}
