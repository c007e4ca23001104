/* The allocator of array data. Freed blocks are kept by size class, since fresh pages cost several
 * times as much to fill as used ones. Any thread may call it, with or without the GIL. */
#include "engine.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/mman.h>

#define MEBIBYTE (INT64_C(1) << 20)
#define LARGEST_BLOCK (INT64_C(1) << 47)
#define HUGE_PAGE (2 * MEBIBYTE)
#define MOST_KEPT (256 * MEBIBYTE)
#define KEPT_ABOVE_PEAK (8 * MEBIBYTE) /* how far kept blocks may raise the peak of used ones */

enum {
    CACHE_LINE = 64,
    TINY = 128, /* up to here classes are 16 bytes apart, and blocks not aligned to a line */
    SMALL = 1 << 16,
    STEPS = 8, /* classes for each doubling */
    CLASSES = 48 * STEPS,
    MOST_PER_CLASS = 64,
    STAGGER = 17 * CACHE_LINE,
    STAGGER_COUNT = 32,
};

/* Lies just before a block's data. */
typedef struct Header {
    struct Header *next;
    uint32_t size_class;
    uint32_t offset; /* of the data, from the start of the allocation */
} Header;

static struct {
    atomic_bool locked;
    int64_t used, peak, kept;
    Header *free[CLASSES];
    uint8_t counts[CLASSES];
} heap;

static PyObject *numpy_handler;

static void lock(void)
{
    while (atomic_exchange_explicit(&heap.locked, true, memory_order_acquire))
        for (int spins = 0; atomic_load_explicit(&heap.locked, memory_order_relaxed); spins++)
            spins < 100 ? spin_pause() : (void)sched_yield();
}

static void unlock(void)
{
    atomic_store_explicit(&heap.locked, false, memory_order_release);
}

static uint32_t class_of(int64_t bytes)
{
    if (bytes <= TINY)
        return bytes ? (bytes - 1) / (TINY / STEPS) : 0;
    int doublings = 63 - __builtin_clzll((bytes - 1) / TINY);
    return doublings * STEPS + ((bytes - 1) >> doublings) / (TINY / STEPS);
}

static int64_t capacity_of(uint32_t size_class)
{
    if (size_class < STEPS)
        return (size_class + 1) * (TINY / STEPS);
    return (int64_t)(STEPS + size_class % STEPS + 1) * (TINY / STEPS) << (size_class / STEPS - 1);
}

static Header *header_of(const void *data)
{
    return (Header *)data - 1;
}

static size_t mapping_size(int64_t capacity)
{
    return capacity + HUGE_PAGE + STAGGER * STAGGER_COUNT + CACHE_LINE;
}

static char *align_up(char *address, uintptr_t alignment)
{
    return address + -(uintptr_t)address % alignment;
}

