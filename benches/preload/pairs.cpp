// Makes COUNT pairs of calls in one PATTERN, and prints the CPU time of a pair in nanoseconds.

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <random>
#include <string>
#include <vector>

static void *written(void *block) {
    *static_cast<volatile char *>(block) = 1;
    return block;
}

template <class Round> static void run(long count, long pairs_a_round, Round round) {
    round();
    std::clock_t start = std::clock();
    for (long done = 0; done < count; done += pairs_a_round) round();
    std::printf("%.1f\n", 1e9 * (std::clock() - start) / CLOCKS_PER_SEC / count);
}

// Allocates `live` blocks of 16 to 512 bytes, and frees them in a random order.
static void batch(long count, long live) {
    std::mt19937 random;
    std::vector<unsigned> sizes(live), order(live);
    std::vector<void *> blocks(live);
    for (long i = 0; i < live; i++) sizes[i] = 16 + random() % 497, order[i] = i;
    std::shuffle(order.begin(), order.end(), random);
    run(count, live, [&] {
        for (long i = 0; i < live; i++) blocks[i] = written(std::malloc(sizes[i]));
        for (unsigned i : order) std::free(blocks[i]);
    });
}

int main(int given, char **arguments) {
    std::string pattern = given == 3 ? arguments[1] : "";
    long count = given == 3 ? std::atol(arguments[2]) : 0;
    if (pattern == "malloc") run(count, 1, [] { std::free(written(std::malloc(64))); });
    else if (pattern == "calloc") run(count, 1, [] { std::free(written(std::calloc(1, 64))); });
    else if (pattern == "new") run(count, 1, [] { operator delete(written(operator new(64)), 64); });
    else if (pattern == "batch") batch(count, 1000);
    else if (pattern == "cold") batch(count, 100000);
    else if (pattern == "tensor")
        run(count, 1, [] {
            void *block;
            if (posix_memalign(&block, 64, 1 << 20) != 0) std::abort();
            std::free(written(block));
        });
    else return std::fputs("usage: pairs malloc|calloc|new|batch|cold|tensor COUNT\n", stderr), 2;
}
