/* What `products.c` and its callers know of each other. */
#pragma once

#include "engine.h"

/* What has been raised since the last call, as a status. */
int take_float_errors(void);

/* `bias`, if not NULL, is a dense row to add to each row of the result. */
typedef struct {
    void *a, *b, *result, *bias;
} Operands;

/* As `matmul`, or DECLINED. With `has_blas` that includes a product that is better left to NumPy. */
enum { DECLINED = -1 };
int product_on_pool(int type, Operands given, int batch_axes, const int64_t *shape,
                    const int64_t *strides, bool has_blas);
