/* Vectors on any machine, in the vector extensions of GCC and Clang. A file in `machines` may
   replace any definition. A mask is a vector of 0 and -1, unless it does so for the type. */

// for i8 i16 i32 i64 u8 u16 u32 u64 f32 f64

typedef T ff_vector_T __attribute__((vector_size(LANES * sizeof(T))));

/* Subtracting zero changes no value, not even a negative zero. */
FF_INLINE V ff_vsplat_T(T x) { return x - (V){0}; }

FF_INLINE V ff_vwhere_T(M mask, V a, V b) { return (V)((mask & (VS)a) | (~mask & (VS)b)); }

FF_INLINE V ff_vpermute_T(V v, VS from) { return FF_PERMUTE(v, from); }

/* Lanes of a, then b, as if they were one vector. */
FF_INLINE V ff_vpermute2_T(V a, V b, VS from) {
#ifdef __clang__
  M second = ff_vless_S(ff_vsplat_S(LANES - 1), from);
  return ff_vwhere_T(second, FF_PERMUTE(b, from & (LANES - 1)), FF_PERMUTE(a, from & (LANES - 1)));
#else
  return FF_PERMUTE(a, b, from);
#endif
}

/* Lanes past the end of a loop repeat its first one, so they raise no flag of their own. */
FF_INLINE V ff_vrefill_T(M active, V v) { return ff_vwhere_T(active, v, ALL(v[0])); }

FF_INLINE M ff_vequal_T(V a, V b) { return (M)(a == b); }

FF_INLINE M ff_vnot_equal_T(V a, V b) { return (M)(a != b); }

// for i8 i16 i32 i64

typedef VS ff_mask_T;

FF_INLINE V ff_viota_T(void) { return (V){IOTA}; }

FF_INLINE M ff_vfirst_T(int64_t count) { return ff_vless_T(ff_viota_T(), ALL(count)); }

/* One bit for each lane. */
FF_INLINE uint64_t ff_vbits_T(M mask) {
  uint64_t bits = 0;
  for (int lane = 0; lane < LANES; lane++) bits |= (uint64_t)(mask[lane] & 1) << lane;
  return bits;
}

FF_INLINE _Bool ff_vany_T(M mask) { return ff_vbits_T(mask) != 0; }

FF_INLINE M ff_vmask_T(_Bool all) { return (M){0} - (T)all; }

FF_INLINE V ff_vones_T(M mask) { return -mask; }

FF_INLINE M ff_vnonzero_T(V v) { return ff_vnot_equal_T(v, ALL(0)); }

/* The lanes of the mask move to the front, and back. */
FF_INLINE V ff_vcompress_T(V v, M mask) {
  T from[LANES], to[LANES] = {0}, *next = to;
  __builtin_memcpy(from, &v, sizeof v);
  for (uint64_t bits = ff_vbits_T(mask); bits; bits &= bits - 1) *next++ = from[__builtin_ctzll(bits)];
  __builtin_memcpy(&v, to, sizeof v);
  return v;
}

FF_INLINE V ff_vexpand_T(V v, M mask) {
  T from[LANES], to[LANES] = {0}, *next = from;
  __builtin_memcpy(from, &v, sizeof v);
  for (uint64_t bits = ff_vbits_T(mask); bits; bits &= bits - 1) to[__builtin_ctzll(bits)] = *next++;
  __builtin_memcpy(&v, to, sizeof v);
  return v;
}

/* Half of the lanes, each twice: the mask of the parts of complex numbers. */
FF_INLINE M ff_vdouble_mask_T(M mask, int half) {
  return ff_vnonzero_T(ff_vpermute_T(ff_vones_T(mask), ff_viota_T() / 2 + (T)(half * LANES / 2)));
}

// for i8 i16 i32 i64 u8 u16 u32 u64

FF_INLINE M ff_vless_T(V a, V b) { return (M)(a < b); }

FF_INLINE M ff_vless_equal_T(V a, V b) { return (M)(a <= b); }

FF_INLINE V ff_vminimum_T(V a, V b) { return ff_vwhere_T(ff_vless_T(a, b), a, b); }

