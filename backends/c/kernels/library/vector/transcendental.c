/* Elementary functions on vectors, within 4 ulp. They need a fused multiply-add.
   Each reduces its argument to a short interval, evaluates a polynomial there, and leaves the
   rare arguments to libm through `ff_vpatch`, so the float flags are libm's. */

// for f32 f64

FF_INLINE V ff_vhorner_T(V x, const T *c, int count) {
  V sum = ALL(c[0]);
#pragma GCC unroll 32
  for (int k = 1; k < count; k++) sum = ff_vfma_T(sum, x, ALL(c[k]));
  return sum;
}

/* Two chains in the square of x, which take half as long as one. The last step stands alone, so
   that only it rounds at the size of the result. */
FF_INLINE V ff_vpaired_horner_T(V x, const T *c, int count) {
  V square = x * x, first = ALL(c[0]), second = ALL(c[1]);
#pragma GCC unroll 32
  for (int k = 2; k < count - 1; k++) {
    if (k % 2) second = ff_vfma_T(second, square, ALL(c[k]));
    else first = ff_vfma_T(first, square, ALL(c[k]));
  }
  V rest = count % 2 ? ff_vfma_T(first, x, second) : ff_vfma_T(second, x, first);
  return ff_vfma_T(rest, x, ALL(c[count - 1]));
}

FF_INLINE M ff_vabove_T(V x, T limit) { return ff_vless_T(ALL(limit), x); }

FF_INLINE V ff_vat_least_T(V x, T limit) { return ff_vmaximum_T(ALL(limit), x); }

/* A constant is a head in T and the tail that T lacks of a sum of two doubles. */
#define ff_tail_T(high, low) ((T)(((high) - (double)(T)(high)) + (low)))

#define ff_ln2_tail_T() ff_tail_T(0.6931471805599453, 2.3190468138462996e-17)

/* x is n ln 2 + r. */
FF_INLINE V ff_vreduce_exp_T(V x, V *n) {
  *n = ff_vfma_T(x, ALL(1.4426950408889634), ALL(ROUNDER)) - (T)ROUNDER;
  return ff_vfma_T(*n, ALL(-ff_ln2_tail_T()), ff_vfma_T(*n, ALL(-0.6931471805599453), x));
}

FF_INLINE V ff_vsmall_expm1_T(V r) { return ff_vfma_T(r * r, ff_vexp_polynomial_T(r), r); }

FF_INLINE V ff_vsmall_exp_T(V r) {
  return ff_vfma_T(ff_vfma_T(ff_vexp_polynomial_T(r), r, ALL(1)), r, ALL(1));
}

FF_INLINE V ff_vusual_exp_T(V x) {
  V n, r = ff_vreduce_exp_T(x, &n);
  return ff_vscale_T(ff_vsmall_exp_T(r), n);
}

/* Results that underflow to zero are not computed, since some processors are slow at that. */
FF_OUTLINE V ff_vextreme_exp_T(V x) {
  M odd = ff_vabove_T(x, BITS == 32 ? 88.7 : 709.7);
  T least = BITS == 32 ? -104 : -746;
  M settled = odd | ff_vless_T(x, ALL(least)), huge = ff_vabove_T(x, BITS == 32 ? 88.8 : 709.8);
  V limit = ff_vwhere_T(huge, x, ALL(0)) * (T)(BITS == 32 ? 0x1p127 : 0x1p1023);
  V result = ff_vwhere_T(settled, limit, ff_vusual_exp_T(ff_vwhere_T(settled, ALL(0), x)));
  return ff_vpatch_T(odd & ~huge, result, x, LIBM(exp));
}

/* Where the result is a normal number, so is 2^n, and its exponent is in the rounder's last bits. */
FF_INLINE V ff_vexp_T(V x) {
  M extreme = ff_vabove_T(ff_vfabs_T(x), BITS == 32 ? 87 : 708);
  if (FF_RARELY(ff_vany_S(extreme))) return ff_vextreme_exp_T(x);
  V n, r = ff_vreduce_exp_T(x, &n);
  return ff_vsmall_exp_T(r) * (V)((VU)(n + (T)(ROUNDER + BIAS)) << MANTISSA);
}

