/* One block of a matrix product, for one dtype and instruction set. `products.c` includes this
 * once for each, with REAL, VECTOR_BYTES, TARGET and NAME(stem) defined.
 *
 * A panel of B, two vectors wide, stays in the first-level cache while the rows of A stream past
 * it, TILE_ROWS at a time. The sums of such a tile stay in registers. */
#define LANES (VECTOR_BYTES / (int64_t)sizeof(REAL))
#define VECTOR NAME(Vector)
#define INLINED static inline __attribute__((always_inline, target(TARGET)))

typedef REAL VECTOR __attribute__((vector_size(VECTOR_BYTES), aligned(1)));

/* `height` and `vectors` are constants. Rows past `rows` repeat the last one, as the columns past
 * `columns` do in the panel, so they raise no float error of their own. */
INLINED void NAME(tile)(int height, int vectors, int64_t rows, int64_t columns, int64_t depth,
                        Matrix a, Matrix panel, Matrix c, bool adds)
{
    VECTOR sums[TILE_ROWS][2] = {0};
    const REAL *left[TILE_ROWS], *right = (REAL *)panel.data;
    UNROLLED for (int row = 0; row < height; row++)
        left[row] = (REAL *)a.data + Py_MIN(row, rows - 1) * a.down;
    _Pragma("GCC unroll 2") for (int64_t at = 0; depth--; at += a.across, right += panel.down) {
        UNROLLED for (int row = 0; row < height; row++) {
            UNROLLED for (int part = 0; part < vectors; part++)
                sums[row][part] += left[row][at] * ((const VECTOR *)right)[part];
        }
    }
    UNROLLED for (int row = 0; row < height; row++) {
        if (row >= rows)
            break;
        UNROLLED for (int part = 0; part < vectors; part++) {
            REAL *out = (REAL *)c.data + row * c.down + part * LANES;
            VECTOR sum = sums[row][part];
            if (columns >= (part + 1) * LANES)
                *(VECTOR *)out = adds ? *(VECTOR *)out + sum : sum;
            else
                for (int64_t lane = 0; lane < columns - part * LANES; lane++)
                    out[lane] = adds ? out[lane] + sum[lane] : sum[lane];
        }
    }
}

/* `tile_step` is how far apart the tiles of A are. */
INLINED void NAME(sweep)(int vectors, int64_t rows, int64_t columns, int64_t depth, Matrix a,
                         int64_t tile_step, Matrix panel, Matrix c, bool adds)
{
    for (; rows > 4; rows -= TILE_ROWS) {
        NAME(tile)(TILE_ROWS, vectors, rows, columns, depth, a, panel, c, adds);
        a.data += tile_step * sizeof(REAL);
        c = from(c, TILE_ROWS, 0, sizeof(REAL));
    }
    if (rows > 2)
        NAME(tile)(4, vectors, rows, columns, depth, a, panel, c, adds);
    else if (rows > 0)
        NAME(tile)(2, vectors, rows, columns, depth, a, panel, c, adds);
}

/* Copies `depth` rows into rows of `width`, a constant. The last of the `columns` fills the rest. */
INLINED Matrix NAME(pack)(REAL *to, int64_t width, int64_t columns, int64_t depth, Matrix source)
{
    const REAL *first = (REAL *)source.data;
    if (source.across == 1 && columns == width) {
        for (int64_t row = 0; row < depth; row++)
            memcpy(to + row * width, first + row * source.down, width * sizeof(REAL));
        return (Matrix){(char *)to, width, 1};
    }
    for (int64_t column = 0; column < width; column += 2) {
        const REAL *even = first + Py_MIN(column, columns - 1) * source.across;
        const REAL *odd = first + Py_MIN(column + 1, columns - 1) * source.across;
        _Pragma("GCC unroll 4") for (int64_t row = 0; row < depth; row++) {
            REAL pair __attribute__((vector_size(2 * sizeof(REAL)))) = {even[row * source.down],
                                                                        odd[row * source.down]};
            memcpy(to + row * width + column, &pair, sizeof pair);
        }
    }
    return (Matrix){(char *)to, width, 1};
}

static __attribute__((target(TARGET))) void NAME(block)(const Block *block, void *room_for_a)
{
    _Alignas(64) REAL room_for_panel[DEPTH * 2 * LANES];
    int64_t rows = block->rows;
    for (int64_t start = 0; start < block->inner; start += block->depth) {
        int64_t depth = Py_MIN(block->depth, block->inner - start);
        Matrix a = from(block->a, 0, start, sizeof(REAL));
        int64_t tile_step = TILE_ROWS * a.down;
        if (room_for_a) {
            for (int64_t row = 0; row < rows; row += TILE_ROWS)
                NAME(pack)((REAL *)room_for_a + row * depth, TILE_ROWS, Py_MIN(TILE_ROWS, rows - row),
                           depth, transposed(from(a, row, 0, sizeof(REAL))));
            a = (Matrix){room_for_a, 1, TILE_ROWS};
            tile_step = TILE_ROWS * depth;
        }
        for (int64_t column = 0; column < block->columns; column += 2 * LANES) {
            int64_t columns = Py_MIN(2 * LANES, block->columns - column);
            Matrix panel = from(block->b, start, column, sizeof(REAL));
            Matrix c = from(block->c, 0, column, sizeof(REAL));
            bool packs = block->packs_b || columns % LANES;
            if (columns > LANES) {
                panel = packs ? NAME(pack)(room_for_panel, 2 * LANES, columns, depth, panel) : panel;
                NAME(sweep)(2, rows, columns, depth, a, tile_step, panel, c, start > 0);
            } else {
                panel = packs ? NAME(pack)(room_for_panel, LANES, columns, depth, panel) : panel;
                NAME(sweep)(1, rows, columns, depth, a, tile_step, panel, c, start > 0);
            }
        }
    }
}

#undef LANES
#undef VECTOR
#undef INLINED
#undef REAL
#undef NAME
