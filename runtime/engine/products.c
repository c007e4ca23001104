/* Real matrix products, on the pool.
 *
 * BLAS copies both operands before it starts, takes a batch one matrix at a time, and leaves its
 * own threads spinning on the cores that the next kernel needs. Each element here is summed in an
 * order that depends on the shapes alone, however the work is shared out. */
#include "products.h"

#if defined(__x86_64__)

enum {
    TILE_ROWS = 6,
    DEPTH = 256,         /* of a panel of B */
    STREAMED_DEPTH = 16, /* the rows of B that are read side by side when A has few rows */
    FEW_ROWS = 12,
    BLOCK_ROWS = 192,    /* with DEPTH columns of A, these stay in the second-level cache */
    TALL_BLOCK_ROWS = 264, /* of floats, where B comes from afar */
    PADDING = 16,        /* after each row of a copy of A, so that they fall in different sets */
    CACHE_LINE = 64,
    MANY_COLUMNS = 256,  /* enough to repay a copy of A for each thread */
    DISTANT_BYTES = 256 << 10, /* an operand of this size does not stay in the second-level cache */
    COLUMN_STEP = 32,    /* a multiple of the width of any panel */
    CACHED_BYTES = 24 << 10,
    WORK_PER_CHUNK = 1 << 19, /* multiplications, times the size of an element over four */
    CHUNKS_PER_THREAD = 4,
    LARGE = 384, /* if every side is this long, BLAS makes up for its copies */
};

#define UNROLLED _Pragma("GCC unroll 8")

/* Strides are in elements. */
typedef struct {
    char *data;
    int64_t down, across;
} Matrix;

typedef struct {
    Matrix a, b, c;
    int64_t rows, inner, columns, depth;
    Matrix bias; /* a row to add to each of C's, if it has data */
    bool packs_b, looks_ahead;
} Block;

static inline Matrix from(Matrix matrix, int64_t row, int64_t column, int64_t item_size)
{
    matrix.data += (row * matrix.down + column * matrix.across) * item_size;
    return matrix;
}

static inline Matrix transposed(Matrix matrix)
{
    return (Matrix){matrix.data, matrix.across, matrix.down};
}

static inline int64_t divide_up(int64_t count, int64_t size)
{
    return (count + size - 1) / size;
}

#include "product_copies.h"

#define VECTOR_BYTES 32
#define TARGET "avx2,fma"
#define REAL float
#define NAME(stem) stem##_avx2_float
#include "product_blocks.h"
#define REAL double
#define NAME(stem) stem##_avx2_double
#include "product_blocks.h"
#undef VECTOR_BYTES
#undef TARGET

#define VECTOR_BYTES 64
#define TARGET "avx512f,fma"
#define REAL float
#define NAME(stem) stem##_avx512_float
#include "product_blocks.h"
#define REAL double
#define NAME(stem) stem##_avx512_double
#include "product_blocks.h"

typedef void (*Routine)(const Block *block, void *room_for_a);

/* A unit is one block of one matrix of the batch, and a chunk is a run of units. */
typedef struct {
    Routine routine;
    Block whole;
    int64_t item_size;
    int batch_axes;
    const int64_t *batch_shape, *batch_strides[3];
    int64_t block_rows, block_columns, row_blocks, column_blocks, units, chunks;
    bool packs_a;
} Product;

static Routine routine_for(int type)
{
    if (type != NPY_FLOAT && type != NPY_DOUBLE)
        return NULL;
    if (__builtin_cpu_supports("avx512f"))
        return type == NPY_FLOAT ? block_avx512_float : block_avx512_double;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return type == NPY_FLOAT ? block_avx2_float : block_avx2_double;
    return NULL;
}

