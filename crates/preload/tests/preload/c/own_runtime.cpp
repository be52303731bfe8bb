// A plugin that is linked with -static-libstdc++, and so has only the parts that it uses.

#include <new>

extern "C" bool catches_bad_alloc() {
    try {
#ifdef ALIGNED
        operator new(1ul << 60, std::align_val_t{64});
#else
        operator new(1ul << 60);
#endif
    } catch (const std::bad_alloc &) {
        return true;
    }
    return false;
}
