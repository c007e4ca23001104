/* Exact arithmetic on vectors, with the meaning of its namesake in `scalar`. */

// for i8 i16 i32 i64 u8 u16 u32 u64

FF_INLINE V ff_vleft_shift_T(V a, V count) {
  M within = ff_vless_U((VU)count, ff_vsplat_U(BITS));
  return ff_vwhere_T(within, (V)((VU)a << ((VU)count & (BITS - 1))), ALL(0));
}

FF_INLINE V ff_vclip_T(V x, V low, V high) { return ff_vminimum_T(ff_vmaximum_T(x, low), high); }

FF_INLINE V ff_vsquare_T(V a) { return a * a; }

// for i64 u64

FF_INLINE ff_vector_f64 ff_vto_double_T(V a) { return __builtin_convertvector(a, ff_vector_f64); }

/* An integer that a double holds exactly, and that rounds to the same float. */
FF_INLINE V ff_vround_to_odd_T(V a) {
  V odd = (a | ((a & 0x7ff) + 0x7ff)) & ~ALL(0x7ff), top = a >> 53;
  return ff_vwhere_T(ff_vequal_T(top, top >> 11), a, odd);
}

// for i8 i16 i32 i64

FF_INLINE V ff_vright_shift_T(V a, V count) {
  return a >> (V)ff_vminimum_U((VU)count, ff_vsplat_U(BITS - 1));
}

FF_INLINE V ff_vabsolute_T(V a) { return ff_vmaximum_T(a, -a); }

FF_INLINE V ff_vbitwise_count_T(V a) { return (V)ff_vbitwise_count_U((VU)ff_vabsolute_T(a)); }

FF_INLINE V ff_vsign_T(V a) { return ff_vclip_T(a, ALL(-1), ALL(1)); }

// for u8 u16 u32 u64

FF_INLINE V ff_vright_shift_T(V a, V count) {
  return ff_vwhere_T(ff_vless_T(count, ALL(BITS)), a >> (count & (BITS - 1)), ALL(0));
}

/* Counts of pairs, then of fours, and so on. */
FF_INLINE V ff_vbitwise_count_T(V a) {
  ff_vector_u64 n = (ff_vector_u64)a;
  n -= n >> 1 & 0x5555555555555555;
  n = (n & 0x3333333333333333) + (n >> 2 & 0x3333333333333333);
  a = (V)((n + (n >> 4)) & 0x0f0f0f0f0f0f0f0f);
#pragma GCC unroll 3
  for (int shift = 8; shift < BITS; shift *= 2) a += a >> shift;
  return a & 127;
}

/* Division by a number that a loop does not change is a multiplication (Granlund and
   Montgomery, "Division by invariant integers using multiplication", figure 4.1). */

// for u16 u32 u64

typedef struct { T multiplier; int first, second; } ff_divider_T;

FF_INLINE T ff_multiplier_T(T divisor) {
  T excess = ((T)2 << (63 - __builtin_clzll(divisor - 1))) - divisor;
  return ((unsigned __int128)excess << BITS) / divisor + 1;
}

/* A constant function, which the compiler moves out of loops. */
FF_OUTLINE __attribute__((const)) T ff_find_multiplier_T(T divisor) {
  return divisor > 1 ? ff_multiplier_T(divisor) : 1;
}

FF_INLINE ff_divider_T ff_make_divider_T(T divisor) {
  _Bool known = __builtin_constant_p(divisor) && divisor > 1;
  T multiplier = known ? ff_multiplier_T(divisor) : ff_find_multiplier_T(divisor);
  return (ff_divider_T){multiplier, divisor > 1, 63 - __builtin_clzll((T)(divisor - 1) | 1)};
}

FF_INLINE V ff_vquotient_T(V a, ff_divider_T by) {
  V high = ff_vmultiply_high_T(a, ALL(by.multiplier));
  return (((a - high) >> (T)by.first) + high) >> (T)by.second;
}

// for u16

FF_INLINE V ff_vmultiply_high_T(V a, V b) {
  for (int lane = 0; lane < LANES; lane++) a[lane] = (uint32_t)a[lane] * b[lane] >> 16;
  return a;
}

// for u32