static Block block_of(const Product *product, int64_t unit)
{
    Block block = product->whole;
    int64_t size = product->item_size;
    int64_t column = unit % product->column_blocks * product->block_columns;
    unit /= product->column_blocks;
    int64_t row = unit % product->row_blocks * product->block_rows;
    unit /= product->row_blocks;
    for (int axis = product->batch_axes; axis--; unit /= product->batch_shape[axis]) {
        int64_t bytes = unit % product->batch_shape[axis] * size;
        block.a.data += bytes * product->batch_strides[0][axis];
        block.b.data += bytes * product->batch_strides[1][axis];
        block.c.data += bytes * product->batch_strides[2][axis];
    }
    block.a = from(block.a, row, 0, size);
    block.b = from(block.b, 0, column, size);
    block.c = from(block.c, row, column, size);
    if (block.bias.data)
        block.bias = from(block.bias, 0, column, size);
    block.rows = Py_MIN(product->block_rows, block.rows - row);
    block.columns = Py_MIN(product->block_columns, block.columns - column);
    return block;
}

static int run_chunk(void *argument, int64_t chunk)
{
    const Product *product = argument;
    int64_t bytes = product->block_rows * (product->whole.depth + PADDING) * product->item_size;
    void *room_for_a = product->packs_a ? block_allocate(bytes) : NULL; /* it can do without */
    int64_t stop = (chunk + 1) * product->units / product->chunks;
    take_float_errors();
    for (int64_t unit = chunk * product->units / product->chunks; unit < stop; unit++) {
        Block block = block_of(product, unit);
        product->routine(&block, room_for_a);
    }
    if (room_for_a)
        block_free(room_for_a);
    return take_float_errors();
}

/* C is written along its rows, so a column of it, or one in Fortran order, is turned. A bias
 * lies along the rows as they are. */
static void orient(Product *product)
{
    Block *whole = &product->whole;
    if (whole->bias.data || (whole->columns > 1 && whole->c.across == 1))
        return;
    *whole = (Block){transposed(whole->b), transposed(whole->a), transposed(whole->c),
                     whole->columns, whole->inner, whole->rows};
    const int64_t *strides = product->batch_strides[0];
    product->batch_strides[0] = product->batch_strides[1];
    product->batch_strides[1] = strides;
}

/* Matrices that lie one below the other and share their B are one matrix. */
static void stack_batch(Product *product)
{
    Block *whole = &product->whole;
    for (; product->batch_axes; product->batch_axes--) {
        int axis = product->batch_axes - 1;
        int64_t a = product->batch_strides[0][axis], c = product->batch_strides[2][axis];
        if (product->batch_shape[axis] == 1)
            continue;
        if (whole->rows == 1)
            whole->a.down = a, whole->c.down = c;
        bool continues = a == whole->rows * whole->a.down && c == whole->rows * whole->c.down;
        if (product->batch_strides[1][axis] || !continues)
            return;
        whole->rows *= product->batch_shape[axis];
    }
}

static void cut_into_blocks(Product *product, int64_t batch)
{
    const Block *whole = &product->whole;
    double work = (double)batch * whole->rows * whole->inner * whole->columns * product->item_size / 4;
    int64_t threads = pool_thread_count();
    int64_t wanted = Py_MAX(Py_MIN(work / WORK_PER_CHUNK, threads), 1);

    /* Each block copies its part of B, so it keeps as many rows as it can. */
    bool is_tall = whole->looks_ahead && product->item_size == 4;
    int64_t blocks = divide_up(whole->rows, is_tall ? TALL_BLOCK_ROWS : BLOCK_ROWS);
    bool is_wide = whole->looks_ahead && whole->columns >= Py_MAX(whole->rows, MANY_COLUMNS * wanted);
    int64_t spare = Py_MAX(whole->rows / (8 * TILE_ROWS), 1);
    if (!is_wide && batch * blocks < CHUNKS_PER_THREAD * wanted && batch % wanted)
        blocks = Py_MAX(blocks, Py_MIN(divide_up(blocks, wanted) * wanted, spare));
    product->block_rows = divide_up(divide_up(whole->rows, blocks), TILE_ROWS) * TILE_ROWS;
    product->row_blocks = divide_up(whole->rows, product->block_rows);

    /* Threads that share a wide B each read only their own columns of it. */
    blocks = is_wide ? wanted : divide_up(wanted, batch * product->row_blocks);
    product->block_columns = divide_up(divide_up(whole->columns, blocks), COLUMN_STEP) * COLUMN_STEP;
    product->column_blocks = divide_up(whole->columns, product->block_columns);
    product->units = batch * product->row_blocks * product->column_blocks;
    product->chunks = Py_MIN(product->units, wanted < threads ? wanted : 16 * threads);
}