FF_INLINE V ff_vmaximum_T(V a, V b) { return ff_vwhere_T(ff_vless_T(b, a), a, b); }

// for u32 u64

/* The full products of the low halves of 64-bit lanes. */
FF_INLINE ff_vector_u64 ff_vmultiply_low_T(V a, V b) {
  return ((ff_vector_u64)a & 0xffffffff) * ((ff_vector_u64)b & 0xffffffff);
}

// for f32 f64

/* Compilers emit comparisons that raise "invalid" for a NaN, so these never compare one. */
FF_INLINE M ff_vless_T(V a, V b) {
  M ordered = (M)(a == a) & (M)(b == b);
  return (M)((V)((VS)a & ordered) < (V)((VS)b & ordered));
}

FF_INLINE M ff_vless_equal_T(V a, V b) { return ff_vless_T(a, b) | (M)(a == b); }

FF_INLINE V ff_vminimum_T(V a, V b) {
  return ff_vwhere_T(ff_vless_T(a, b) | ff_visnan_T(a), a, b);
}

FF_INLINE V ff_vmaximum_T(V a, V b) {
  return ff_vwhere_T(ff_vless_T(b, a) | ff_visnan_T(a), a, b);
}

FF_INLINE V ff_vfma_T(V a, V b, V c) {
  for (int lane = 0; lane < LANES; lane++) a[lane] = LIBM(fma)(a[lane], b[lane], c[lane]);
  return a;
}

FF_INLINE V ff_vsqrt_T(V x) {
  for (int lane = 0; lane < LANES; lane++) x[lane] = LIBM(sqrt)(x[lane]);
  return x;
}

FF_INLINE V ff_vrint_T(V x) {
  for (int lane = 0; lane < LANES; lane++) x[lane] = LIBM(rint)(x[lane]);
  return x;
}

FF_INLINE V ff_vfloor_T(V x) {
  for (int lane = 0; lane < LANES; lane++) x[lane] = LIBM(floor)(x[lane]);
  return x;
}

FF_INLINE V ff_vceil_T(V x) { return -ff_vfloor_T(-x); }

FF_INLINE V ff_vtrunc_T(V x) { return ff_vcopysign_T(ff_vfloor_T(ff_vfabs_T(x)), x); }

/* x times two to the whole number n. Two factors reach the subnormal numbers. */
FF_INLINE V ff_vscale_T(V x, V n) {
  VU biased = (VU)(n + (T)(ROUNDER + 2 * BIAS)) & 0xffff, half = biased >> 1;
  return x * (V)(half << MANTISSA) * (V)((biased - half) << MANTISSA);
}

/* float16 is widened from its bits and narrowed to them. */

// for f64

FF_INLINE V ff_vwiden_half_T(VS bits) {
  ff_vector_i32 low = ff_vpermute_i32((ff_vector_i32)bits, ff_viota_i32() % LANES * 2);
  return ff_vwiden_T(ff_vwiden_half_f32(low));
}

FF_INLINE VS ff_vnarrow_half_T(V x) {
  U dropped = (1 << 29) - 1;
  V odd = (V)(((VU)x | (((VU)x & dropped) + dropped)) & ~dropped);
  return (VS)ff_vpermute_i32(ff_vnarrow_half_f32(ff_vnarrow_T(odd)), ff_viota_i32() / 2) & 0xffff;
}

// for f32

FF_INLINE V ff_vwiden_half_T(VS bits) {
  V x = {0};
  for (int lane = 0; lane < LANES; lane++) x[lane] = ff_widen_f16(bits[lane]);
  return x;
}

FF_INLINE VS ff_vnarrow_half_T(V x) {
  VS bits = {0};
  for (int lane = 0; lane < LANES; lane++) bits[lane] = ff_narrow_T(x[lane]);
  return bits;
}

/* An element in memory may be narrower than the lane that holds it. */

// for i8 i16 i32 i64 f32 f64

typedef N ff_packed_N_T __attribute__((vector_size(LANES * sizeof(N)), aligned(1)));

FF_INLINE V ff_vload_N_T(const N *p) {
  return __builtin_convertvector(*(const ff_packed_N_T *)p, V);
}