FF_OUTLINE V ff_vexp2_T(V x) {
  M odd = ff_vabove_T(x, BIAS);
  V usual = ff_vat_least_T(ff_vwhere_T(odd, ALL(0), x), -BIAS - MANTISSA - 2);
  V n = ff_vrint_T(usual), r = (usual - n) * (T)0.6931471805599453;
  return ff_vpatch_T(odd, ff_vscale_T(1 + ff_vsmall_expm1_T(r), n), x, LIBM(exp2));
}

FF_INLINE V ff_vusual_expm1_T(V x) {
  V n, r = ff_vreduce_exp_T(x, &n), power = ff_vscale_T(ALL(1), n);
  return ff_vfma_T(power, ff_vsmall_expm1_T(r), power - 1);
}

FF_OUTLINE V ff_vexpm1_T(V x) {
  M odd = ff_vabove_T(x, BITS == 32 ? 88 : 709);
  V result = ff_vusual_expm1_T(ff_vat_least_T(ff_vwhere_T(odd, ALL(0), x), -40));
  return ff_vpatch_T(odd, ff_vcopysign_T(result, x), x, LIBM(expm1));
}

FF_INLINE V ff_vtanh_T(V x) {
  V size = ff_vminimum_T(ALL(20), ff_vfabs_T(x)), t = ff_vusual_expm1_T(size + size);
  return ff_vcopysign_T(t / (t + 2), x);
}

FF_OUTLINE V ff_vsinh_T(V x) {
  M odd = ff_vabove_T(ff_vfabs_T(x), BITS == 32 ? 88 : 709);
  V t = ff_vusual_expm1_T(ff_vwhere_T(odd, ALL(0), ff_vfabs_T(x)));
  return ff_vpatch_T(odd, ff_vcopysign_T((t + t / (t + 1)) / 2, x), x, LIBM(sinh));
}

FF_OUTLINE V ff_vcosh_T(V x) {
  M odd = ff_vabove_T(ff_vfabs_T(x), BITS == 32 ? 88 : 709);
  V t = ff_vusual_exp_T(ff_vwhere_T(odd, ALL(0), ff_vfabs_T(x)));
  return ff_vpatch_T(odd, (t + 1 / t) / 2, x, LIBM(cosh));
}

/* Neither a normal positive number nor a NaN. */
FF_INLINE M ff_vodd_logarithm_T(V x) {
  T least = BITS == 32 ? 0x1p-126 : 0x1p-1022;
  return ff_vless_T(x, ALL(least)) | ff_vequal_T(x, ALL(LIBM(inf)()));
}

/* Data may hold many zeros. A division gives them, and negative numbers, their result and flag. */
FF_OUTLINE V ff_vpatch_log_lanes_T(M odd, V result, V x, T (*scalar)(T)) {
  M outside = ff_vless_equal_T(x, ALL(0));
  V pole = ff_vwhere_T(ff_vequal_T(x, ALL(0)), ALL(-1), ALL(0));
  result = ff_vwhere_T(outside, pole / ff_vwhere_T(outside, ALL(0), ALL(1)), result);
  return ff_vpatch_T(odd & ~outside, result, x, scalar);
}

FF_INLINE V ff_vpatch_log_T(M odd, V result, V x, T (*scalar)(T)) {
  return FF_RARELY(ff_vany_S(odd)) ? ff_vpatch_log_lanes_T(odd, result, x, scalar) : result;
}

/* x is (1 + f) 2^n, with 1 + f within a factor of the root of 2 from 1. A NaN goes to n. */
FF_INLINE V ff_vreduce_log_T(V x, V *n) {
  VU one = (VU)ALL(1), biased = ((VU)x + (one - (VU)ALL(0.7071067811865476))) >> MANTISSA;
  *n = (V)((VU)ALL(ROUNDER) + biased) - (T)(ROUNDER + BIAS) + (x - x);
  return (V)((VU)x - (biased << MANTISSA) + one) - 1;
}

/* What log(1 + f) has beyond f. With s = f / (2 + f) it is 2 atanh(s) - f, and 2 s = f - f s. */
FF_INLINE V ff_vlog_excess_T(V f) {
  V s = f / (2 + f), square = s * s;
  return s * ff_vfma_T(square, ff_vlog_polynomial_T(square), -f);
}

