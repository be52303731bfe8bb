// A library whose constructor runs before the preloaded one's, and whose destructor runs after.

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

char *early_small, *early_large;

static void *allocate(void *text) { return strdup(text); }

static void in_fork(void) { free(allocate("in a fork handler")); }

__attribute__((constructor)) static void construct(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, allocate, "early");
    pthread_join(thread, (void **)&early_small);
    early_large = realloc(strcpy(calloc(1, 100), "large"), 20 << 20);
    pthread_atfork(in_fork, in_fork, in_fork);
}

__attribute__((destructor)) static void destruct(void) {
    puts(realloc(allocate("destructor"), 30 << 20));
}
