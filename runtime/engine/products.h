/* What `matmul.c` and `products.c` know of each other. */
#pragma once

#include "engine.h"

/* What has been raised since the last call, as a status. */
int take_float_errors(void);

/* As `matmul`, or DECLINED for a product that is better left to NumPy. */
enum { DECLINED = -1 };
int product_on_pool(int type, void *a, void *b, void *result, int batch_axes, const int64_t *shape,
                    const int64_t *strides);