FF_INLINE V ff_vusual_log_T(V x, V correction) {
  V n, f = ff_vreduce_log_T(x, &n);
  V small = ff_vfma_T(n, ALL(ff_ln2_tail_T()), ff_vlog_excess_T(f) + correction);
  return ff_vfma_T(n, ALL(0.6931471805599453), f + small);
}

FF_INLINE V ff_vlog_T(V x) {
  M odd = ff_vodd_logarithm_T(x);
  V result = ff_vusual_log_T(ff_vwhere_T(odd, ALL(1), x), ALL(-0.0));
  return ff_vpatch_log_T(odd, result, x, LIBM(log));
}

/* The logarithm as a head, which is returned, and a tail that adds some 6 bits or more. */
FF_INLINE V ff_vlong_log_T(V x, V *tail) {
  V n, f = ff_vreduce_log_T(x, &n), inverse = 1 / (2 + f), s = f * inverse, square = s * s;
  V lost = ff_vfma_T(-s, f, ff_vfma_T(ALL(-2), s, f)) * inverse;
  V small = ff_vfma_T(s * square, ff_vlog_polynomial_T(square), 2 * lost);
  V whole = n * (T)0.6931471805599453, head = whole + 2 * s;
  small += ff_vfma_T(n, ALL(ff_ln2_tail_T()), ff_vfma_T(n, ALL(0.6931471805599453), -whole));
  small += whole - head + 2 * s;
  V sum = head + small;
  *tail = head - sum + small;
  return sum;
}

/* Scales come with their tails, so that the logarithm of a power of the base comes out whole. */
FF_INLINE V ff_vscaled_log_T(V x, T of_e, T of_e_tail, T of_2, T of_2_tail, T (*scalar)(T)) {
  M odd = ff_vodd_logarithm_T(x);
  V n, f = ff_vreduce_log_T(ff_vwhere_T(odd, ALL(1), x), &n);
  V small = ff_vfma_T(ff_vlog_excess_T(f), ALL(of_e), ff_vfma_T(f, ALL(of_e_tail), n * of_2_tail));
  V result = ff_vfma_T(n, ALL(of_2), ff_vfma_T(f, ALL(of_e), small));
  return ff_vpatch_log_T(odd, result, x, scalar);
}

FF_OUTLINE V ff_vlog2_T(V x) {
  T tail = ff_tail_T(1.4426950408889634, 2.0355273740931033e-17);
  return ff_vscaled_log_T(x, 1.4426950408889634, tail, 1, 0, LIBM(log2));
}

FF_OUTLINE V ff_vlog10_T(V x) {
  T tail = ff_tail_T(0.4342944819032518, 1.098319650216765e-17);
  T of_2_tail = ff_tail_T(0.3010299956639812, -2.8037281277851704e-18);
  return ff_vscaled_log_T(x, 0.4342944819032518, tail, 0.3010299956639812, of_2_tail, LIBM(log10));
}

FF_INLINE V ff_vusual_log1p_T(V x) {
  V sum = 1 + x;
  return ff_vcopysign_T(ff_vusual_log_T(sum, (x - (sum - 1)) / sum), x);
}

FF_OUTLINE V ff_vlog1p_T(V x) {
  M odd = ff_vodd_logarithm_T(1 + x);
  return ff_vpatch_T(odd, ff_vusual_log1p_T(ff_vwhere_T(odd, ALL(0), x)), x, LIBM(log1p));
}

FF_OUTLINE V ff_varcsinh_T(V x) {
  M odd = ff_vabove_T(ff_vfabs_T(x), 1e18);
  V a = ff_vwhere_T(odd, ALL(0), ff_vfabs_T(x));
  V result = ff_vusual_log1p_T(ff_vfma_T(a, a / (1 + ff_vsqrt_T(ff_vfma_T(a, a, ALL(1)))), a));
  return ff_vpatch_T(odd, ff_vcopysign_T(result, x), x, LIBM(asinh));
}

FF_OUTLINE V ff_varccosh_T(V x) {
  M odd = ff_vless_T(x, ALL(1)) | ff_vabove_T(x, 1e18);
  V t = ff_vwhere_T(odd, ALL(0), x - 1);
  return ff_vpatch_T(odd, ff_vusual_log1p_T(t + ff_vsqrt_T(ff_vfma_T(t, t, t + t))), x, LIBM(acosh));
}

