#include "case.h"

#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/wait.h>

extern char *early_small, *early_large;
static char *before_constructors;

// Before any library's constructor, libc's included.
static void allocate_first(void) { before_constructors = strcpy(malloc(100), "first"); }
__attribute__((section(".preinit_array"), used)) static void (*preinit)(void) = allocate_first;

static pthread_t start(void *(*run)(void *), void *argument) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, run, argument) == 0);
    return thread;
}

static void *join(pthread_t thread) {
    void *result;
    CHECK(pthread_join(thread, &result) == 0);
    return result;
}

static void await_success(pid_t child) {
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

// Enough to start the reclaimer.
static void *grow_heap(void) { return memset(malloc(32 * MIB), 1, 32 * MIB); }

static void say_goodbye(void) { puts(strdup("atexit")); }

CASE(calls_before_main_and_after_exit) {
    char *blocks[] = {before_constructors, early_small, early_large};
    for (int i = 0; i < 3; i++) {
        blocks[i] = realloc(blocks[i], 50000);
        puts(blocks[i]);
        free(blocks[i]);
    }
    atexit(say_goodbye);
}

// Threads swap blocks through these slots. A block holds its size, and then that size's low byte.
static _Atomic(size_t *) slots[256];
static atomic_bool stop;

static void trade(unsigned *seed) {
    size_t size = 16 + rand_r(seed) % (rand_r(seed) % 16 ? 1000 : 300000);
    size_t *block = memset(malloc(size), size, size);
    *block = size;
    block = atomic_exchange(&slots[rand_r(seed) % COUNT(slots)], block);
    CHECK(!block || all_are(block + 1, *block % 256, *block - sizeof *block));
    free(block);
}

static void *trade_until_stopped(void *argument) {
    unsigned seed = (uintptr_t)argument;
    while (!stop) trade(&seed);
    return NULL;
}

static void *trade_briefly(void *argument) {
    unsigned seed = (uintptr_t)argument;
    for (int i = 0; i < 300; i++) trade(&seed);
    return NULL;
}

CASE(fork_among_threads) {
    pthread_t threads[3];
    for (uintptr_t i = 0; i < 3; i++) threads[i] = start(trade_until_stopped, (void *)i);
    for (uintptr_t round = 0; round < 30; round++) {
        pid_t child = fork();
        if (child == 0) {
            alarm(60);
            pthread_t thread = start(trade_briefly, (void *)round);
            trade_briefly((void *)~round);
            join(thread);
            _exit(0);
        }
        await_success(child);
    }
    stop = true;
    for (int i = 0; i < 3; i++) join(threads[i]);
}

static void *call_plugin(void *work) { return ((char *(*)(bool))work)(false); }

CASE(dlopen_of_a_cxx_plugin) {
    CHECK(!dlopen("libstdc++.so.6", RTLD_LAZY | RTLD_NOLOAD));
    for (int round = 0; round < 5; round++) {
        void *plugin = dlopen(PLUGIN, RTLD_NOW | RTLD_LOCAL);
        CHECK(plugin);
        char *(*work)(bool) = dlsym(plugin, "plugin_work");
        char *results[] = {join(start(call_plugin, work)), work(true)};
        CHECK(!dlerror() && dlclose(plugin) == 0);
        for (int i = 0; i < 2; i++) {
            CHECK(results[i] && strcmp(results[i], "plugin") == 0);
            free(results[i]);
        }
    }
}

CASE(dlopen_of_a_plugin_with_its_own_runtime) {
    void *plugin = dlopen(getenv("LIBRARY"), RTLD_NOW | RTLD_LOCAL);
    CHECK(plugin && !dlopen("libstdc++.so.6", RTLD_LAZY | RTLD_NOLOAD));
    bool (*catches_bad_alloc)(void) = dlsym(plugin, "catches_bad_alloc");
    CHECK(catches_bad_alloc());
}

// No call of the allocator is a cancellation point.
static void *allocate_while_cancelled(void *done) {
    pthread_cancel(pthread_self());
    // With a neighbour in the way, the block's pages have to move.
    void *block = grow_heap(), *neighbour = grow_heap(), *moved = realloc(block, 300 * MIB);
    CHECK(moved && moved != block);
    free(moved);
    free(neighbour);
    malloc_trim(0);
    unshare(CLONE_VM);
    *(bool *)done = true;
    pthread_testcancel();
    return NULL;
}

CASE(cancelled_threads) {
    bool done = false;
    CHECK(join(start(allocate_while_cancelled, &done)) == PTHREAD_CANCELED && done);
}

static void *report_while_cancelled(void *done) {
    FILE *nowhere = freopen("/dev/null", "w", stderr);
    CHECK(nowhere && setvbuf(nowhere, NULL, _IONBF, 0) == 0);
    pthread_cancel(pthread_self());
    malloc_stats();
    malloc_info(0, nowhere);
    *(bool *)done = true;
    pthread_testcancel();
    return NULL;
}

CASE(reports_cancel_no_thread) {
    bool done = false;
    CHECK(join(start(report_while_cancelled, &done)) == PTHREAD_CANCELED && done);
}

// The process ends with its last thread, which still has the descriptors to flush stdout to. The
// alarm would not end a process in which only the reclaimer is left, so a parent does.
static void in_a_child_that_must_end(void (*run)(void)) {
    pid_t child = fork();
    if (child == 0) {
        atexit(say_goodbye);
        run();
        return;
    }
    int status, waited = 0;
    while (waitpid(child, &status, WNOHANG) == 0) {
        if (++waited == 3000) kill(child, SIGKILL);
        usleep(10000);
    }
    CHECK(status == 0);
}

static void grow_and_exit(void) {
    grow_heap();
    pthread_exit(NULL);
}

CASE(main_thread_exits_last) { in_a_child_that_must_end(grow_and_exit); }

static void *outlive(void *main_thread) {
    join((pthread_t)main_thread);
    grow_heap();
    puts("worker");
    return NULL;
}

static void leave_a_worker(void) {
    start(outlive, (void *)pthread_self());
    grow_and_exit();
}

CASE(main_thread_exits_first) { in_a_child_that_must_end(leave_a_worker); }

static void *fork_and_return(void *unused) {
    in_a_child_that_must_end((void (*)(void))grow_heap);
    return NULL;
}

CASE(forked_thread_returns) { join(start(fork_and_return, NULL)); }

CASE(namespaces_need_one_thread) {
    // Unsharing the address space needs no privilege, and fails if another thread exists.
    for (int round = 0; round < 50; round++) {
        malloc(10 * MIB);
        errno = EDOM;
        CHECK(unshare(CLONE_VM) == 0 && errno == EDOM);
    }
    CHECK(setns(-1, 0) == -1 && errno == EBADF);
    // Where these are not permitted, they fail alike.
    int mounts = open("/proc/self/ns/mnt", O_RDONLY);
    printf("%d\n", setns(mounts, CLONE_NEWNS) == 0 ? 0 : errno);
    printf("%d\n", unshare(CLONE_NEWUSER) == 0 ? 0 : errno);
}

CASE(the_reclaimer_comes_back_after_unshare) {
    grow_heap();
    CHECK(status_of("Threads:") == 2);
    CHECK(unshare(CLONE_VM) == 0 && status_of("Threads:") == 1);
    grow_heap();
    CHECK(status_of("Threads:") == 2);
}

CASE(recording_changes_nothing) {
    calls_before_main_and_after_exit();
    dlopen_of_a_cxx_plugin();
    cancelled_threads();
    main_thread_exits_first();
}
