/* What speeds up the copying of a panel of B. Part of `products.c`. */
#include <immintrin.h>

#define WITH_AVX static inline __attribute__((always_inline, target("avx")))

/* These two transpose 16 bytes of each of several lines, `apart` elements from each other, into
 * 32 bytes of each of several rows of `width`. */
WITH_AVX void turn_floats(float *to, int64_t width, const float *source, int64_t apart)
{
    __m256 lines[4];
    UNROLLED for (int line = 0; line < 4; line++)
        lines[line] = _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(source + line * apart)),
                                           _mm_loadu_ps(source + (line + 4) * apart), 1);
    __m256 low[] = {_mm256_unpacklo_ps(lines[0], lines[1]), _mm256_unpacklo_ps(lines[2], lines[3])};
    __m256 high[] = {_mm256_unpackhi_ps(lines[0], lines[1]), _mm256_unpackhi_ps(lines[2], lines[3])};
    _mm256_storeu_ps(to, _mm256_shuffle_ps(low[0], low[1], 0x44));
    _mm256_storeu_ps(to + width, _mm256_shuffle_ps(low[0], low[1], 0xEE));
    _mm256_storeu_ps(to + 2 * width, _mm256_shuffle_ps(high[0], high[1], 0x44));
    _mm256_storeu_ps(to + 3 * width, _mm256_shuffle_ps(high[0], high[1], 0xEE));
}

WITH_AVX void turn_doubles(double *to, int64_t width, const double *source, int64_t apart)
{
    __m256d lines[2];
    UNROLLED for (int line = 0; line < 2; line++)
        lines[line] = _mm256_insertf128_pd(_mm256_castpd128_pd256(_mm_loadu_pd(source + line * apart)),
                                           _mm_loadu_pd(source + (line + 2) * apart), 1);
    _mm256_storeu_pd(to, _mm256_unpacklo_pd(lines[0], lines[1]));
    _mm256_storeu_pd(to + width, _mm256_unpackhi_pd(lines[0], lines[1]));
}

/* The memory of the next panel, as runs of bytes. A few are fetched before each tile of this one, so
 * that the wait for them is hidden behind its arithmetic. */
typedef struct {
    const char *next;
    int64_t runs, runs_per_tile, bytes, apart;
} Lookahead;

static inline Lookahead next_panel(const Block *block, int64_t start, int64_t column, int64_t width,
                                   int64_t size)
{
    if ((column += width) >= block->columns)
        column = 0, start += block->depth;
    Matrix b = from(block->b, start, column, size);
    int64_t depth = Py_MIN(block->depth, block->inner - start);
    width = Py_MIN(width, block->columns - column);
    if (depth <= 0)
        return (Lookahead){0};
    Lookahead ahead = b.across == 1 ? (Lookahead){b.data, depth, 0, width * size, b.down * size}
                                    : (Lookahead){b.data, width, 0, depth * size, b.across * size};
    ahead.runs_per_tile = divide_up(ahead.runs, divide_up(block->rows, TILE_ROWS));
    return ahead;
}

static inline void fetch_some(Lookahead *ahead)
{
    for (int64_t left = Py_MIN(ahead->runs, ahead->runs_per_tile); left--; ahead->runs--) {
        for (int64_t byte = 0; byte < ahead->bytes; byte += CACHE_LINE)
            __builtin_prefetch(ahead->next + byte + CACHE_LINE - 1, 0, 2);
        ahead->next += ahead->apart;
    }
}
