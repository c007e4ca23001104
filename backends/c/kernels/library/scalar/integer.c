/* Integer arithmetic as NumPy defines it: everything wraps, and nothing traps. */

// for b8 i8 i16 i32 i64 u8 u16 u32 u64 f16 f32 f64

/* Both arms are evaluated, as in NumPy. That also keeps the loop around it free of branches. */
FF_INLINE T ff_where_T(_Bool condition, T a, T b) { return condition ? a : b; }

// for b8 i8 i16 i32 i64 u8 u16 u32 u64

FF_INLINE T ff_minimum_T(T a, T b) { return a < b ? a : b; }

FF_INLINE T ff_maximum_T(T a, T b) { return a > b ? a : b; }

FF_INLINE T ff_clip_T(T x, T low, T high) { return ff_minimum_T(ff_maximum_T(x, low), high); }

// for i8 i16 i32 i64 u8 u16 u32 u64

FF_INLINE U ff_magnitude_T(T a) { return a < 0 ? (U)-(W)a : (U)a; }

FF_INLINE T ff_sign_T(T a) { return (a > 0) - (a < 0); }

FF_INLINE T ff_square_T(T a) { return (T)((W)a * (W)a); }

FF_INLINE T ff_left_shift_T(T a, T count) {
  T shifted = (T)((W)a << (count & (BITS - 1)));
  return (U)count < BITS ? shifted : 0;
}

FF_INLINE T ff_power_T(T base, T exponent) {
  W result = 1, square = base;
  for (U rest = exponent; rest; rest >>= 1, square *= square)
    if (rest & 1) result *= square;
  return (T)result;
}

FF_INLINE T ff_reciprocal_T(T a, int *status) {
  *status |= a == 0 ? FF_DIVIDE | FF_INVALID : 0;
  volatile double quotient = 1.0 / a; /* so that the processor converts an infinity, as for NumPy */
  return (T)ff_truncate_T(quotient);
}

FF_INLINE T ff_gcd_T(T x, T y) {
  U a = ff_magnitude_T(x), b = ff_magnitude_T(y);
  while (a) {
    U rest = b % a;
    b = a, a = rest;
  }
  return (T)b;
}

FF_INLINE T ff_lcm_T(T a, T b) {
  U divisor = ff_gcd_T(a, b);
  return divisor ? (T)((W)(ff_magnitude_T(a) / divisor) * ff_magnitude_T(b)) : 0;
}

FF_INLINE T ff_checked_add_T(T a, T b, int *status) {
  T result;
  if (FF_RARELY(__builtin_add_overflow(a, b, &result))) *status |= FF_OVERFLOW;
  return result;
}

FF_INLINE T ff_checked_subtract_T(T a, T b, int *status) {
  T result;
  if (FF_RARELY(__builtin_sub_overflow(a, b, &result))) *status |= FF_OVERFLOW;
  return result;
}

FF_INLINE T ff_checked_multiply_T(T a, T b, int *status) {
  T result;
  if (FF_RARELY(__builtin_mul_overflow(a, b, &result))) *status |= FF_OVERFLOW;
  return result;
}

FF_INLINE T ff_checked_negative_T(T a, int *status) { return ff_checked_subtract_T(0, a, status); }

FF_INLINE T ff_checked_absolute_T(T a, int *status) {
  return a < 0 ? ff_checked_negative_T(a, status) : a;
}

// for i8 i16 i32 i64

FF_INLINE T ff_right_shift_T(T a, T count) { return a >> ((U)count < BITS ? count : BITS - 1); }

FF_INLINE T ff_floor_divide_T(T a, T b, int *status) {
  if (__builtin_constant_p(b) && b > 0) {
    T negative = a >> (BITS - 1); /* floor(a / b) is ~(~a / b) for a negative a */
    return (T)((U)(a ^ negative) / (U)b) ^ negative;
  }
  if (FF_RARELY(b == 0)) return *status |= FF_DIVIDE, 0;
  if (FF_RARELY(b == -1)) return ff_checked_negative_T(a, status);
  return a / b - (a % b != 0 && (a ^ b) < 0);
}

FF_INLINE T ff_fmod_T(T a, T b, int *status) {
  if (FF_RARELY(b == 0)) return *status |= FF_DIVIDE, 0;
  return FF_RARELY(b == -1) ? 0 : a % b;
}

FF_INLINE T ff_remainder_T(T a, T b, int *status) {
  if (__builtin_constant_p(b) && b > 0 && !(b & (b - 1))) return a & (b - 1);
  T rest = ff_fmod_T(a, b, status);
  return (T)((W)rest + (W)((rest != 0) & ((rest ^ b) < 0) ? b : 0));
}

// for u8 u16 u32 u64

FF_INLINE T ff_right_shift_T(T a, T count) {
  T shifted = a >> (count & (BITS - 1));
  return count < BITS ? shifted : 0;
}

FF_INLINE T ff_floor_divide_T(T a, T b, int *status) {
  return FF_RARELY(b == 0) ? *status |= FF_DIVIDE, 0 : a / b;
}

FF_INLINE T ff_remainder_T(T a, T b, int *status) {
  return FF_RARELY(b == 0) ? *status |= FF_DIVIDE, 0 : a % b;
}

/* Out of range, a float goes through the next signed type that holds T, as it does in NumPy. */

// for i8 i16 i32 u8 u16

#define ff_truncate_T(x) ((T)FF_WHOLE(int32_t, x))

// for u32 i64

#define ff_truncate_T(x) ((T)FF_WHOLE(int64_t, x))

// for u64

FF_INLINE T ff_truncate_T(double x) {
  _Bool high = ff_less_equal_f64(0x1p63, x);
  return (T)(int64_t)(x - (high ? 0x1p63 : 0)) ^ (T)high << 63;
}

/* A signed integer against an unsigned one: negative, zero or positive. */
FF_INLINE int ff_compare_mixed(int64_t a, uint64_t b) {
  return (a < 0) | ((uint64_t)a < b) ? -1 : (uint64_t)a != b;
}
