// A program that replaces only the basic operators, with blocks that `free` would refuse.

#include "case.h"

#include <new>

static int live;

void *operator new(size_t size, std::align_val_t align) {
    char *block = (char *)memalign(256, size + 256);
    if (!block) throw std::bad_alloc();
    live++;
    return block + 256;
}

void operator delete(void *block, std::align_val_t) noexcept {
    live--;
    free((char *)block - 256);
}

void *operator new(size_t size) { return operator new(size, std::align_val_t{16}); }

void operator delete(void *block) noexcept { operator delete(block, std::align_val_t{16}); }

template <class T> static void use() {
    int before = live;
    T *single[] = {new T, new (std::nothrow) T}, *arrays[] = {new T[3], new (std::nothrow) T[3]};
    CHECK(live == before + 4);
    for (T *block : single) delete block;
    for (T *block : arrays) delete[] block;
    CHECK(!new (std::nothrow) T[(1ul << 50) + before]);
    CHECK(live == before);
}

CASE(other_operators_go_through_the_programs_own) {
    struct Plain {
        char bytes[256];
        ~Plain() {}
    };
    struct alignas(256) Aligned : Plain {};
    use<Plain>();
    use<Aligned>();
}

// A look-up would clear the error, and would wait for any thread that is inside `dlopen`.
CASE(nothrow_new_leaves_the_loader_alone) {
    CHECK(!dlopen("/no such library", RTLD_NOW));
    delete new (std::nothrow) int;
    delete[] new (std::nothrow) int[3];
    CHECK(dlerror());
}