FF_INLINE V ff_vmultiply_high_T(V a, V all) {
  ff_vector_u64 odd = ff_vmultiply_low_T((V)((ff_vector_u64)a >> 32), all);
  return (V)((ff_vmultiply_low_T(a, all) >> 32) | (odd & 0xffffffff00000000));
}

// for u64

FF_INLINE V ff_vmultiply_high_T(V a, V b) {
  V middle = ff_vmultiply_low_T(a >> 32, b) + (ff_vmultiply_low_T(a, b) >> 32);
  V carry = ff_vmultiply_low_T(a, b >> 32) + (middle & 0xffffffff);
  return ff_vmultiply_low_T(a >> 32, b >> 32) + (middle >> 32) + (carry >> 32);
}

// for i16 i32 i64

/* For a positive divisor. The floor of a / b is ~(~a / b) where a is negative. */
FF_INLINE V ff_vquotient_T(V a, ff_divider_U by) {
  V negative = a >> (BITS - 1);
  return (V)ff_vquotient_U((VU)(a ^ negative), by) ^ negative;
}

// for f32 f64

FF_INLINE _Bool ff_vdivides_as_T(VS a, VS b, _Bool is_signed) {
  VU large = ((VU)a + ((U)is_signed << (MANTISSA - 2)) | ((VU)b - 1)) >> (MANTISSA - 2 + is_signed);
  return !ff_vany_S(ff_vnonzero_S((VS)large));
}

/* No such quotient is rounded up to a whole number. */
FF_INLINE VS ff_vquotient_as_T(VS a, VS b) {
  V quotient = ff_vfloor_T(ff_vfrom_small_T(a) / ff_vfrom_small_T(b));
  return (VS)(quotient + (T)ROUNDER) - (VS)ALL(ROUNDER);
}

FF_INLINE V ff_vsquare_T(V x) { return x * x; }

FF_INLINE V ff_vfabs_T(V x) { return (V)((VU)x & ~((U)1 << (BITS - 1))); }

FF_INLINE V ff_vcopysign_T(V x, V sign) {
  return (V)((VU)ff_vfabs_T(x) | ((VU)sign & (U)1 << (BITS - 1)));
}

FF_INLINE M ff_visnan_T(V x) { return ff_vnot_equal_T(x, x); }

FF_INLINE M ff_visinf_T(V x) { return ff_vequal_T(ff_vfabs_T(x), ALL(LIBM(inf)())); }

FF_INLINE M ff_visfinite_T(V x) { return ff_vless_T(ff_vfabs_T(x), ALL(LIBM(inf)())); }

FF_INLINE M ff_vsignbit_T(V x) { return ff_vless_S((VS)x, ff_vsplat_S(0)); }

FF_INLINE V ff_vfmin_T(V a, V b) { return ff_vwhere_T(ff_vless_T(a, b) | ff_visnan_T(b), a, b); }

FF_INLINE V ff_vfmax_T(V a, V b) { return ff_vwhere_T(ff_vless_T(b, a) | ff_visnan_T(b), a, b); }

FF_INLINE V ff_vclip_T(V x, V low, V high) { return ff_vminimum_T(high, ff_vmaximum_T(low, x)); }

FF_INLINE V ff_vsign_T(V x) {
  V sign = ff_vwhere_T(ff_vequal_T(x, ALL(0)), ALL(0), ff_vcopysign_T(ALL(1), x));
  return ff_vwhere_T(ff_visnan_T(x), x, sign);
}

FF_INLINE V ff_vheaviside_T(V x, V at_zero) {
  return ff_vwhere_T(ff_vequal_T(x, ALL(0)), at_zero, ff_vmaximum_T(ff_vsign_T(x), ALL(0)));
}

FF_INLINE V ff_vdeg2rad_T(V x) { return x * ff_deg2rad_T(1); }

FF_INLINE V ff_vrad2deg_T(V x) { return x * ff_rad2deg_T(1); }

/* Vector code covers the usual arguments. The `odd` lanes get a harmless one there, and then the
   result and flags of a scalar function. A NaN is never odd, as data may hold many. */
