/* Floating-point arithmetic that is exact, and raises just the flags that NumPy's raises. */

// for f32 f64

FF_INLINE U ff_bits_T(T x) { return (union { T value; U bits; }){x}.bits; }

FF_INLINE T ff_from_bits_T(U bits) { return (union { U bits; T value; }){bits}.value; }

FF_INLINE _Bool ff_isnan_T(T x) { return x != x; }

/* By its bits, since compilers turn a test for infinity into one that raises "invalid" for a NaN. */
FF_INLINE _Bool ff_isinf_T(T x) { return ff_bits_T(LIBM(fabs)(x)) == ff_bits_T(LIBM(inf)()); }

FF_INLINE _Bool ff_isfinite_T(T x) {
  return (S)ff_bits_T(LIBM(fabs)(x)) < (S)ff_bits_T(LIBM(inf)());
}

FF_INLINE _Bool ff_signbit_T(T x) { return (S)ff_bits_T(x) < 0; }

/* Compilers emit comparisons that raise "invalid" for a NaN, so these never compare one. It is
 * cleared by its bits, since they would move the comparison ahead of a selection. */
FF_INLINE _Bool ff_less_T(T a, T b) {
  U ordered = (U)__builtin_isunordered(a, b) - 1;
  return ff_from_bits_T(ff_bits_T(a) & ordered) < ff_from_bits_T(ff_bits_T(b) & ordered);
}

FF_INLINE _Bool ff_less_equal_T(T a, T b) { return ff_less_T(a, b) | (a == b); }

FF_INLINE T ff_minimum_T(T a, T b) { return ff_less_T(a, b) | (a != a) ? a : b; }

FF_INLINE T ff_maximum_T(T a, T b) { return ff_less_T(b, a) | (a != a) ? a : b; }

FF_INLINE T ff_fmin_T(T a, T b) { return ff_less_T(a, b) | (b != b) ? a : b; }

FF_INLINE T ff_fmax_T(T a, T b) { return ff_less_T(b, a) | (b != b) ? a : b; }

FF_INLINE T ff_clip_T(T x, T low, T high) { return ff_minimum_T(high, ff_maximum_T(low, x)); }

FF_INLINE T ff_sign_T(T x) {
  return ff_where_T(x != x, x, ff_where_T(x == 0, 0, LIBM(copysign)(1, x)));
}

FF_INLINE T ff_heaviside_T(T x, T at_zero) {
  return ff_where_T(x != x, x, ff_where_T(x == 0, at_zero, ff_where_T(ff_signbit_T(x), 0, 1)));
}

FF_INLINE T ff_mantissa_T(T x) { return LIBM(frexp)(x, &(int){0}); }

FF_INLINE int32_t ff_exponent_T(T x) {
  int exponent = 0;
  if (ff_isfinite_T(x)) LIBM(frexp)(x, &exponent);
  return exponent;
}

FF_INLINE T ff_square_T(T x) { return x * x; }

FF_INLINE T ff_deg2rad_T(T x) { return x * ((T)3.14159265358979323846 / 180); }

FF_INLINE T ff_rad2deg_T(T x) { return x * (180 / (T)3.14159265358979323846); }

/* libm's fmod takes a step per bit of the quotient. A small quotient needs just one. */
FF_OUTLINE T ff_fmod_T(T a, T b) {
#if defined(__FMA__) || defined(__aarch64__)
  T x = LIBM(fabs)(a), y = LIBM(fabs)(b);
  if (ff_isfinite_T(x) && ff_isfinite_T(y) && x * (T)(BITS == 32 ? 0x1p-22 : 0x1p-51) < y) {
    T rest = LIBM(fma)(-LIBM(trunc)(x / y), y, x);
    return LIBM(copysign)(rest < 0 ? rest + y : rest, a);
  }
#endif
  /* Some builds of libm leave the flag for these where kernels do not look. */
  if (b == 0 || ff_isinf_T(a)) return (a * b) / (a * b);
  return LIBM(fmod)(a, b);
}

