/* The heap's settings, its counts and its recorder. With WITH_MALLOC the blocks come from malloc,
 * so the checks hold only if the library steers the preloaded heap. */

#define _DEFAULT_SOURCE
#include <pthread.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

#ifdef WITH_MALLOC
#define ALLOCATE(size) malloc(size)
#define FREE(block) free(block)
#else
#define ALLOCATE(size) tensalloc_alloc(size, 16)
#define FREE(block) tensalloc_free(block)
#endif

#define HOST stats_of(TENSALLOC_HOST)

static void *written(size_t size) {
    void *block = ALLOCATE(size);
    CHECK(block);
    return memset(block, 1, size);
}

/* The number after `key`, on the first line of the file that starts with it; or -1. */
static long field(const char *path, const char *key) {
    char line[256];
    long value = -1;
    FILE *file = fopen(path, "r");
    CHECK(file);
    while (value < 0 && fgets(line, sizeof line, file))
        if (!strncmp(line, key, strlen(key))) value = atol(line + strlen(key));
    fclose(file);
    return value;
}

static long threads(void) { return field("/proc/self/status", "Threads:"); }

static int shrinks_within(int seconds) {
    for (int naps = 0; naps < seconds * 10 && HOST.resident > 8 * MIB; naps++) usleep(100000);
    return HOST.resident <= 8 * MIB;
}

static void a_leak_of_small_blocks_shows_exactly(void) {
    static void *blocks[2 * 1600];
    size_t before = HOST.live;
    for (int i = 0; i < 2 * 1600; i++) blocks[i] = written(64);
    for (int i = 0; i < 2 * 1600; i += 2) FREE(blocks[i]);
    CHECK(HOST.live - before == 1600 * 64);
}

static void the_peak_is_reset_and_purges_are_counted(void) {
    FREE(written(32 * MIB));
    OK(tensalloc_trim(TENSALLOC_HOST, NULL));
    CHECK(HOST.peak >= 32 * MIB && HOST.purged >= 32 * MIB);
    CHECK(HOST.purges > 0 && HOST.purges < 100);
    OK(tensalloc_reset_peak(TENSALLOC_HOST));
    CHECK(HOST.peak == HOST.resident && HOST.peak < 8 * MIB);
}

/* Asks for a block that fits in none of the warm holes. */
static void outgrow_holes(void) {
    void *blocks[16];
    for (int i = 0; i < 16; i++) blocks[i] = written(8 * MIB);
    for (int i = 0; i < 16; i += 2) FREE(blocks[i]);
    written(48 * MIB);
}

static void pages_move_unless_told_not_to(void) {
    OK(tensalloc_set_move_pages(0));
    outgrow_holes();
    CHECK(HOST.moves == 0 && HOST.moved == 0);
    OK(tensalloc_set_move_pages(1));
    outgrow_holes();
    CHECK(HOST.moves > 0 && HOST.moves < 100 && HOST.moved >= 8 * MIB);
}

static long huge_kib(void) { return field("/proc/self/smaps_rollup", "AnonHugePages:"); }