FF_OUTLINE V ff_varctanh_T(V x) {
  M odd = ff_vless_equal_T(ALL(1), ff_vfabs_T(x));
  V a = ff_vwhere_T(odd, ALL(0), ff_vfabs_T(x));
  V result = ff_vusual_log1p_T((a + a) / (1 - a)) / 2;
  return ff_vpatch_T(odd, ff_vcopysign_T(result, x), x, LIBM(atanh));
}

FF_OUTLINE V ff_vlogaddexp_T(V a, V b) {
  V gap = ff_vfabs_T(a - ff_vwhere_T(ff_vequal_T(a, b), ALL(0), b));
  gap = ff_vwhere_T(ff_vequal_T(a, b), ALL(0), gap);
  return ff_vmaximum_T(a, b) + ff_vusual_log1p_T(ff_vexp_T(-gap));
}

/* exp(head + tail), rounded once from a sum that is good to a third of an ulp. */
FF_INLINE V ff_vlong_exp_T(V head, V tail) {
  V n = ff_vfma_T(head, ALL(1.4426950408889634), ALL(ROUNDER)) - (T)ROUNDER;
  V exact = ff_vfma_T(n, ALL(-0.6931471805599453), head);
  V small = ff_vfma_T(n, ALL(-ff_ln2_tail_T()), tail), r = exact + small;
  return ff_vscale_T(1 + (exact + ff_vfma_T(r * r, ff_vexp_polynomial_T(r), small)), n);
}

FF_OUTLINE V ff_vpower_T(V x, V y) {
  M whole = ff_vequal_T(ff_vrint_T(y), y), negative = ff_vsignbit_T(x);
  M zero = ff_vequal_T(x, ALL(0)) & ff_vabove_T(y, 0);
  M odd = (ff_vodd_logarithm_T(ff_vfabs_T(x)) & ~zero) | (ff_vless_T(x, ALL(0)) & ~whole);
  odd |= ff_vequal_T(y, ALL(0)) & ff_visnan_T(x);
  odd |= ff_visnan_T(y) & ff_vequal_T(x, ALL(1));
  odd |= ff_vabove_T(ff_vfabs_T(y), 64); /* it would magnify the error of the logarithm */
  V tail, head = ff_vlong_log_T(ff_vwhere_T(odd | zero, ALL(1), ff_vfabs_T(x)), &tail);
  V exponent = ff_vwhere_T(odd, ALL(0), y), product = head * exponent;
  tail = ff_vfma_T(tail, exponent, ff_vfma_T(head, exponent, -product));
  odd |= ff_vabove_T(ff_vfabs_T(product), BITS == 32 ? 87 : 708);
  V size = ff_vwhere_T(zero, ALL(0), ff_vlong_exp_T(ff_vwhere_T(odd, ALL(0), product), tail));
  M flips = negative & whole & ff_vnot_equal_T(ff_vrint_T(y / 2), y / 2);
  return ff_vpatch2_T(odd, ff_vwhere_T(flips, -size, size), x, y, LIBM(pow));
}

/* For a constant base, whose logarithm is the sum of two doubles. */
FF_INLINE V ff_vpower_of_T(T base, double high, double low, V y) {
  M odd = ff_vabove_T(ff_vfabs_T(y), (BITS == 32 ? 87 : 708) / __builtin_fabs(high));
  V exponent = ff_vwhere_T(odd, ALL(0), y), product = exponent * (T)high;
  V lost = ff_vfma_T(exponent, ALL(high), -product);
  V result = ff_vlong_exp_T(product, ff_vfma_T(exponent, ALL(ff_tail_T(high, low)), lost));
  return ff_vpatch2_T(odd, result, ALL(base), y, LIBM(pow));
}

/* (head + *tail) times (b + b_tail), as a head, which is returned, and a tail. */
FF_INLINE V ff_vlong_product_T(V head, V *tail, V b, V b_tail) {
  V product = head * b;
  *tail = ff_vfma_T(head, b_tail, ff_vfma_T(*tail, b, ff_vfma_T(head, b, -product)));
  return product;
}