FF_OUTLINE T ff_remainder_T(T a, T b) {
  T rest = ff_fmod_T(a, b);
  if (rest == 0) return LIBM(copysign)(0, b);
  return rest + ff_where_T(ff_signbit_T(rest) != ff_signbit_T(b), b, 0);
}

FF_OUTLINE T ff_floor_divide_T(T a, T b) {
  if (b == 0) return a / b;
  T rest = ff_fmod_T(a, b);
  if (rest != rest) return rest;
  T quotient = (a - rest) / b - (rest != 0 && ff_signbit_T(rest) != ff_signbit_T(b));
  if (quotient == 0) return ff_signbit_T(a) != ff_signbit_T(b) ? (T)-0.0 : 0;
  T whole = LIBM(floor)(quotient);
  return whole + (quotient - whole > (T)0.5);
}

FF_INLINE T ff_logaddexp_T(T a, T b) {
  if (a == b) return a + (T)0.693147180559945309417;
  return ff_maximum_T(a, b) + LIBM(log1p)(LIBM(exp)(-LIBM(fabs)(a - b)));
}

FF_INLINE T ff_logaddexp2_T(T a, T b) {
  if (a == b) return a + 1;
  T excess = LIBM(log1p)(LIBM(exp2)(-LIBM(fabs)(a - b)));
  return ff_maximum_T(a, b) + (T)1.44269504088896340736 * excess;
}

FF_INLINE uint16_t ff_to_bfloat16(float x) {
  uint32_t bits = ff_bits_f32(x);
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

/* float16 is held as its bits, and computed in float32. */

typedef uint16_t ff_f16;

FF_INLINE float ff_widen_f16(ff_f16 half) {
  int32_t magnitude = half & 0x7fff;
  uint32_t bits = ((uint32_t)magnitude << 13) + (magnitude >= 0x7c00 ? 0x70000000 : 0x38000000);
  bits = ff_where_u32(magnitude < 0x400, ff_bits_f32((float)magnitude * 0x1p-24f), bits);
  return ff_from_bits_f32(bits | (uint32_t)(half & 0x8000) << 16);
}

/* Adding a power of two drops the bits that float16 lacks, and rounds them to even. */
FF_INLINE ff_f16 ff_narrow_f32(float x) {
  int32_t magnitude = ff_bits_f32(x) & 0x7fffffff;
  int32_t clamped = ff_minimum_i32(magnitude, 0x47800000);
  int32_t exponent = ff_maximum_i32(clamped & 0x7f800000, 0x38800000);
  int32_t step = exponent + (13 << 23);
  int32_t rounded = ff_bits_f32(ff_from_bits_f32(clamped) + ff_from_bits_f32(step)) - step;
  int32_t half = ((exponent - 0x38800000) >> 13) + rounded;
  /* The product overflows exactly when the conversion does, which raises the flag. */
  half |= ff_bits_f32(ff_from_bits_f32(magnitude & ~0xfff) * 0x1.001002p112f) >> 31 & (x == x);
  half = ff_where_i32(magnitude > 0x7f800000, 0x7e00, half);
  return half | (ff_bits_f32(x) >> 16 & 0x8000);
}

/* Rounding to an odd float32 first avoids rounding twice. */
FF_INLINE ff_f16 ff_narrow_f64(double x) {
  uint64_t bits = ff_bits_f64(x), dropped = (1 << 29) - 1;
  return ff_narrow_f32((float)ff_from_bits_f64((bits | ((bits & dropped) + dropped)) & ~dropped));
}

FF_INLINE ff_f16 ff_nextafter_f16(ff_f16 from, ff_f16 to, ff_f16 if_equal, int *status) {
  float a = ff_widen_f16(from), b = ff_widen_f16(to);
  if (a != a || b != b) return 0x7e00;
  if (a == b) return if_equal;
  ff_f16 next = a == 0 ? (to & 0x8000) | 1 : (a < b) == (a > 0) ? from + 1 : from - 1;
  if ((next & 0x7fff) == 0x7c00) *status |= FF_OVERFLOW;
  return next;
}
