#include "case.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

// Each side of the boundaries between kinds of block.
static const size_t SIZES[] = {1, 8, 16, 17, 128, 129, 1000, 4096, 16384, 16385, 70000, MIB, 9 * MIB};

CASE(size_zero) {
    void *aligned = NULL;
    CHECK(posix_memalign(&aligned, 64, 0) == 0);
    void *blocks[] = {
        malloc(0), malloc(0), calloc(0, 8), calloc(8, 0), calloc(0, SIZE_MAX), realloc(NULL, 0),
        reallocarray(NULL, 0, 8), memalign(64, 0), aligned_alloc(64, 0), valloc(0), pvalloc(0), aligned,
    };
    for (size_t i = 0; i < COUNT(blocks); i++) {
        CHECK(ALIGNED(blocks[i], 16));
        for (size_t j = 0; j < i; j++) CHECK(blocks[i] != blocks[j]);
    }
    for (size_t i = 0; i < COUNT(blocks); i++) free(blocks[i]);
    free(NULL);
    CHECK(malloc_usable_size(NULL) == 0);

    // Resizing to zero frees the block, and is no failure.
    limit_address_space(256 * MIB);
    for (int i = 0; i < 1000; i++) {
        void *one = malloc(MIB), *other = malloc(MIB);
        CHECK(one && other);
        FAILS(realloc(one, 0), 0);
        FAILS(reallocarray(other, 5, 0), 0);
    }
}

CASE(every_size_is_aligned_and_usable) {
    for (size_t size = 1; size < 20 * MIB; size += 1 + size / 16) {
        char *blocks[3];
        for (int i = 0; i < 3; i++) {
            blocks[i] = malloc(size);
            CHECK(ALIGNED(blocks[i], 16) && malloc_usable_size(blocks[i]) >= size);
            memset(blocks[i], i + 1, malloc_usable_size(blocks[i]));
        }
        for (int i = 0; i < 3; i++) {
            CHECK(all_are(blocks[i], i + 1, malloc_usable_size(blocks[i])));
            free(blocks[i]);
        }
    }
}

CASE(calloc_zeroes_dirty_memory) {
    for (size_t i = 0; i < COUNT(SIZES); i++)
        for (int round = 0; round < 20; round++) {
            void *block = calloc(SIZES[i], 1);
            CHECK(ALIGNED(block, 16) && all_are(block, 0, SIZES[i]));
            free(memset(block, 0xff, malloc_usable_size(block)));
        }
}

CASE(products_that_overflow) {
    // The first three wrap to sizes that could be had.
    const size_t pairs[][2] = {
        {1ul << 32, 1ul << 32}, {SIZE_MAX / 2 + 2, 2}, {SIZE_MAX, SIZE_MAX}, {3, SIZE_MAX / 2}};
    char *block = strdup("kept");
    for (size_t i = 0; i < COUNT(pairs); i++) {
        FAILS(calloc(pairs[i][0], pairs[i][1]), ENOMEM);
        FAILS(reallocarray(NULL, pairs[i][0], pairs[i][1]), ENOMEM);
        FAILS(reallocarray(block, pairs[i][0], pairs[i][1]), ENOMEM);
    }
    block = reallocarray(block, 300, 100);
    CHECK(strcmp(block, "kept") == 0 && malloc_usable_size(block) >= 30000);
}

CASE(impossible_sizes) {
    const size_t sizes[] = {1ul << 58, PTRDIFF_MAX - 4096, PTRDIFF_MAX, 1ul << 63, SIZE_MAX - 15, SIZE_MAX};
    for (size_t i = 0; i < COUNT(sizes); i++) {
        void *out = &out;
        FAILS(malloc(sizes[i]), ENOMEM);
        FAILS(calloc(1, sizes[i]), ENOMEM);
        FAILS(memalign(4096, sizes[i]), ENOMEM);
        FAILS(aligned_alloc(64, sizes[i]), ENOMEM);
        FAILS(valloc(sizes[i]), ENOMEM);
        FAILS(pvalloc(sizes[i]), ENOMEM);
        CHECK(posix_memalign(&out, 64, sizes[i]) == ENOMEM && out == &out);
        for (size_t j = 0; j < COUNT(SIZES); j++) {
            void *block = memset(malloc(SIZES[j]), 7, SIZES[j]);
            FAILS(realloc(block, sizes[i]), ENOMEM);
            CHECK(all_are(block, 7, SIZES[j]));
            free(block);
        }
    }
}

