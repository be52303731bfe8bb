// A library with a thread-local, for the loader to give a number to.

#include <math.h>

__thread double angle;

// It needs another library, so the loader has a search path to copy.
double sine(void) { return sin(angle); }
