/* Calls that meet another thread's fork, or a request to cancel their own. */

#define _POSIX_C_SOURCE 200809L
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

enum { LITE_ATLAS = 3 };

/* Each is a point where a thread can be cancelled. */
static void report(void) { tensalloc_lite_alloc(LITE_ATLAS, 0, 1, 0); }
static void close_file(void *file) { *(int *)file = close(*(int *)file); }

static void *be_cancelled(void *file) {
    tensalloc_storage *storage;
    OK(tensalloc_storage_foreign(TENSALLOC_HOST, NULL, NULL, 0, 0, close_file, file, &storage));
    pthread_cancel(pthread_self());
    report();
    tensalloc_storage_release(storage);
    pthread_testcancel();
    return NULL;
}

static void a_cancellation_waits_for_the_call(void) {
    int file = open("/dev/null", O_RDONLY);
    pthread_t thread;
    void *result;
    CHECK(!pthread_create(&thread, NULL, be_cancelled, &file) && !pthread_join(thread, &result));
    CHECK(result == PTHREAD_CANCELED && file == 0);
}

static void *report_forever(void *unused) {
    for (;;) report();
    return unused;
}

/* The thread ends up in the middle of a report, since nobody reads the pipe. */
static int a_child_reports_while_its_parent_does(void) {
    int ends[2], status;
    pthread_t thread;
    CHECK(!pipe(ends) && dup2(ends[1], STDERR_FILENO) >= 0);
    CHECK(!pthread_create(&thread, NULL, report_forever, NULL));
    struct pollfd room = {ends[1], POLLOUT, 0};
    while (poll(&room, 1, 0) > 0) poll(NULL, 0, 1);
    poll(NULL, 0, 50);
    if (fork() == 0) {
        alarm(20);
        dup2(STDOUT_FILENO, STDERR_FILENO);
        report();
        _exit(0);
    }
    return wait(&status) > 0 && status == 0;
}

int main(int count, char **arguments) {
    CHECK(count == 2);
    if (!strcmp(arguments[1], "fork")) _exit(!a_child_reports_while_its_parent_does());
    a_cancellation_waits_for_the_call();
    return 0;
}