CASE(realloc_keeps_contents) {
    static unsigned char pattern[10 * MIB];
    for (size_t i = 0; i < sizeof pattern; i++) pattern[i] = i % 251;
    for (size_t align = 16; align <= 65536; align *= 64)
        for (size_t from = 0; from < COUNT(SIZES); from++)
            for (size_t to = 0; to < COUNT(SIZES); to++) {
                void *block = memalign(align, SIZES[from]);
                // Programs use the spare bytes, and expect to keep them.
                size_t usable = malloc_usable_size(block);
                block = realloc(memcpy(block, pattern, usable), SIZES[to]);
                CHECK(ALIGNED(block, 16) && malloc_usable_size(block) >= SIZES[to]);
                CHECK(memcmp(block, pattern, usable < SIZES[to] ? usable : SIZES[to]) == 0);
                free(block);
            }
}

static void use_aligned(char *block, size_t align, size_t size) {
    CHECK(ALIGNED(block, align) && ALIGNED(block, 16) && malloc_usable_size(block) >= size);
    block[0] = block[malloc_usable_size(block) - 1] = 1;
}

CASE(aligned_variants) {
    size_t page = getpagesize();
    for (size_t i = 0; i < COUNT(SIZES); i++) {
        size_t size = SIZES[i];
        for (size_t align = 8; align <= 64 * MIB; align *= 2) {
            void *blocks[3] = {memalign(align, size), aligned_alloc(align, size)};
            CHECK(posix_memalign(&blocks[2], align, size) == 0);
            for (int j = 0; j < 3; j++) use_aligned(blocks[j], align, size);
            for (int j = 0; j < 3; j++) free(blocks[j]);
        }
        use_aligned(valloc(size), page, size);
        use_aligned(pvalloc(size), page, (size + page - 1) / page * page);
    }
}

CASE(odd_alignments) {
    const size_t rounded[][2] = {{0, 16}, {1, 16}, {3, 16}, {4, 16}, {24, 32}, {100, 128}, {5000, 8192}};
    void *out = &out;
    for (size_t i = 0; i < COUNT(rounded); i++) {
        for (int j = 0; j < 4; j++) use_aligned(memalign(rounded[i][0], 10), rounded[i][1], 10);
        errno = 0;
        CHECK(posix_memalign(&out, rounded[i][0], 10) == EINVAL && out == &out && errno == 0);
        // This depends on glibc's version.
        void *block = aligned_alloc(rounded[i][0], 10);
        printf("%d %d\n", ALIGNED(block, rounded[i][1]), errno);
    }
    FAILS(memalign(SIZE_MAX / 2 + 2, 1), EINVAL);
    for (int shift = 58; shift < 64; shift++) {
        FAILS(memalign(1ul << shift, 1), ENOMEM);
        CHECK(posix_memalign(&out, 1ul << shift, 1) == ENOMEM && out == &out);
    }
}

CASE(address_space_runs_out) {
    limit_address_space(128 * MIB);
    for (size_t size = 1000; size < 4 * MIB; size *= 60) {
        void **last = NULL, **block;
        size_t total = 0;
        for (errno = 0; (block = malloc(size)); last = block, total += size) *block = last;
        CHECK(errno == ENOMEM && total > 64 * MIB);
        CHECK((last = realloc(last, 8)));
        for (; last; last = block) {
            block = *last;
            free(last);
        }
    }
}

CASE(trim_returns_memory) {
    static void *blocks[16384];
    size_t before = resident();
    for (size_t i = 0; i < COUNT(blocks); i++) blocks[i] = memset(malloc(4000), 1, 4000);
    CHECK(resident() > before + 48 * MIB);
    for (size_t i = 0; i < COUNT(blocks) - 1; i++) free(blocks[i]);
    CHECK(malloc_trim(0) == 1);
    CHECK(resident() < before + 6 * MIB && all_are(blocks[COUNT(blocks) - 1], 1, 4000));
}

