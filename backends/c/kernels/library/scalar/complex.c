/* Complex arithmetic, by the formulas that NumPy and Python use. */

typedef struct { float re, im; } ff_c64;

typedef struct { double re, im; } ff_c128;

// for c64 c128

FF_INLINE T ff_where_T(_Bool condition, T a, T b) {
  return (T){ff_where_R(condition, a.re, b.re), ff_where_R(condition, a.im, b.im)};
}

FF_INLINE T ff_add_T(T a, T b) { return (T){a.re + b.re, a.im + b.im}; }

FF_INLINE T ff_subtract_T(T a, T b) { return (T){a.re - b.re, a.im - b.im}; }

FF_INLINE T ff_multiply_T(T a, T b) {
  return (T){a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

FF_INLINE T ff_square_T(T a) { return ff_multiply_T(a, a); }

FF_INLINE T ff_negative_T(T a) { return (T){-a.re, -a.im}; }

FF_INLINE T ff_conjugate_T(T a) { return (T){a.re, -a.im}; }

FF_INLINE T ff_scale_T(T a, R factor) { return (T){a.re * factor, a.im * factor}; }

/* Smith's method, which does not overflow early; by selection, so that it vectorises. */
FF_INLINE T ff_divide_T(T a, T b) {
  _Bool flat = ff_less_equal_R(LIBM(fabs)(b.im), LIBM(fabs)(b.re)), zero = flat & (b.re == 0);
  R large = ff_where_R(flat, b.re, b.im), small = ff_where_R(flat, b.im, b.re);
  R ratio = small / ff_where_R(zero, 1, large);
  R scale = 1 / ff_where_R(zero, 0, large + small * ratio);
  R first = ff_where_R(flat, a.re, a.im), second = ff_where_R(flat, a.im, a.re);
  R across = ff_where_R(zero, 0, first) * ratio;
  R re = first + ff_where_R(zero, 0, second) * ratio;
  return (T){re * scale, ff_where_R(flat, second - across, across - second) * scale};
}

FF_INLINE T ff_reciprocal_T(T a) {
  _Bool flat = ff_less_equal_R(LIBM(fabs)(a.im), LIBM(fabs)(a.re));
  R large = ff_where_R(flat, a.re, a.im), small = ff_where_R(flat, a.im, a.re);
  R ratio = small / large, norm = large + small * ratio;
  return (T){ff_where_R(flat, 1, ratio) / norm, ff_where_R(flat, -ratio, -1) / norm};
}

FF_INLINE R ff_absolute_T(T a) { return LIBM(hypot)(a.re, a.im); }

FF_INLINE _Bool ff_isnan_T(T a) { return __builtin_isunordered(a.re, a.im); }

FF_INLINE _Bool ff_isinf_T(T a) { return ff_isinf_R(a.re) | ff_isinf_R(a.im); }

FF_INLINE _Bool ff_isfinite_T(T a) { return ff_isfinite_R(a.re) & ff_isfinite_R(a.im); }

FF_INLINE _Bool ff_nonzero_T(T a) { return (a.re != 0) | (a.im != 0); }

FF_INLINE _Bool ff_equal_T(T a, T b) { return (a.re == b.re) & (a.im == b.im); }

FF_INLINE _Bool ff_less_T(T a, T b) {
  _Bool ordered = !__builtin_isunordered(a.im, b.im);
  return (ff_less_R(a.re, b.re) & ordered) | ((a.re == b.re) & ff_less_R(a.im, b.im));
}

FF_INLINE _Bool ff_less_equal_T(T a, T b) { return ff_less_T(a, b) | ff_equal_T(a, b); }

FF_INLINE T ff_minimum_T(T a, T b) {
  return ff_where_T(ff_isnan_T(a) | ff_less_equal_T(a, b), a, b);
}

FF_INLINE T ff_maximum_T(T a, T b) {
  return ff_where_T(ff_isnan_T(a) | ff_less_equal_T(b, a), a, b);
}

FF_INLINE T ff_fmin_T(T a, T b) { return ff_where_T(ff_isnan_T(b) | ff_less_equal_T(a, b), a, b); }

FF_INLINE T ff_fmax_T(T a, T b) { return ff_where_T(ff_isnan_T(b) | ff_less_equal_T(b, a), a, b); }

FF_INLINE T ff_rint_T(T a) { return (T){LIBM(rint)(a.re), LIBM(rint)(a.im)}; }

FF_INLINE T ff_sign_T(T a) {
  R size = ff_absolute_T(a), nan = LIBM(nan)("");
  if (size != size) return (T){nan, nan};
  if (size == 0) return (T){0, 0};
  if (!ff_isinf_R(size)) return (T){a.re / size, a.im / size};
  if (!ff_isinf_R(a.re)) return (T){0, ff_signbit_R(a.im) ? -1 : 1};
  return ff_isinf_R(a.im) ? (T){nan, nan} : (T){ff_signbit_R(a.re) ? -1 : 1, 0};
}

FF_INLINE _Complex R ff_to_c99_T(T a) { return __builtin_complex(a.re, a.im); }

FF_INLINE T ff_from_c99_T(_Complex R a) { return (T){__real__ a, __imag__ a}; }

FF_INLINE T ff_exp2_T(T a) {
  return ff_from_c99_T(LIBM(cexp)(ff_to_c99_T(ff_scale_T(a, 0.693147180559945309417))));
}

FF_INLINE T ff_expm1_T(T a) {
  R half = LIBM(sin)(a.im / 2);
  R re = LIBM(expm1)(a.re) * LIBM(cos)(a.im) - 2 * half * half;
  return (T){re, LIBM(exp)(a.re) * LIBM(sin)(a.im)};
}

FF_INLINE T ff_log2_T(T a) {
  return ff_scale_T(ff_from_c99_T(LIBM(clog)(ff_to_c99_T(a))), 1.44269504088896340736);
}

FF_INLINE T ff_log10_T(T a) {
  return ff_scale_T(ff_from_c99_T(LIBM(clog)(ff_to_c99_T(a))), 0.434294481903251827651);
}

FF_INLINE T ff_log1p_T(T a) {
  return (T){LIBM(log)(LIBM(hypot)(a.re + 1, a.im)), LIBM(atan2)(a.im, a.re + 1)};
}

FF_INLINE T ff_cube_T(T a) {
  return ff_where_T(ff_nonzero_T(a), ff_multiply_T(a, ff_square_T(a)), (T){0, 0});
}

FF_OUTLINE T ff_power_T(T a, T b) {
  if (!ff_nonzero_T(b)) return (T){1, 0};
  if (!ff_nonzero_T(a)) {
    R undefined = ff_less_R(0, b.re) ? 0 : a.re * LIBM(inf)();
    return (T){undefined, undefined};
  }
  if (b.im != 0 || !ff_less_R(LIBM(fabs)(b.re), 100) || b.re != (int)b.re)
    return ff_from_c99_T(LIBM(cpow)(ff_to_c99_T(a), ff_to_c99_T(b)));
  if (b.re == 1) return a;
  if (b.re == 2) return ff_square_T(a);
  if (b.re == 3) return ff_cube_T(a);
  T result = {1, 0};
  for (int rest = LIBM(fabs)(b.re);; a = ff_square_T(a)) {
    if (rest & 1) result = ff_multiply_T(result, a);
    if (!(rest >>= 1)) return b.re < 0 ? ff_divide_T((T){1, 0}, result) : result;
  }
}

// for c64

FF_INLINE T ff_convert_T(ff_c128 a) { return (T){a.re, a.im}; }

// for c128

FF_INLINE T ff_convert_T(ff_c64 a) { return (T){a.re, a.im}; }
