// C++ that a C program loads, as Python does an extension: its runtime is not in the global scope.

#include <cstring>
#include <new>
#include <vector>

static thread_local char scratch[100000];
static thread_local std::vector<int> numbers(1000, 1);
static int handled;

// Returns a block for the caller to free, or null if `new` misbehaved.
extern "C" char *plugin_work(bool exhaust) {
    numbers.push_back(scratch[99999]++);
    if (!exhaust) return strdup("plugin");
    handled = 0;
    std::set_new_handler([] {
        if (++handled % 2 == 0) throw std::bad_alloc();
    });
    if (operator new(1ul << 60, std::nothrow) || handled != 2) return nullptr;
    std::set_new_handler(nullptr);
    try {
        operator new(1ul << 60);
    } catch (const std::bad_alloc &) {
        return strdup("plugin");
    }
    return nullptr;
}