static size_t in_use(void) {
    struct mallinfo info = mallinfo();
    return info.uordblks + info.hblkhd;
}

CASE(statistics) {
    size_t before = in_use(), length;
    void *block = malloc(10 * MIB);
    CHECK(in_use() >= before + 10 * MIB && in_use() < before + 11 * MIB);
    free(block);
    CHECK(in_use() < before + MIB);
    CHECK(mallopt(M_ARENA_MAX, 1) == 1);

    char *text;
    FILE *real = stderr, *stream = open_memstream(&text, &length);
    CHECK(malloc_info(1, stream) != 0 && malloc_info(0, stream) == 0);
    stderr = stream;
    malloc_stats();
    stderr = real;
    fclose(stream);
    CHECK(strstr(text, "<malloc version=") == text && strstr(text, "</malloc>\n"));
    CHECK(strstr(text, "in use bytes"));
}

CASE(libc_and_its_aliases_share_the_heap) {
    void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
    void *__libc_memalign(size_t, size_t), __libc_free(void *);
    free(__libc_malloc(10));
    free(__libc_calloc(10, 10));
    free(__libc_memalign(256, 10));
    __libc_free(__libc_realloc(malloc(10), 100000));

    char *line = malloc(2), *text;
    size_t room = 2;
    CHECK(asprintf(&text, "%50000d\n", 1) == 50001);
    CHECK(getline(&line, &room, fmemopen(text, 50001, "r")) == 50001 && strcmp(line, text) == 0);
    free(line);
    free(text);
    free(realpath(".", NULL));
}

// Every call that can succeed, on slow and fast paths.
static void *keep_errno(void *unused) {
    errno = EDOM;
    for (size_t i = 0; i < COUNT(SIZES); i++)
        for (int round = 0; round < 8; round++) {
            void *blocks[5] = {malloc(SIZES[i]), calloc(SIZES[i], 4), memalign(8192, SIZES[i])};
            CHECK(posix_memalign(&blocks[3], 64, SIZES[i]) == 0);
            blocks[4] = realloc(memset(malloc(SIZES[i]), 1, SIZES[i]), 3 * SIZES[i]);
            CHECK(errno == EDOM);
            for (int j = 0; j < 5; j++) {
                CHECK(malloc_usable_size(blocks[j]) >= SIZES[i]);
                free(blocks[j]);
            }
            CHECK(errno == EDOM);
        }
    malloc_trim(0);
    CHECK(errno == EDOM);
    return NULL;
}

// As its manual says. glibc's own sets it.
CASE(posix_memalign_fails_without_errno) {
    void *out;
    errno = EDOM;
    CHECK(posix_memalign(&out, 64, SIZE_MAX / 4) == ENOMEM && errno == EDOM);
}

CASE(errno_survives_failing_system_calls) {
#define REFUSE(call) \
    BPF_JUMP(BPF_JMP | BPF_JEQ, call, 0, 1), BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EPERM)
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        REFUSE(SYS_madvise), REFUSE(SYS_mremap), REFUSE(SYS_mincore), REFUSE(SYS_openat),
        REFUSE(SYS_tgkill), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {COUNT(rules), rules};
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0);
    pthread_t thread;
    keep_errno(NULL);
    CHECK(pthread_create(&thread, NULL, keep_errno, NULL) == 0 && pthread_join(thread, NULL) == 0);
}

// Whatever the heap writes into a freed block, a program may write into a live one.
CASE(live_blocks_may_look_freed) {
    for (int round = 0; round < 2000; round++) {
        char freed[48], *keep = malloc(48), *block = malloc(48);
        free(block);
        memcpy(freed, block, 48);
        block = memcpy(malloc(48), freed, 48);
        block = realloc(block, round % 2 ? 40 : 400);
        CHECK(memcmp(block, freed, 40) == 0);
        free(block);
    }
}
