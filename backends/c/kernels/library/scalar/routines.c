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

/* The positions of the elements in rising order, found by counting the smaller ones. Which of
 * several equal ones NumPy puts first is known only if its sort is stable. */
static _Bool ff_argsort_T(const T *x, int64_t stride, int64_t count, _Bool allows_ties,
                        int64_t *order) {
  enum { longest = 96 };
  T copy[longest];
  if (count > longest) return 0;
  for (int64_t at = 0; at < count; at++) {
    copy[at] = x[at * stride], order[at] = -1;
    if (copy[at] != copy[at]) return 0;
  }
  for (int64_t at = 0; at < count; at++) {
    int64_t rank = 0;
#pragma omp simd reduction(+ : rank)
    for (int64_t other = 0; other < count; other++) rank += copy[other] < copy[at];
    for (; order[rank] >= 0; rank++)
      if (!allows_ties) return 0;
    order[rank] = at;
  }
  return 1;
}

/* Also counts how often each occurs. Returns how many there are, or -1. */
static int64_t ff_distinct_T(const T *x, int64_t stride, int64_t count, T *values, int64_t *counts) {
  int64_t order[96], found = 0;
  if (!ff_argsort_T(x, stride, count, 1, order)) return -1;
  for (int64_t at = 0; at < count; at++) {
    T value = x[order[at] * stride];
    if (!found || value != values[found - 1]) values[found] = value, counts[found++] = 0;
    counts[found - 1]++;
  }
  return found;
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

/* The element of that rank, and the one before it unless the rank is 0. */
static _Bool ff_neighbours_T(const T *x, int64_t down, int64_t rows, int64_t across, int64_t columns,
                             int64_t rank, T *before, T *found) {
  enum { longest = 1024 };
  T copy[longest];
  int64_t count = 0;
  _Bool is_finite = 1;
  if (rows * columns < 1 || rows * columns > longest) return 0;
  for (int64_t row = 0; row < rows; row++)
    for (int64_t column = 0; column < columns; column++)
      is_finite &= __builtin_isfinite(copy[count++] = x[row * down + column * across]);
  if (!is_finite) return 0;
  ff_select_T(copy, count, rank);
  T below = copy[0];
  for (int64_t at = 1; at < rank; at++) below = copy[at] > below ? copy[at] : below;
  *before = below, *found = copy[rank];
  return 1;
}

FF_INLINE _Bool ff_median_T(const T *x, int64_t down, int64_t rows, int64_t across, int64_t columns,
                            T *result) {
  T below, middle;
  if (!ff_neighbours_T(x, down, rows, across, columns, rows * columns / 2, &below, &middle)) return 0;
  *result = rows * columns % 2 ? 0 + middle : (0 + below + middle) / 2;
  return __builtin_isfinite(*result);
}

/* By NumPy's default method, which interpolates from the nearer of two neighbours. */
FF_INLINE _Bool ff_quantile(const double *x, int64_t down, int64_t rows, int64_t across,
                            int64_t columns, double share, double *result) {
  int64_t last = rows * columns - 1;
  if (share != share || share < 0 || share > 1) return 0;
  double place = last * share, part = place - (int64_t)place, below, above;
  if (!ff_neighbours_f64(x, down, rows, across, columns, ff_size_min((int64_t)place + 1, last), &below,
                         &above))
    return 0;
  double rise = above - below;
  *result = place >= last ? above : part < 0.5 ? below + rise * part : above - rise * (1 - part);
  return __builtin_isfinite(rise);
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

/* The lower factor, from the lower triangle. It declines as `ff_eliminate` does. */
FF_INLINE _Bool ff_cholesky(int order, const double *a, int64_t down, int64_t across, double *factor) {
  double(*rows)[order] = (void *)factor;
  for (int row = 0; row < order; row++)
    for (int column = 0; column < order; column++) {
      double entry = column > row ? 0 : a[row * down + column * across], rest = entry;
      if (!__builtin_isless(__builtin_fabs(entry), 1e100)) return 0;
      for (int step = 0; column <= row && step < column; step++)
        rest -= rows[row][step] * rows[column][step];
      if (column == row && !(rest > entry * 1e-4 && rest > 1e-100)) return 0;
      rows[row][column] = column > row ? 0 : column < row ? rest / rows[column][column] : __builtin_sqrt(rest);
    }
  return 1;
}
