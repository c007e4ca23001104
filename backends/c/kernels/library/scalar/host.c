/* What the host function needs: cells, polling, Python's numbers, and float errors of scalars. */

FF_INLINE ff_cell *ff_retain(ff_cell *cell) {
  if (cell) cell->references++;
  return cell;
}

FF_INLINE void ff_release(ff_frame *frame, ff_cell *cell) {
  if (cell && --cell->references == 0) ff_engine->destroy(frame, cell);
}

FF_INLINE void ff_replace(ff_frame *frame, ff_cell **place, ff_cell *cell) {
  ff_cell *old = *place;
  *place = ff_retain(cell);
  ff_release(frame, old);
}

/* The same pointer, which the compiler may take to be the only one to its memory. */
static __attribute__((malloc, noinline, unused)) void *ff_unaliased(void *data) {
  __asm__("" : "+r"(data));
  return data;
}

FF_INLINE int ff_refuel(ff_frame *frame, int64_t *fuel) {
  int64_t work = -*fuel;
  *fuel = FF_FUEL;
  return ff_engine->poll(frame, work);
}

/* Those with a `result` return whether they failed. This one is for a constant factor
 * above 1, and lets the product be formed without waiting for the test. */
FF_INLINE _Bool ff_python_scale(int64_t a, int64_t factor, int64_t *result) {
  *result = (int64_t)((uint64_t)a * factor);
  return (uint64_t)a - INT64_MIN / factor > (uint64_t)(INT64_MAX / factor) - INT64_MIN / factor;
}

FF_INLINE _Bool ff_python_left_shift(int64_t a, int64_t count, int64_t *result) {
  *result = (int64_t)((uint64_t)a << (count & 63));
  return FF_RARELY((uint64_t)count > 63) || FF_RARELY(*result >> count != a);
}

/* For an `a` that is known to have `room` bits to spare. */
FF_INLINE _Bool ff_python_short_shift(int64_t a, int64_t count, uint64_t room, int64_t *result) {
  _Bool failed = ff_python_left_shift(a, count, result);
  return FF_RARELY((uint64_t)count > room) && failed;
}

FF_INLINE _Bool ff_python_power(int64_t base, int64_t exponent, int64_t *result) {
  _Bool failed = exponent < 0;
  if (base == -1) return *result = 1 - 2 * (exponent & 1), failed;
  if (base == 2) return ff_python_left_shift(1, exponent, result);
  for (*result = 1; exponent > 0; exponent >>= 1) {
    if (exponent & 1) failed |= __builtin_mul_overflow(*result, base, result);
    if (exponent > 1) failed |= __builtin_mul_overflow(base, base, &base);
  }
  return failed;
}

FF_INLINE _Bool ff_python_floor_divide(int64_t a, int64_t b, int64_t *result) {
  *result = ff_size_quotient(a, b);
  return a == INT64_MIN && b == -1;
}

FF_INLINE _Bool ff_python_narrow(uint64_t word, int64_t *result) { return (*result = word) < 0; }

/* (a * b + c) % modulus, for a modulus other than zero. */
FF_INLINE int64_t ff_python_multiply_modulo(int64_t a, int64_t b, int64_t c, int64_t modulus) {
  int64_t sum;
  if (!__builtin_mul_overflow(a, b, &sum) && !__builtin_add_overflow(sum, c, &sum))
    return ff_size_modulo(sum, modulus);
  int64_t rest = ((__int128)a * b + c) % modulus;
  return rest != 0 && (rest ^ modulus) < 0 ? rest + modulus : rest;
}

FF_INLINE _Bool ff_python_power_mod(int64_t base, int64_t exponent, int64_t modulus, int64_t *result) {
  if (exponent < 0 || modulus <= 0) return 1;
  for (*result = modulus > 1; exponent; exponent >>= 1) {
    if (exponent & 1) *result = ff_python_multiply_modulo(*result, base, 0, modulus);
    base = ff_python_multiply_modulo(base, base, 0, modulus);
  }
  return 0;
}

