// Any call may start the reclaimer, also one that libc makes with its locks held.

#include "case.h"

#include <dirent.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/wait.h>

static void in_a_child(void (*run)(void)) {
    int status;
    pid_t child = fork();
    if (child == 0) {
        alarm(20);
        run();
        _exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void *nothing(void *unused) { return NULL; }

static void run_a_thread(void) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, nothing, NULL) == 0 && pthread_join(thread, NULL) == 0);
}

// Such defaults are copied with `malloc`, under a lock.
static void let_new_threads_take_signals(void) {
    pthread_attr_t defaults;
    sigset_t none;
    sigemptyset(&none);
    CHECK(pthread_attr_init(&defaults) == 0 && pthread_attr_setsigmask_np(&defaults, &none) == 0);
    CHECK(pthread_setattr_default_np(&defaults) == 0);
}

CASE(first_allocation_is_inside_pthread_create) {
    CHECK(malloc(32 * MIB));
    let_new_threads_take_signals();
    in_a_child(run_a_thread);
}

CASE(default_thread_attributes_send_it_no_signal) {
    sigset_t user, pending;
    sigemptyset(&user);
    sigaddset(&user, SIGUSR1);
    CHECK(sigprocmask(SIG_BLOCK, &user, NULL) == 0);
    let_new_threads_take_signals();
    CHECK(malloc(32 * MIB));
    kill(getpid(), SIGUSR1);
    // A reclaimer has run to its end by the time this returns.
    CHECK(unshare(CLONE_VM) == 0);
    CHECK(sigpending(&pending) == 0 && sigismember(&pending, SIGUSR1));
}

// The program's thread-locals are more than a usual stack holds.
#ifdef HUGE_THREAD_LOCALS
__thread char scratch[20 * MIB];
#endif

CASE(it_starts) { CHECK(malloc(32 * MIB) && status_of("Threads:") == 2); }

static pid_t the_other_thread(void) {
    DIR *threads = opendir("/proc/self/task");
    pid_t other = 0;
    for (struct dirent *entry; (entry = readdir(threads));)
        if (atoi(entry->d_name) && atoi(entry->d_name) != getpid()) other = atoi(entry->d_name);
    CHECK(closedir(threads) == 0 && other);
    return other;
}

// It takes a privilege to try.
CASE(it_is_no_real_time_thread) {
    struct sched_param lowest = {.sched_priority = 1};
    if (sched_setscheduler(0, SCHED_FIFO, &lowest) != 0) return;
    CHECK(malloc(32 * MIB));
    for (int waited = 0; sched_getscheduler(the_other_thread()) != SCHED_OTHER; waited++) {
        CHECK(waited < 2000);
        usleep(10000);
    }
    CHECK(sched_getscheduler(0) == SCHED_FIFO);
}

static void load_a_copy(const char *path) {
    char name[32];
    int file = open(path, O_RDONLY), copy = memfd_create("copy", 0);
    CHECK(sendfile(copy, file, NULL, 100 * MIB) > 0 && close(file) == 0);
    sprintf(name, "/proc/self/fd/%d", copy);
    CHECK(dlopen(name, RTLD_LAZY));
}

// The library's long search path takes the heap past the size at which the reclaimer starts.
static void grow_inside_dlopen(void) {
    // This allocates too, so its first call must not be the one that passes the size.
    CHECK(status_of("Threads:") == 1);
    while (mallinfo2().arena < 8 * MIB - 150000) CHECK(malloc(20000));
    CHECK(status_of("Threads:") == 1);
    CHECK(dlopen(getenv("WITH_LONG_PATH"), RTLD_NOW) && mallinfo2().arena >= 8 * MIB);
    CHECK(malloc(MIB) && status_of("Threads:") == 2);
}

// The loader's table of thread-local storage is a list of chunks, of about 64 libraries each.
CASE(heap_grows_while_the_loader_extends_its_table) {
    for (int loaded = 0; loaded < 80; loaded++) {
        in_a_child(grow_inside_dlopen);
        load_a_copy(getenv("LIBRARY"));
    }
}
