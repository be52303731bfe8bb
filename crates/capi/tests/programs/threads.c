/* Calls that meet another thread's fork, or a request to cancel their own. */

#define _POSIX_C_SOURCE 200809L
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "dlpack.h"

enum { LITE_ATLAS = 3 };

/* Each is a point where a thread can be cancelled. */
static void report(void) { tensalloc_lite_alloc(LITE_ATLAS, 0, 1, 0); }
static void close_file(void *file) { *(int *)file = close(*(int *)file); }

static void close_tensors_file(struct DLManagedTensorVersioned *tensor) { close_file(tensor->context); }

/* Closes three files: as a storage's owner, as an imported tensor's, and behind an exported one. */
static void *be_cancelled(void *context) {
    int *files = context;
    float element = 0;
    struct DLManagedTensorVersioned tensors[2], *exported;
    tensalloc_storage *owned, *imported[2];
    OK(tensalloc_storage_foreign(TENSALLOC_HOST, NULL, NULL, 0, 0, close_file, &files[2], &owned));
    for (int i = 0; i < 2; i++) {
        tensors[i] = (struct DLManagedTensorVersioned){
            .major = 1, .context = &files[i], .deleter = close_tensors_file, .data = &element,
            .device_type = DL_CPU, .code = DL_FLOAT, .bits = 32, .lanes = 1};
        OK(tensalloc_storage_from_dlpack(&tensors[i], NULL, &imported[i]));
    }
    OK(tensalloc_storage_to_dlpack(imported[1], DL_FLOAT, 32, 0, NULL, NULL, 0, &exported));
    pthread_cancel(pthread_self());
    report();
    tensalloc_storage_release(owned);
    tensalloc_storage_release(imported[0]);
    tensalloc_storage_release(imported[1]);
    exported->deleter(exported);
    pthread_testcancel();
    return NULL;
}

static void a_cancellation_waits_for_the_call(void) {
    int files[3];
    pthread_t thread;
    void *result;
    for (int i = 0; i < 3; i++) files[i] = open("/dev/null", O_RDONLY);
    CHECK(!pthread_create(&thread, NULL, be_cancelled, files) && !pthread_join(thread, &result));
    CHECK(result == PTHREAD_CANCELED && files[0] == 0 && files[1] == 0 && files[2] == 0);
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