static void choose_copies(Product *product)
{
    Block *whole = &product->whole;
    int64_t size = product->item_size;
    bool is_cached = whole->inner * llabs(whole->b.down) * size <= CACHED_BYTES;
    bool is_streamed = whole->b.across == 1 && !is_cached && whole->rows <= FEW_ROWS;
    whole->packs_b = whole->b.across != 1 || !(is_cached || is_streamed);
    whole->depth = is_streamed ? STREAMED_DEPTH : divide_up(whole->inner, divide_up(whole->inner, DEPTH));
    whole->looks_ahead = whole->packs_b && (whole->b.across == 1 || whole->b.down == 1) &&
                         whole->inner * whole->columns * size >= DISTANT_BYTES;
    if (whole->a.across == 1) /* rows that are far apart crowd into a few sets of the caches */
        product->packs_a = whole->looks_ahead && whole->columns >= MANY_COLUMNS && whole->inner > DEPTH;
    else
        product->packs_a = whole->columns > COLUMN_STEP &&
                           whole->depth * llabs(whole->a.across) * size > CACHED_BYTES;
}

/* BLAS does half the work for a matrix times its own transpose. */
static bool is_gram_matrix(const Block *whole)
{
    Matrix a = whole->a, b = whole->b;
    return a.data == b.data && whole->rows == whole->columns && a.down == b.across && a.across == b.down;
}

static bool is_better_by_blas(const Block *whole)
{
    int64_t shortest = Py_MIN(whole->inner, Py_MIN(whole->rows, whole->columns));
    return shortest >= (is_gram_matrix(whole) ? LARGE / 6 : LARGE);
}

int product_on_pool(int type, Operands given, int batch_axes, const int64_t *shape,
                    const int64_t *strides, bool has_blas)
{
    Product product = {routine_for(type), .item_size = type == NPY_FLOAT ? 4 : 8,
                       .batch_axes = batch_axes, .batch_shape = shape};
    Block *whole = &product.whole;
    *whole = (Block){{given.a}, {given.b}, {given.result}, shape[batch_axes], shape[batch_axes + 1],
                     shape[batch_axes + 2], .bias = {given.bias, 0, 1}};
    Matrix *operands[] = {&whole->a, &whole->b, &whole->c};
    for (int operand = 0; operand < 3; operand++, strides += batch_axes + 2) {
        product.batch_strides[operand] = strides;
        operands[operand]->down = strides[batch_axes];
        operands[operand]->across = strides[batch_axes + 1];
    }
    bool is_empty = !whole->rows || !whole->inner || !whole->columns;
    if (!product.routine || is_empty || (has_blas && is_better_by_blas(whole)))
        return DECLINED;
    orient(&product);
    stack_batch(&product);
    int64_t batch = 1;
    for (int axis = 0; axis < product.batch_axes; axis++)
        batch *= shape[axis];
    if (!batch || (has_blas && whole->rows < 2) || whole->c.across != 1)
        return DECLINED;
    choose_copies(&product);
    cut_into_blocks(&product, batch);
    return pool_run(run_chunk, &product, product.chunks);
}

#else

int product_on_pool(int type, Operands given, int batch_axes, const int64_t *shape,
                    const int64_t *strides, bool has_blas)
{
    return DECLINED;
}

#endif