/* For a constant exponent of `halves` / 2, by squaring. */
FF_INLINE V ff_vsmall_power_T(V x, int halves) {
  int count = (halves < 0 ? -halves : halves) / 2;
  T limit = LIBM(ldexp)(1, (BIAS - 2 * MANTISSA) / (count + 1));
  V size = halves % 2 ? x : ff_vfabs_T(x);
  M odd = ff_vless_T(size, ALL(1 / limit)) | ff_vabove_T(size, limit);
  if (halves > 0) odd &= ff_vnonzero_S((VS)x);
  V base = ff_vwhere_T(odd, ALL(1), x), power = count ? base : ALL(1), tail = ALL(0);
#pragma GCC unroll 4
  for (int bit = 30 - __builtin_clz(count | 1); bit >= 0; bit--) {
    power = ff_vlong_product_T(power, &tail, power, tail);
    if (count >> bit & 1) power = ff_vlong_product_T(power, &tail, base, ALL(0));
  }
  if (halves % 2) power = ff_vlong_product_T(power, &tail, ff_vsqrt_T(base), ALL(0));
  power = halves < 0 ? 1 / (power + tail) : power + tail;
  if (!FF_RARELY(ff_vany_S(odd))) return power;
  return ff_vwhere_T(odd, ff_vpower_T(x, ALL(halves / (T)2)), power);
}

/* A third of the bits gives r, the reciprocal root, to 4%. Each step takes the error to its
   fourth power, and a last one of Newton's rounds the root itself. */
FF_OUTLINE V ff_vcbrt_T(V x) {
  M zero = ff_vequal_T(x, ALL(0)), odd = ff_vodd_logarithm_T(ff_vfabs_T(x)) & ~zero;
  V a = ff_vwhere_T(odd | zero, ALL(1), ff_vfabs_T(x));
  VU third = (VU)((ff_vector_u32)((VU)a >> (BITS - 16)) * 0x5555);
  V r = (V)((U)(BITS == 32 ? 0x54a21d2a : 0x553ea00000000000) - (third << (BITS - 32)));
  for (int step = 0; step < BITS / 32; step++) {
    V e = ff_vfma_T(-a * r, r * r, ALL(1));
    V series = ff_vfma_T(ff_vfma_T(e, ALL(14.0 / 81), ALL(2.0 / 9)), e, ALL(1.0 / 3));
    r = ff_vfma_T(r * e, series, r);
  }
  V root = a * r * r, square = root * root;
  V excess = ff_vfma_T(ff_vfma_T(root, root, -square), root, ff_vfma_T(square, root, -a));
  root = ff_vfma_T(excess * r, r * (T)(-1.0 / 3), root);
  return ff_vpatch_T(odd, ff_vwhere_T(zero, x, ff_vcopysign_T(root, x)), x, LIBM(cbrt));
}

FF_INLINE M ff_vodd_angle_T(V x) { return ff_vabove_T(ff_vfabs_T(x), BITS == 32 ? 1e5 : 1e12); }

/* The sine and cosine of r, where x is r and the returned count of quarter turns. */
FF_INLINE VU ff_vreduce_angle_T(V x, V *sine, V *cosine) {
  V shifted = ff_vfma_T(x, ALL(0.6366197723675814), ALL(ROUNDER)), n = shifted - (T)ROUNDER;
  V r = ff_vfma_T(n, ALL(-1.5707963267948966), x);
  r = ff_vfma_T(n, ALL(BITS == 32 ? 4.371138828673793e-8 : -6.123233995736766e-17), r);
  r = ff_vfma_T(n, ALL(BITS == 32 ? 1.7151245100058819e-15 : 1.4973849048591698e-33), r);
  V square = r * r;
  *sine = ff_vfma_T(r * square, ff_vsin_polynomial_T(square), r);
  *cosine = ff_vfma_T(ff_vfma_T(ff_vcos_polynomial_T(square), square, ALL(-0.5)), square, ALL(1));
  return (VU)shifted;
}

