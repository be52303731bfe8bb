// A plugin that trades blocks with libc and with its host.

#include <stdlib.h>
#include <string.h>

char *trade(char *from_host) {
    char *copy = strdup(from_host);
    free(from_host);
    return realloc(copy, 100000);
}