static Header *obtain(uint32_t size_class)
{
    static atomic_uint mappings;
    int64_t capacity = capacity_of(size_class);
    char *start, *data;
    if (capacity < HUGE_PAGE) {
        size_t alignment = capacity <= TINY ? sizeof(Header) : CACHE_LINE;
        if (!(start = malloc(capacity + alignment)))
            return NULL;
        data = align_up(start + sizeof(Header), alignment);
    }
    else {
        start = mmap(NULL, mapping_size(capacity), PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (start == MAP_FAILED)
            return NULL;
        data = align_up(start, HUGE_PAGE);
#ifdef MADV_HUGEPAGE
        madvise(data, capacity / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
#endif
        /* Arrays that start alike within a page would compete for the same sets of the caches. */
        data += CACHE_LINE + mappings++ % STAGGER_COUNT * STAGGER;
    }
    *header_of(data) = (Header){NULL, size_class, data - start};
    return header_of(data);
}

static void give_back(Header *blocks)
{
    while (blocks) {
        Header header = *blocks;
        char *start = (char *)(blocks + 1) - header.offset;
        int64_t capacity = capacity_of(header.size_class);
        capacity < HUGE_PAGE ? free(start) : (void)munmap(start, mapping_size(capacity));
        blocks = header.next;
    }
}

static Header *take_kept(uint32_t size_class)
{
    Header *block = heap.free[size_class];
    if (block) {
        heap.free[size_class] = block->next;
        heap.counts[size_class]--;
        heap.kept -= capacity_of(size_class);
    }
    return block;
}

/* Unlinks the largest kept blocks until at most `limit` bytes remain. The lock is held. */
static Header *evict(int64_t limit)
{
    Header *evicted = NULL, *block;
    for (int size_class = CLASSES - 1; size_class >= 0 && heap.kept > limit; size_class--)
        while (heap.kept > limit && (block = take_kept(size_class))) {
            block->next = evicted;
            evicted = block;
        }
    return evicted;
}

int64_t memory_trim(void)
{
    lock();
    int64_t bytes = heap.kept;
    Header *evicted = evict(0);
    heap.peak = heap.used;
    unlock();
    give_back(evicted);
    return bytes;
}

void *block_allocate(int64_t bytes)
{
    if (bytes < 0 || bytes > LARGEST_BLOCK)
        return NULL;
    uint32_t size_class = class_of(bytes);
    lock();
    Header *block = take_kept(size_class), *evicted = NULL;
    heap.used += capacity_of(size_class);
    if (heap.used > heap.peak)
        heap.peak = heap.used;
    if (!block)
        evicted = evict(heap.peak + heap.peak / 16 + KEPT_ABOVE_PEAK - heap.used);
    unlock();
    give_back(evicted);
    if (block || (block = obtain(size_class)) || (memory_trim() && (block = obtain(size_class))))
        return block + 1;
    lock();
    heap.peak = heap.used -= capacity_of(size_class);
    unlock();
    return NULL;
}

void block_free(void *data)
{
    if (!data)
        return;
    Header *block = header_of(data), *evicted = block;
    int64_t capacity = capacity_of(block->size_class);
    block->next = NULL;
    lock();
    heap.used -= capacity;
    if (capacity <= MOST_KEPT && heap.counts[block->size_class] < MOST_PER_CLASS) {
        evicted = evict(MOST_KEPT - capacity);
        block->next = heap.free[block->size_class];
        heap.free[block->size_class] = block;
        heap.counts[block->size_class]++;
        heap.kept += capacity;
    }
    unlock();
    give_back(evicted);
}

bool block_suits(const void *data, int64_t bytes)
{
    return header_of(data)->size_class == class_of(bytes);
}

bool block_is_small(const void *data)
{
    return header_of(data)->size_class <= class_of(SMALL);
}

/* NumPy's view of the allocator, through which a result owns its block like any other array. */

static void *handler_malloc(void *context, size_t bytes)
{
    return block_allocate(bytes);
}

static void *handler_calloc(void *context, size_t count, size_t size)
{
    size_t bytes;
    void *data = __builtin_mul_overflow(count, size, &bytes) ? NULL : block_allocate(bytes);
    return data ? memset(data, 0, bytes) : NULL;
}

static void *handler_realloc(void *context, void *old, size_t bytes)
{
    void *data = block_allocate(bytes);
    if (data && old) {
        memcpy(data, old, Py_MIN((int64_t)bytes, capacity_of(header_of(old)->size_class)));
        block_free(old);
    }
    return data;
}

static void handler_free(void *context, void *data, size_t bytes)
{
    block_free(data);
}

void block_give_to_array(PyObject *array)
{
    ((PyArrayObject_fields *)array)->mem_handler = Py_NewRef(numpy_handler);
    PyArray_ENABLEFLAGS((PyArrayObject *)array, NPY_ARRAY_OWNDATA);
}

int memory_init(void)
{
    static PyDataMem_Handler handler = {
        "framefuse", 1, {NULL, handler_malloc, handler_calloc, handler_realloc, handler_free}};
    pthread_atfork(lock, unlock, unlock);
    numpy_handler = PyCapsule_New(&handler, "mem_handler", NULL);
    return numpy_handler ? 0 : -1;
}