FF_INLINE V ff_vusual_sin_T(V x, int quarters_ahead) {
  V sine, cosine;
  VU quarters = ff_vreduce_angle_T(x, &sine, &cosine) + quarters_ahead;
  V size = ff_vwhere_T(ff_vsignbit_T((V)(quarters << (BITS - 1))), cosine, sine);
  return (V)((VU)size ^ (quarters >> 1) << (BITS - 1));
}

FF_INLINE V ff_vwith_sign_of_T(V y, V x) { return (V)((VU)y ^ ((VU)x & (U)1 << (BITS - 1))); }

FF_OUTLINE V ff_vsin_T(V x) {
  M odd = ff_vodd_angle_T(x);
  V result = ff_vusual_sin_T(ff_vwhere_T(odd, ALL(0), ff_vfabs_T(x)), 0);
  return ff_vpatch_T(odd, ff_vwith_sign_of_T(result, x), x, LIBM(sin));
}

FF_OUTLINE V ff_vcos_T(V x) {
  M odd = ff_vodd_angle_T(x);
  return ff_vpatch_T(odd, ff_vusual_sin_T(ff_vwhere_T(odd, ALL(0), ff_vfabs_T(x)), 1), x, LIBM(cos));
}

FF_OUTLINE V ff_vtan_T(V x) {
  M odd = ff_vodd_angle_T(x);
  V sine, cosine;
  VU quarters = ff_vreduce_angle_T(ff_vwhere_T(odd, ALL(0), ff_vfabs_T(x)), &sine, &cosine);
  M turned = ff_vsignbit_T((V)(quarters << (BITS - 1)));
  V result = ff_vwhere_T(turned, -cosine, sine) / ff_vwhere_T(turned, sine, cosine);
  return ff_vpatch_T(odd, ff_vwith_sign_of_T(result, x), x, LIBM(tan));
}

/* The angle is a number of eighths of a turn, plus or minus atan(t) with |t| <= 1/2. */
FF_INLINE V ff_vusual_arctan2_T(V y, V x) {
  M steep = ff_vless_T(ff_vfabs_T(x), ff_vfabs_T(y)), left = ff_vsignbit_T(x);
  V small = ff_vfabs_T(ff_vwhere_T(steep, x, y)), large = ff_vfabs_T(ff_vwhere_T(steep, y, x));
  M diagonal = ff_vless_T(large, small + small);
  V below = ff_vwhere_T(diagonal, small + large, large);
  V t = ff_vwhere_T(diagonal, small - large, small);
  t /= ff_vwhere_T(ff_vequal_T(below, ALL(0)), ALL(1), below);
  t = ff_vwhere_T(steep ^ left, -t, t);
  V eighths = ff_vwhere_T(diagonal, ALL(1), ff_vwhere_T(steep, ALL(2), ALL(0)));
  eighths = ff_vwhere_T(left, 4 - eighths, eighths);
  V square = t * t, tail = eighths * ff_tail_T(0.7853981633974483, 3.061616997868383e-17);
  V angle = t + ff_vfma_T(t * square, ff_vatan_polynomial_T(square), tail);
  return ff_vcopysign_T(ff_vfma_T(eighths, ALL(0.7853981633974483), angle), y);
}

FF_OUTLINE V ff_varctan2_T(V y, V x) {
  T limit = BITS == 32 ? 1e38 : 1e307;
  M odd = ff_vabove_T(ff_vfabs_T(x), limit) | ff_vabove_T(ff_vfabs_T(y), limit);
  V angle = ff_vusual_arctan2_T(ff_vwhere_T(odd, ALL(0), y), ff_vwhere_T(odd, ALL(0), x));
  return ff_vpatch2_T(odd, angle, y, x, LIBM(atan2));
}

FF_OUTLINE V ff_varctan_T(V x) {
  return ff_vusual_arctan2_T(ff_vclip_T(x, ALL(-1e30), ALL(1e30)), ALL(1));
}

/* arcsin |x| up to 1/2. Beyond that, half of arccos |x|, which is arcsin sqrt((1 - |x|) / 2).
   Outside the domain the root raises the flag that is due. */
FF_INLINE V ff_vhalf_angle_T(V x, M far) {
  V size = ff_vminimum_T(ALL(2), ff_vfabs_T(x));
  V square = ff_vwhere_T(far, ff_vfma_T(size, ALL(-0.5), ALL(0.5)), size * size);
  V sine = ff_vwhere_T(far, ff_vsqrt_T(square), size);
  return ff_vfma_T(sine * square, ff_vasin_polynomial_T(square), sine);
}

