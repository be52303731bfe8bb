/* Closes the library while a thread's cache, a block and the reclaimer thread still need it. */

#define _POSIX_C_SOURCE 200809L
#include <assert.h>
#include <dlfcn.h>
#include <pthread.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static void *(*allocate)(size_t, size_t);
static void (*release)(void *);
static pthread_barrier_t barrier;

static void *load(void) {
    void *library = dlopen("libtensalloc.so", RTLD_NOW | RTLD_LOCAL);
    assert(library);
    *(void **)&allocate = dlsym(library, "tensalloc_alloc");
    *(void **)&release = dlsym(library, "tensalloc_free");
    assert(allocate && release);
    return library;
}

static void *outlive_the_library(void *unused) {
    pthread_barrier_wait(&barrier); /* It was running before the library was loaded. */
    for (int i = 0; i < 1000; i++) release(allocate(48, 0));
    assert(!allocate(1, 3));
    pthread_barrier_wait(&barrier);
    pthread_barrier_wait(&barrier);
    return unused;
}

int main(void) {
    pthread_t thread;
    assert(!dlopen("libtensalloc.so", RTLD_NOW | RTLD_NOLOAD));
    assert(!pthread_barrier_init(&barrier, NULL, 2));
    assert(!pthread_create(&thread, NULL, outlive_the_library, NULL));
    void *library = load();
    pthread_barrier_wait(&barrier);
    char *block = memset(allocate(32 << 20, 0), 1, 32 << 20);
    pthread_barrier_wait(&barrier);
    assert(!dlclose(library));
    pthread_barrier_wait(&barrier);
    assert(!pthread_join(thread, NULL));

    int status;
    if (fork() == 0) _exit(0);
    assert(wait(&status) > 0 && status == 0);

    library = load();
    assert(block[12345] == 1);
    release(block);
    return dlclose(library);
}