FF_OUTLINE V ff_vpatch_lanes_T(M odd, V result, V x, V y, T (*scalar)(T, T)) {
  for (uint64_t bits = ff_vbits_S(odd); bits; bits &= bits - 1) {
    int lane = __builtin_ctzll(bits);
    result[lane] = scalar(x[lane], y[lane]);
  }
  return result;
}

FF_INLINE V ff_vpatch2_T(M odd, V result, V x, V y, T (*scalar)(T, T)) {
  return FF_RARELY(ff_vany_S(odd)) ? ff_vpatch_lanes_T(odd, result, x, y, scalar) : result;
}

/* Every calling convention in use lets a function ignore a second argument in a register. */
FF_INLINE V ff_vpatch_T(M odd, V result, V x, T (*scalar)(T)) {
  return ff_vpatch2_T(odd, result, x, x, (T (*)(T, T))(void (*)(void))scalar);
}

/* Infinite arguments, a zero divisor, and quotients too large to be whole numbers exactly. */
FF_INLINE M ff_vodd_division_T(V a, V b) {
  V least = ff_vfabs_T(a) * (T)(BITS == 32 ? 0x1p-21 : 0x1p-50);
  return ff_vless_equal_T(ff_vfabs_T(b), least) | ff_visinf_T(b);
}

FF_INLINE V ff_vusual_fmod_T(V a, V b) {
  V x = ff_vfabs_T(a), y = ff_vfabs_T(b), rest = ff_vfma_T(-ff_vfloor_T(x / y), y, x);
  return ff_vcopysign_T(rest + ff_vwhere_T(ff_vless_T(rest, ALL(0)), y, ALL(0)), a);
}

FF_INLINE V ff_vusual_remainder_T(V a, V b) {
  V rest = ff_vusual_fmod_T(a, b);
  M opposed = ff_vsignbit_T((V)((VU)rest ^ (VU)b)) & ff_vnot_equal_T(rest, ALL(0));
  return ff_vcopysign_T(rest + ff_vwhere_T(opposed, b, ALL(0)), b);
}

FF_OUTLINE V ff_vfmod_T(V a, V b) {
  M odd = ff_vodd_division_T(a, b);
  V rest = ff_vusual_fmod_T(ff_vwhere_T(odd, ALL(1), a), ff_vwhere_T(odd, ALL(1), b));
  return ff_vpatch2_T(odd, rest, a, b, ff_fmod_T);
}

FF_OUTLINE V ff_vremainder_T(V a, V b) {
  M odd = ff_vodd_division_T(a, b);
  V rest = ff_vusual_remainder_T(ff_vwhere_T(odd, ALL(1), a), ff_vwhere_T(odd, ALL(1), b));
  return ff_vpatch2_T(odd, rest, a, b, ff_remainder_T);
}

FF_OUTLINE V ff_vfloor_divide_T(V a, V b) {
  M odd = ff_vodd_division_T(a, b);
  V x = ff_vwhere_T(odd, ALL(1), a), y = ff_vwhere_T(odd, ALL(1), b);
  V quotient = x / y, whole = ff_vfloor_T(quotient);
  /* A quotient that was rounded up to a whole number leaves a rest of the wrong sign. */
  V rest = ff_vfma_T(-whole, y, x);
  M above = ff_vsignbit_T((V)((VU)rest ^ (VU)y)) & ff_vnot_equal_T(rest, ALL(0));
  return ff_vpatch2_T(odd, ff_vwhere_T(above, whole - 1, whole), a, b, ff_floor_divide_T);
}

/* A narrow float is held in a wide lane, and rounded after every operation. */

FF_INLINE V ff_vround_f16_T(V x) { return ff_vwiden_half_T(ff_vnarrow_half_T(x)); }

// for f64

FF_INLINE V ff_vextend_T(ff_packed_f32_T x) { return __builtin_convertvector(x, V); }

FF_INLINE V ff_vround_f32_T(V x) {
  return ff_vextend_T(__builtin_convertvector(x, ff_packed_f32_T));
}