/* Stein's method, which has no division. */
FF_INLINE _Bool ff_python_gcd(int64_t x, int64_t y, int64_t *result) {
  uint64_t a = ff_magnitude_i64(x), b = ff_magnitude_i64(y);
  if (!a || !b) return ff_python_narrow(a | b, result);
  int twos = __builtin_ctzll(a | b);
  a >>= __builtin_ctzll(a), b >>= __builtin_ctzll(b);
  while (a != b) {
    int64_t gap = a - b;
    b = a < b ? a : b;
    a = ff_magnitude_i64(gap) >> __builtin_ctzll(gap);
  }
  return ff_python_narrow(a << twos, result);
}

FF_INLINE _Bool ff_python_lcm(int64_t a, int64_t b, int64_t *result) {
  int64_t common;
  if (ff_python_gcd(a, b, &common)) return 1;
  return __builtin_mul_overflow(ff_magnitude_i64(a) / ff_size_max(common, 1), ff_magnitude_i64(b), result);
}

FF_INLINE _Bool ff_python_isqrt(int64_t n, int64_t *result) {
  if (n < 0) return 1;
  uint64_t root = __builtin_sqrt(n);
  *result = root - (root * root > n) + ((root + 1) * (root + 1) <= n);
  return 0;
}

FF_INLINE _Bool ff_python_bit_length(int64_t n, int64_t *result) {
  *result = n ? 64 - __builtin_clzll(ff_magnitude_i64(n)) : 0;
  return 0;
}

FF_INLINE _Bool ff_python_bit_count(int64_t n, int64_t *result) {
  *result = __builtin_popcountll(ff_magnitude_i64(n));
  return 0;
}

FF_INLINE _Bool ff_python_truncate(double x, int64_t *result) {
  _Bool fits = __builtin_isless(__builtin_fabs(x), 0x1p63);
  *result = FF_RARELY(!fits) ? 0 : FF_WHOLE(int64_t, x);
  return FF_RARELY(!fits);
}

FF_INLINE _Bool ff_python_exact_float(int64_t n, double *result) {
  *result = (double)n;
  return (uint64_t)n + (UINT64_C(1) << 53) > UINT64_C(1) << 54;
}

/* Rounding keeps order, so only a tie needs a closer look, and then x is a whole number. */
FF_INLINE double ff_python_exact_difference(int64_t n, double x) {
  if ((double)n != x) return (double)n - x;
  return x == 0x1p63 ? -1 : (double)(n - (int64_t)x);
}

FF_INLINE ff_c128 ff_python_complex_divide(ff_c128 a, ff_c128 b) {
  if (__builtin_isgreaterequal(__builtin_fabs(b.re), __builtin_fabs(b.im))) {
    double ratio = b.im / b.re, scale = b.re + b.im * ratio;
    return (ff_c128){(a.re + a.im * ratio) / scale, (a.im - a.re * ratio) / scale};
  }
  double ratio = b.re / b.im, scale = b.re * ratio + b.im;
  return (ff_c128){(a.re * ratio + a.im) / scale, (a.im * ratio - a.re) / scale};
}

FF_INLINE ff_c128 ff_python_real_over_complex(double a, ff_c128 b) {
  if (__builtin_isgreaterequal(__builtin_fabs(b.re), __builtin_fabs(b.im))) {
    double ratio = b.im / b.re, scale = b.re + b.im * ratio;
    return (ff_c128){a / scale, -a * ratio / scale};
  }
  double ratio = b.re / b.im, scale = b.re * ratio + b.im;
  return (ff_c128){a * ratio / scale, -a / scale};
}

/* A number that compares with `limit` as hypot(x, y) does. The squares decide unless it is close. */
FF_INLINE double ff_hypot_beside(double x, double y, double limit) {
  if (limit > 1e-100 && limit < 1e100) {
    double square = x * x + y * y;
    if (square < limit * limit * (1 - 0x1p-48)) return 0;
    if (square > limit * limit * (1 + 0x1p-48) && square < 1e300) return 1e100;
  }
  return __builtin_hypot(x, y);
}

// for f64

FF_INLINE V ff_vhypot_beside_T(V x, V y, V limit, M *is_decided) {
  V square = x * x + y * y;
  M below = ff_vless_T(square, limit * limit * (1 - 0x1p-48));
  M above = ff_vless_T(limit * limit * (1 + 0x1p-48), square) & ff_vless_T(square, ALL(1e300));
  *is_decided = (below | above) & ff_vless_T(ALL(1e-100), limit) & ff_vless_T(limit, ALL(1e100));
  return ff_vwhere_T(above, ALL(1e100), ALL(0));
}

