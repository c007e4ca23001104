/* NumPy's routines, for small operands. Each stores its result, or returns 0 to leave it to NumPy. */

// for i8 i16 i32 i64 u8 u16 u32 u64 f32 f64

FF_INLINE _Bool ff_search_T(const T *x, int64_t stride, int64_t count, T key, _Bool is_right,
                            int64_t *result) {
  int64_t low = 0, high = count;
  while (low < high) {
    int64_t middle = low + ((high - low) >> 1);
    T probe = x[middle * stride];
    int64_t is_before = -(int64_t)(is_right ? probe <= key : probe < key);
    low += (middle + 1 - low) & is_before;
    high = middle + ((high - middle) & is_before);
  }
  *result = low;
  return key == key;
}

// for f32 f64

/* Moves the element of that rank to its place, with none larger before it. */
FF_INLINE void ff_select_T(T *x, int64_t count, int64_t rank) {
  for (int64_t low = 0, high = count; high - low > 1;) {
    T pivot = x[low + (high - low) / 2];
    int64_t below = low, up_to;
    for (int64_t at = low; at < high; at++) {
      T value = x[at];
      x[at] = x[below], x[below] = value;
      below += value < pivot;
    }
    if (rank < below) {
      high = below;
      continue;
    }
    for (int64_t at = up_to = below; at < high; at++) {
      T value = x[at];
      x[at] = x[up_to], x[up_to] = value;
      up_to += value == pivot;
    }
    if (rank < up_to) return;
    low = up_to;
  }
}

static _Bool ff_median_T(const T *x, int64_t down, int64_t rows, int64_t across, int64_t columns,
                         T *result) {
  enum { longest = 1024 };
  T copy[longest];
  int64_t count = 0, half = rows * columns / 2;
  _Bool is_finite = 1;
  if (rows * columns < 1 || rows * columns > longest) return 0;
  for (int64_t row = 0; row < rows; row++)
    for (int64_t column = 0; column < columns; column++)
      is_finite &= __builtin_isfinite(copy[count++] = x[row * down + column * across]);
  if (!is_finite) return 0;
  ff_select_T(copy, count, half);
  T below = copy[0];
  for (int64_t at = 1; at < half; at++) below = copy[at] > below ? copy[at] : below;
  *result = count % 2 ? 0 + copy[half] : (0 + below + copy[half]) / 2;
  return __builtin_isfinite(*result);
}

FF_INLINE _Bool ff_interpolate(double x, const double *xs, int64_t x_stride, int64_t count,
                               const double *ys, int64_t y_stride, int64_t y_count, double *result) {
  int64_t next;
  if (count < 2 || count != y_count || !(xs[0] < xs[(count - 1) * x_stride])) return 0;
  if (!ff_search_f64(xs, x_stride, count, x, 1, &next)) return 0;
  int64_t at = ff_size_max(next - 1, 0);
  double left = xs[at * x_stride];
  *result = ys[at * y_stride];
  if (next > 0 && next < count && x != left)
    *result += (ys[next * y_stride] - *result) / (xs[next * x_stride] - left) * (x - left);
  return __builtin_isfinite(*result);
}

/* Gaussian elimination with partial pivoting, on `order` rows of `width` numbers. The columns past
 * the square become the solutions. It declines a matrix so near singular that rounding would show. */
FF_INLINE _Bool ff_eliminate(int order, int width, double *system, double *determinant) {
  double(*rows)[width] = (void *)system, largest = 0, total = 0;
  for (int row = 0; row < order; row++)
    for (int column = 0; column < order; column++)
      largest = __builtin_fabs(rows[row][column]) > largest ? __builtin_fabs(rows[row][column]) : largest;
  *determinant = 1;
  for (int step = 0; step < order; step++) {
    int best = step;
    for (int row = step + 1; row < order; row++)
      if (__builtin_fabs(rows[row][step]) > __builtin_fabs(rows[best][step])) best = row;
    double pivot = rows[best][step];
    if (!(__builtin_fabs(pivot) > largest * 1e-4)) return 0;
    *determinant *= best == step ? pivot : -pivot;
    for (int column = step; best != step && column < width; column++) {
      double held = rows[best][column];
      rows[best][column] = rows[step][column], rows[step][column] = held;
    }
    for (int row = step + 1; row < order; row++) {
      double factor = rows[row][step] / pivot;
      for (int column = step + 1; column < width; column++)
        rows[row][column] -= factor * rows[step][column];
    }
  }
  for (int step = order - 1; step >= 0; step--)
    for (int column = order; column < width; column++) {
      double rest = rows[step][column];
      for (int row = step + 1; row < order; row++) rest -= rows[step][row] * rows[row][column];
      total += rows[step][column] = rest / rows[step][step];
    }
  return __builtin_isfinite(total) && __builtin_isnormal(*determinant);
}