/* To and from the vector type of float, for functions that must round as they do there. */
FF_INLINE ff_vector_f32 ff_vnarrow_T(V x) {
  ff_packed_f32_T half = __builtin_convertvector(x, ff_packed_f32_T);
#if __has_builtin(__builtin_shufflevector)
  return __builtin_shufflevector(half, half, IOTA, IOTA);
#else
  return (union { ff_packed_f32_T halves[2]; ff_vector_f32 whole; }){{half, half}}.whole;
#endif
}

FF_INLINE V ff_vwiden_T(ff_vector_f32 x) {
  union { ff_vector_f32 whole; ff_packed_f32_T half; } both = {x};
  return ff_vextend_T(both.half);
}

FF_INLINE VS ff_vtruncate_32_T(V x) {
  ff_packed_i32_S narrow = __builtin_convertvector(x, ff_packed_i32_S);
  return __builtin_convertvector(narrow, VS);
}

FF_INLINE VS ff_vtruncate_64_T(V x) {
  VS whole = {0};
  _Pragma("GCC unroll 8") for (int lane = 0; lane < LANES; lane++)
    whole[lane] = FF_WHOLE(int64_t, x[lane]);
  return whole;
}

/* Integers of up to 51 bits: the rounder has them in its last bits. */
FF_INLINE V ff_vfrom_small_T(VS n) { return (V)((VS)ALL(ROUNDER) + n) - (T)ROUNDER; }

// for f32

FF_INLINE VS ff_vtruncate_32_T(V x) { return __builtin_convertvector(x, VS); }

FF_INLINE V ff_vfrom_small_T(VS n) { return __builtin_convertvector(n, V); }

/* A bfloat16 is the upper half of a float32. */

FF_INLINE ff_vector_i32 ff_vto_bfloat16_f32(ff_vector_f32 x) {
  ff_vector_u32 bits = (ff_vector_u32)x, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return ff_vwhere_i32(ff_visnan_f32(x), ff_vsplat_i32(0x7fc0), (ff_vector_i32)rounded);
}

FF_INLINE ff_vector_f32 ff_vfrom_bfloat16_i32(ff_vector_i32 bits) { return (ff_vector_f32)(bits << 16); }

FF_INLINE ff_vector_i64 ff_vto_bfloat16_f64(ff_vector_f64 x) {
  ff_vector_i32 bits = ff_vto_bfloat16_f32(ff_vnarrow_f64(x));
  return (ff_vector_i64)ff_vpermute_i32(bits, ff_viota_i32() / 2) & 0xffff;
}

FF_INLINE ff_vector_f64 ff_vfrom_bfloat16_i64(ff_vector_i64 bits) {
  ff_vector_i32 even = ff_viota_i32() * 2 % (int)(sizeof bits / 4);
  return ff_vwiden_f64(ff_vfrom_bfloat16_i32(ff_vpermute_i32((ff_vector_i32)bits, even)));
}

// for f32 f64

FF_INLINE VS ff_vexponent_field_T(V x) { return (VS)((VU)x << 1 >> (MANTISSA + 1)); }

/* Subnormal numbers are scaled up by 2 ** 64. */
FF_INLINE V ff_vnormalised_T(V x) {
  return x * ff_vwhere_T(ff_vless_S(ff_vexponent_field_T(x), ff_vsplat_S(1)), ALL(0x1p64), ALL(1));
}

FF_INLINE M ff_vhas_exponent_T(V x) { return ff_visfinite_T(x) & ff_vnot_equal_T(x, ALL(0)); }

FF_INLINE V ff_vmantissa_T(V x) {
  VU bits = (VU)ff_vnormalised_T(x) & ~((U)(2 * BIAS + 1) << MANTISSA);
  return ff_vwhere_T(ff_vhas_exponent_T(x), (V)(bits | (U)(BIAS - 1) << MANTISSA), x);
}

FF_INLINE VS ff_vexponent_T(V x) {
  M is_subnormal = ff_vless_S(ff_vexponent_field_T(x), ff_vsplat_S(1));
  VS bias = ff_vwhere_S(is_subnormal, ff_vsplat_S(BIAS + 63), ff_vsplat_S(BIAS - 1));
  VS exponent = ff_vexponent_field_T(ff_vnormalised_T(x)) - bias;
  return ff_vwhere_S(ff_vhas_exponent_T(x), exponent, ff_vsplat_S(0));
}