// for c128

FF_INLINE V ff_vplain_product_T(V a, V b) {
  return (V){a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

// for f32 f64

FF_INLINE T ff_if_less_T(T x, T y, T then, T otherwise) {
#ifdef __AVX__
  __asm__("vcmplt_oq<scalar> %2, %1, %0" : "=x"(x) : "x"(x), "x"(y));
  __asm__("vblendv<float> %1, %2, %3, %0" : "=x"(x) : "x"(x), "x"(then), "x"(otherwise));
  return x;
#else
  return x < y ? then : otherwise;
#endif
}

FF_INLINE T ff_if_at_most_T(T x, T y, T then, T otherwise) {
#ifdef __AVX__
  __asm__("vcmple_oq<scalar> %2, %1, %0" : "=x"(x) : "x"(x), "x"(y));
  __asm__("vblendv<float> %1, %2, %3, %0" : "=x"(x) : "x"(x), "x"(then), "x"(otherwise));
  return x;
#else
  return x <= y ? then : otherwise;
#endif
}

/* On the bits, since arithmetic would raise a flag for a later kernel to find. */
FF_INLINE _Bool ff_overflowed_T(T x) {
  return (U)(ff_bits_T(x) << 1) >= (U)(ff_bits_T(LIBM(inf)()) << 1);
}

/* As integers, magnitudes are in the order finite, infinite, NaN. The compiler would drop a `fabs`
 * of what cannot be negative, though it may be a NaN with the sign bit set. */
FF_INLINE S ff_order_T(T x) { return (S)(ff_bits_T(x) & (U)-1 >> 1); }

FF_INLINE S ff_largest_T(void) { return ff_order_T(LIBM(inf)()) - 1; }

FF_INLINE S ff_worse_T(S order, T x) { return ff_order_T(x) > order ? ff_order_T(x) : order; }

// for i8 i16 i32 i64 u8 u16 u32 u64

/* As the checked operations, in a form that vectorises. */
FF_INLINE T ff_branchless_add_T(T a, T b, int *status) {
  T sum = (T)((W)a + (W)b), carries = (T)-1 < 0 ? (a ^ sum) & (b ^ sum) : (a & b) | ((a | b) & ~sum);
  *status |= (int)((U)carries >> (BITS - 1)) * FF_OVERFLOW;
  return sum;
}

FF_INLINE T ff_branchless_subtract_T(T a, T b, int *status) {
  T rest = (T)((W)a - (W)b), borrows = (T)-1 < 0 ? (a ^ b) & (a ^ rest) : (~a & b) | ((~a | b) & rest);
  *status |= (int)((U)borrows >> (BITS - 1)) * FF_OVERFLOW;
  return rest;
}

// for f16

FF_INLINE _Bool ff_overflowed_T(T x) { return (x & 0x7fff) >= 0x7c00; }

// for c64 c128

FF_INLINE _Bool ff_overflowed_T(T z) { return ff_overflowed_R(z.re) | ff_overflowed_R(z.im); }

/* From the orders of a result that is not finite and of its operands. Several steps on finite
 * numbers can reach a NaN only through an infinity. */
FF_INLINE int ff_scalar_errors(int64_t result, int64_t operands, int infinity, _Bool is_compound) {
  const int64_t infinite = ff_largest_f64() + 1;
  if (operands > infinite) return 0;
  _Bool was_infinite = operands < infinite && (is_compound || result == infinite);
  return (result > infinite ? FF_INVALID : 0) | (was_infinite ? infinity : 0);
}

/* The first of `count` passes that belongs to a chunk. It is a multiple of `grain`. */
FF_INLINE int64_t ff_share(int64_t count, int64_t grain, int64_t chunks, int64_t chunk) {
  int64_t grains = count / grain;
  if (chunk == chunks) return count;
  return (grains / chunks * chunk + ff_size_min(grains % chunks, chunk)) * grain;
}

FF_INLINE void *ff_save(const void *data, int64_t bytes) {
  void *copy = ff_malloc(bytes);
  return copy ? __builtin_memcpy(copy, data, bytes) : 0;
}

FF_INLINE void ff_restore(void *data, int64_t bytes, void *copy, _Bool is_needed) {
  if (copy && is_needed) __builtin_memcpy(data, copy, bytes);
  ff_free(copy);
}