FF_INLINE void ff_vstore_N_T(N *p, V v) {
  *(ff_packed_N_T *)p = __builtin_convertvector(v, ff_packed_N_T);
}

/* Lanes outside the mask touch no memory, and load as zero. */
FF_INLINE V ff_vload_some_N_T(const N *p, M mask) {
  N elements[LANES] = {0};
  for (uint64_t bits = ff_vbits_S(mask); bits; bits &= bits - 1)
    elements[__builtin_ctzll(bits)] = p[__builtin_ctzll(bits)];
  return ff_vload_N_T(elements);
}

FF_INLINE void ff_vstore_some_N_T(N *p, V v, M mask) {
  N elements[LANES];
  ff_vstore_N_T(elements, v);
  for (uint64_t bits = ff_vbits_S(mask); bits; bits &= bits - 1)
    p[__builtin_ctzll(bits)] = elements[__builtin_ctzll(bits)];
}

FF_INLINE V ff_vload_first_N_T(const N *p, int64_t count) {
  N elements[LANES] = {0};
  __builtin_memcpy(elements, p, count * sizeof(N));
  return ff_vload_N_T(elements);
}

FF_INLINE void ff_vstore_first_N_T(N *p, V v, int64_t count) {
  N elements[LANES];
  ff_vstore_N_T(elements, v);
  __builtin_memcpy(p, elements, count * sizeof(N));
}

/* Every step-th element, for a small step. Only what lies between the ends is read. */
FF_INLINE V ff_vload_every_N_T(const N *p, int step) {
  VS lane = ff_viota_S();
  if (step < 0) return ff_vpermute_T(ff_vload_N_T(p - (LANES - 1)), LANES - 1 - lane);
  V v = ff_vpermute_T(ff_vload_N_T(p), lane * (S)step & (LANES - 1));
#pragma GCC unroll 4
  for (int part = 1; part < step; part++) {
    int start = part < step - 1 ? part * LANES : (LANES - 1) * (step - 1);
    M earlier = ff_vfirst_S((part * LANES + step - 1) / step);
    V more = ff_vpermute_T(ff_vload_N_T(p + start), (lane * (S)step - (S)start) & (LANES - 1));
    v = ff_vwhere_T(earlier, v, more);
  }
  return v;
}

/* A vector as parts of 16 bytes, each with a place of its own in memory. */

typedef uint8_t ff_piece __attribute__((vector_size(16), aligned(1)));

FF_INLINE ff_vector_u8 ff_vload_pieces(const void *p, const int *starts) {
  union { ff_vector_u8 whole; ff_piece parts[sizeof(ff_vector_u8) / 16]; } v;
  for (unsigned part = 0; part < sizeof v / 16; part++)
    v.parts[part] = *(const ff_piece *)((const char *)p + starts[part]);
  return v.whole;
}

FF_INLINE ff_vector_u8 ff_vload_half_pieces(const void *p, const int *starts) {
  ff_vector_u64 v = {0};
#pragma GCC unroll 4
  for (unsigned part = 0; part < sizeof v / 16; part++) {
    uint64_t half;
    __builtin_memcpy(&half, (const char *)p + starts[part], 8);
    v = ff_vwhere_u64(ff_vfirst_i64(2 * part), v, ff_vsplat_u64(half));
  }
  return (ff_vector_u8)v;
}

FF_INLINE void ff_vstore_pieces(char *p, ff_vector_u8 whole, int apart, int length) {
  union { ff_vector_u8 whole; ff_piece parts[sizeof whole / 16]; } v = {whole};
#pragma GCC unroll 4
  for (unsigned part = 0; part < sizeof v / 16; part++) {
    ff_piece piece = v.parts[part];
    __builtin_memcpy(p + part * apart, &piece, length);
  }
}

/* Each byte is the one that `picks` names in its own part, or zero for 128. */
FF_INLINE ff_vector_u8 ff_vpick_bytes(ff_vector_u8 v, ff_vector_u8 picks) {
  ff_vector_u8 picked;
  for (unsigned byte = 0; byte < sizeof v; byte++)
    picked[byte] = picks[byte] < 16 ? v[(byte & ~15) + picks[byte]] : 0;
  return picked;
}
