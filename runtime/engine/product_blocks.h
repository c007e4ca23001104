/* One block of a matrix product, for one dtype and instruction set. `products.c` includes this
 * once for each, with REAL, VECTOR_BYTES, TARGET and NAME(stem) defined.
 *
 * A panel of B, two vectors wide, stays in the first-level cache while the rows of A stream past
 * it, TILE_ROWS at a time. The sums of such a tile stay in registers. */
#define LANES (VECTOR_BYTES / (int64_t)sizeof(REAL))
#define VECTOR NAME(Vector)
#define TURN _Generic((REAL)0, float: turn_floats, double: turn_doubles)
#define INLINED static inline __attribute__((always_inline, target(TARGET)))

typedef REAL VECTOR __attribute__((vector_size(VECTOR_BYTES), aligned(1)));

/* `height` and `vectors` are constants. Rows past `rows` repeat the last one, as the columns past
 * `columns` do in the panel, so they raise no float error of their own. The sums are added to
 * `addend`, if it has data. */
INLINED void NAME(tile)(int height, int vectors, int64_t rows, int64_t columns, int64_t depth,
                        Matrix a, Matrix panel, Matrix c, Matrix addend)
{
    VECTOR sums[TILE_ROWS][2] = {0};
    const REAL *left[TILE_ROWS], *right = (REAL *)panel.data;
    UNROLLED for (int row = 0; row < height; row++) {
        left[row] = (REAL *)a.data + Py_MIN(row, rows - 1) * a.down;
        __builtin_prefetch((REAL *)c.data + row * c.down + vectors * LANES - 1);
    }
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
            const REAL *in = (REAL *)addend.data + row * addend.down + part * LANES;
            VECTOR sum = sums[row][part];
            if (columns >= (part + 1) * LANES)
                *(VECTOR *)out = addend.data ? *(VECTOR *)in + sum : sum;
            else
                for (int64_t lane = 0; lane < columns - part * LANES; lane++)
                    out[lane] = addend.data ? in[lane] + sum[lane] : sum[lane];
        }
    }
}

/* `tile_step` is how far apart the tiles of A are. */
INLINED void NAME(sweep)(int vectors, int64_t rows, int64_t columns, int64_t depth, Matrix a,
                         int64_t tile_step, Matrix panel, Matrix c, Matrix addend, Lookahead *ahead)
{
    for (; rows > 4; rows -= TILE_ROWS) {
        fetch_some(ahead);
        NAME(tile)(TILE_ROWS, vectors, rows, columns, depth, a, panel, c, addend);
        a.data += tile_step * sizeof(REAL);
        c = from(c, TILE_ROWS, 0, sizeof(REAL));
        addend = from(addend, TILE_ROWS, 0, sizeof(REAL));
    }
    fetch_some(ahead);
    if (rows > 2)
        NAME(tile)(4, vectors, rows, columns, depth, a, panel, c, addend);
    else if (rows > 0)
        NAME(tile)(2, vectors, rows, columns, depth, a, panel, c, addend);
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
    int64_t turned = 0, run = 16 / sizeof(REAL);
    if (source.down == 1 && columns == width && width % (2 * run) == 0) {
        turned = depth - depth % run;
        for (int64_t column = 0; column < width; column += 2 * run)
            for (int64_t row = 0; row < turned; row += run)
                TURN(to + row * width + column, width, first + column * source.across + row, source.across);
    }
    for (int64_t column = 0; column < width && turned < depth; column += 2) {
        const REAL *even = first + Py_MIN(column, columns - 1) * source.across;
        const REAL *odd = first + Py_MIN(column + 1, columns - 1) * source.across;
        _Pragma("GCC unroll 4") for (int64_t row = turned; row < depth; row++) {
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
        if (room_for_a && a.across == 1) {
            for (int64_t row = 0; row < rows; row++)
                memcpy((REAL *)room_for_a + row * (depth + PADDING), (REAL *)a.data + row * a.down,
                       depth * sizeof(REAL));
            a = (Matrix){room_for_a, depth + PADDING, 1};
            tile_step = TILE_ROWS * a.down;
        } else if (room_for_a) {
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
            Matrix addend = start ? c : block->bias;
            if (!start && addend.data)
                addend = from(addend, 0, column, sizeof(REAL));
            Lookahead ahead = {0};
            if (block->looks_ahead)
                ahead = next_panel(block, start, column, 2 * LANES, sizeof(REAL));
            bool packs = block->packs_b || columns % LANES;
            if (columns > LANES) {
                panel = packs ? NAME(pack)(room_for_panel, 2 * LANES, columns, depth, panel) : panel;
                NAME(sweep)(2, rows, columns, depth, a, tile_step, panel, c, addend, &ahead);
            } else {
                panel = packs ? NAME(pack)(room_for_panel, LANES, columns, depth, panel) : panel;
                NAME(sweep)(1, rows, columns, depth, a, tile_step, panel, c, addend, &ahead);
            }
        }
    }
}

#undef LANES
#undef VECTOR
#undef TURN
#undef INLINED
#undef REAL
#undef NAME
