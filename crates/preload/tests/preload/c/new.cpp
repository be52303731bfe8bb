#include "case.h"

#include <initializer_list>
#include <new>

using std::nothrow;

static const size_t TOO_MUCH = 1ul << 60;
static const std::align_val_t PAGE{4096};

static void *(*const THROWING[])(size_t) = {
    [](size_t size) { return operator new(size); },
    [](size_t size) { return operator new[](size); },
    [](size_t size) { return operator new(size, PAGE); },
    [](size_t size) { return operator new[](size, PAGE); },
};

static void *(*const NOTHROW[])(size_t) = {
    [](size_t size) { return operator new(size, nothrow); },
    [](size_t size) { return operator new[](size, nothrow); },
    [](size_t size) { return operator new(size, PAGE, nothrow); },
    [](size_t size) { return operator new[](size, PAGE, nothrow); },
};

// For each of the four forms, its plain, sized and nothrow `delete`.
static void (*const DELETE[][3])(void *, size_t) = {
    {[](void *block, size_t) { operator delete(block); },
     [](void *block, size_t size) { operator delete(block, size); },
     [](void *block, size_t) { operator delete(block, nothrow); }},
    {[](void *block, size_t) { operator delete[](block); },
     [](void *block, size_t size) { operator delete[](block, size); },
     [](void *block, size_t) { operator delete[](block, nothrow); }},
    {[](void *block, size_t) { operator delete(block, PAGE); },
     [](void *block, size_t size) { operator delete(block, size, PAGE); },
     [](void *block, size_t) { operator delete(block, PAGE, nothrow); }},
    {[](void *block, size_t) { operator delete[](block, PAGE); },
     [](void *block, size_t size) { operator delete[](block, size, PAGE); },
     [](void *block, size_t) { operator delete[](block, PAGE, nothrow); }},
};

template <class Error> static bool throws(void *(*allocate)(size_t)) {
    try {
        allocate(TOO_MUCH);
    } catch (const Error &) {
        return true;
    }
    return false;
}

CASE(every_operator) {
    // Too little for any `delete` that frees nothing.
    limit_address_space(200 * MIB);
    for (int form = 0; form < 4; form++)
        for (auto allocate : {THROWING[form], NOTHROW[form]})
            for (auto release : DELETE[form])
                for (size_t size : {0ul, 1ul, 5000ul, 60 * MIB}) {
                    void *one = allocate(size), *other = allocate(size);
                    size_t align = form < 2 ? 16 : 4096;
                    CHECK(ALIGNED(one, align) && ALIGNED(other, align) && one != other);
                    CHECK(malloc_usable_size(one) >= size);
                    for (void *block : {one, other, (void *)nullptr}) release(block, size);
                }
}

CASE(failure_throws_or_gives_null) {
    for (auto allocate : THROWING) CHECK(throws<std::bad_alloc>(allocate));
    for (auto allocate : NOTHROW) CHECK(!allocate(TOO_MUCH));
}

static int calls;

static void give_up_at_the_third_call() {
    calls = 0;
    std::set_new_handler([] {
        if (++calls == 3) std::set_new_handler(nullptr);
    });
}

CASE(handler_runs_until_it_gives_up) {
    for (int form = 0; form < 4; form++) {
        give_up_at_the_third_call();
        CHECK(throws<std::bad_alloc>(THROWING[form]) && calls == 3);
        give_up_at_the_third_call();
        CHECK(!NOTHROW[form](TOO_MUCH) && calls == 3);
    }
    give_up_at_the_third_call();
    CHECK(!malloc(TOO_MUCH) && calls == 0);
}

CASE(handler_makes_room) {
    static void *reserve;
    limit_address_space(400 * MIB);
    std::set_new_handler([] {
        CHECK(++calls == 1);
        free(reserve);
    });
    for (int form = 0; form < 4; form++)
        for (auto allocate : {THROWING[form], NOTHROW[form]}) {
            calls = 0;
            CHECK(reserve = malloc(250 * MIB));
            void *block = allocate(250 * MIB);
            CHECK(block && calls == 1);
            DELETE[form][0](block, 0);
        }
}

CASE(handler_throws) {
    struct Own : std::bad_alloc {};
    std::set_new_handler([] { throw Own(); });
    for (auto allocate : THROWING) CHECK(throws<Own>(allocate));
    for (auto allocate : NOTHROW) CHECK(!allocate(TOO_MUCH));
}