#define ff_right_angle_tail_T() ff_tail_T(1.5707963267948966, 6.123233995736766e-17)

FF_OUTLINE V ff_varcsin_T(V x) {
  M far = ff_vabove_T(ff_vfabs_T(x), 0.5);
  V angle = ff_vhalf_angle_T(x, far);
  V beyond = ff_vfma_T(angle, ALL(-2), ALL(ff_right_angle_tail_T())) + (T)1.5707963267948966;
  return ff_vcopysign_T(ff_vwhere_T(far, beyond, angle), x);
}

FF_OUTLINE V ff_varccos_T(V x) {
  M far = ff_vabove_T(ff_vfabs_T(x), 0.5);
  V angle = ff_vcopysign_T(ff_vhalf_angle_T(x, far), x);
  V rights = ff_vwhere_T(far, ff_vwhere_T(ff_vsignbit_T(x), ALL(2), ALL(0)), ALL(1));
  angle = ff_vfma_T(rights, ALL(ff_right_angle_tail_T()), ff_vwhere_T(far, angle + angle, -angle));
  return ff_vfma_T(rights, ALL(1.5707963267948966), angle);
}

FF_INLINE V ff_vhypot_T(V x, V y) {
  T limit = BITS == 32 ? 0x1p50 : 0x1p480;
  V large = ff_vfmax_T(ff_vfabs_T(x), ff_vfabs_T(y));
  M odd = ff_vabove_T(large, limit) | (ff_vless_T(large, ALL(1 / limit)) & ff_vabove_T(large, 0));
  V a = ff_vwhere_T(odd, ALL(0), x), b = ff_vwhere_T(odd, ALL(0), y);
  return ff_vpatch2_T(odd, ff_vsqrt_T(ff_vfma_T(a, a, b * b)), x, y, LIBM(hypot));
}

/* For 0 <= x <= 27. */
FF_INLINE V ff_vusual_erfc_T(V x) {
  V inverse = 1 / (x + 3), t = (x - 3) * inverse;
  t = ff_vfma_T(ff_vfma_T(-t, x, ff_vfma_T(ALL(-3), t + 1, x)), inverse, t);
  V p = ff_verfc_polynomial_T(t), square = x * x;
  V gauss = ff_vlong_exp_T(-square, ff_vfma_T(-x, x, square));
  inverse = 1 / ff_vfma_T(x, ALL(2), ALL(1));
  V ratio = ff_vfma_T(p, inverse, inverse);
  V lost = ff_vfma_T(ratio, x * -2, ALL(1)) + (p - ratio);
  return ff_vfma_T(ratio, gauss, lost * inverse * gauss);
}

FF_OUTLINE V ff_verf_T(V x) {
  V a = ff_vminimum_T(ALL(BITS == 32 ? 4 : 6), ff_vfabs_T(x));
  V near = ff_vfma_T(a, ff_verf_polynomial_T(a * a), a);
  return ff_vcopysign_T(ff_vwhere_T(ff_vless_T(a, ALL(1)), near, 1 - ff_vusual_erfc_T(a)), x);
}

FF_OUTLINE V ff_verfc_T(V x) {
  M odd = ff_vabove_T(x, BITS == 32 ? 9 : 26);
  V upper = ff_vusual_erfc_T(ff_vminimum_T(ALL(BITS == 32 ? 9 : 26), ff_vfabs_T(x)));
  return ff_vpatch_T(odd, ff_vwhere_T(ff_vsignbit_T(x), 2 - upper, upper), x, LIBM(erfc));
}

/* For code that seldom runs, or that uses many of them. */

FF_OUTLINE V ff_vcalled_exp_T(V x) { return ff_vexp_T(x); }

FF_OUTLINE V ff_vcalled_log_T(V x) { return ff_vlog_T(x); }

FF_OUTLINE V ff_vcalled_tanh_T(V x) { return ff_vtanh_T(x); }

FF_OUTLINE V ff_vcalled_hypot_T(V x, V y) { return ff_vhypot_T(x, y); }