static int kernel_gives_huge_pages(void) {
    long before = huge_kib();
    void *probe = mmap(NULL, 8 * MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(probe != MAP_FAILED);
    madvise(probe, 8 * MIB, MADV_HUGEPAGE);
    memset(probe, 1, 8 * MIB);
    return huge_kib() > before;
}

static void huge_pages_always_and_then_never(void) {
    long before = huge_kib();
    OK(tensalloc_set_huge_pages(TENSALLOC_HUGE_PAGES_ALWAYS));
    written(6 * MIB);
    CHECK(huge_kib() > before || !kernel_gives_huge_pages());
    before = huge_kib();
    OK(tensalloc_set_huge_pages(TENSALLOC_HUGE_PAGES_NEVER));
    for (int i = 0; i < 16; i++) written(8 * MIB);
    CHECK(huge_kib() == before);
}

static tensalloc_thread_stats own_stats(void) {
    tensalloc_thread_stats stats;
    OK(tensalloc_get_thread_stats(&stats, sizeof stats));
    return stats;
}

static void *free_one_and_allocate_two(void *block) {
    size_t size = tensalloc_usable_size(block);
    CHECK(own_stats().allocated == 0 && own_stats().freed == 0);
    FREE(block);
    written(64), written(64);
    CHECK(own_stats().allocated == 128 && own_stats().freed == size);
    return NULL;
}

static void each_thread_counts_its_own_bytes(void) {
    for (int round = 0; round < 2; round++) {
        pthread_t thread;
        CHECK(!pthread_create(&thread, NULL, free_one_and_allocate_two, written(MIB)));
        CHECK(!pthread_join(thread, NULL));
    }
}

/* The program starts with TENSALLOC_DECAY_TIME=never. */
static void decay_time_short_and_then_never(void) {
    FREE(written(32 * MIB));
    OK(tensalloc_set_decay_time(100));
    CHECK(shrinks_within(30));
    OK(tensalloc_set_decay_time(TENSALLOC_DECAY_NEVER));
    FREE(written(32 * MIB));
    CHECK(!shrinks_within(1));
}

static void the_reclaimer_goes_and_comes_back(void) {
    written(32 * MIB);
    CHECK(threads() == 2);
    OK(tensalloc_set_reclaim(0));
    written(32 * MIB);
    CHECK(threads() == 1);
    OK(tensalloc_set_reclaim(1));
    CHECK(threads() == 2);
}

static void a_recording_holds_its_calls_and_steps(void) {
    static char trace[4096];
    OK(tensalloc_stop_recording());
    written(1001);
    OK(tensalloc_start_recording("trace"));
    FAILS(tensalloc_start_recording("other"), NOT_PERMITTED, "cannot record to other");
    tensalloc_step();
    written(1002);
    OK(tensalloc_stop_recording());
    written(1003);
    FILE *file = fopen("trace", "r");
    CHECK(file && fread(trace, 1, sizeof trace - 1, file) && !fclose(file));
    CHECK(strstr(trace, "\ns") && strstr(trace, " 1002 "));
    CHECK(!strstr(trace, " 1001 ") && !strstr(trace, " 1003 "));

    OK(tensalloc_start_recording("trace"));
    CHECK(!truncate("trace", 0));
    written(1004);
    FAILS(tensalloc_stop_recording(), FILE_ERROR, "truncated");
}

static void bad_values_are_explained(void) {
    FAILS(tensalloc_set_huge_pages(3), INVALID_ARGUMENT, "3 is not TENSALLOC_HUGE_PAGES_AUTO");
    FAILS(tensalloc_set_decay_time(-2), INVALID_ARGUMENT, "-2 ms");
    OK(tensalloc_set_decay_time(INT64_MAX));
    FAILS(tensalloc_reset_peak(1), INVALID_ARGUMENT, "is not a device");
    FAILS(tensalloc_reset_peak(TENSALLOC_CUDA(0)), UNSUPPORTED, "only the host's");
    FAILS(tensalloc_get_thread_stats(NULL, 16), INVALID_ARGUMENT, "is NULL");
    FAILS(tensalloc_start_recording(NULL), INVALID_ARGUMENT, "the path is NULL");
    FAILS(tensalloc_start_recording("absent/trace"), FILE_ERROR, "absent/trace");
}

/* Gives each check a fresh heap. */
static void in_a_child(void (*check)(void)) {
    int status;
    pid_t child = fork();
    if (child == 0) check(), exit(0);
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

int main(void) {
    in_a_child(a_leak_of_small_blocks_shows_exactly);
    in_a_child(the_peak_is_reset_and_purges_are_counted);
    in_a_child(pages_move_unless_told_not_to);
    in_a_child(huge_pages_always_and_then_never);
    in_a_child(each_thread_counts_its_own_bytes);
    in_a_child(decay_time_short_and_then_never);
    in_a_child(the_reclaimer_goes_and_comes_back);
    in_a_child(a_recording_holds_its_calls_and_steps);
    in_a_child(bad_values_are_explained);
    return 0;
}
