/* AVX2 with FMA and F16C. Assembly stands in for immintrin.h, which is slow to compile. */

// for i8 i16 i32 i64 u8 u16 u32 u64

FF_INLINE V ff_vwhere_T(M mask, V a, V b) {
  __asm__("vpblendvb %1, %2, %3, %0" : "=x"(a) : "x"(mask), "x"(a), "x"(b));
  return a;
}

// for i8 i16 i32 u8 u16 u32

FF_INLINE V ff_vminimum_T(V a, V b) {
  __asm__("vpmin<sign><lane> %2, %1, %0" : "=x"(a) : "x"(a), "x"(b));
  return a;
}

FF_INLINE V ff_vmaximum_T(V a, V b) {
  __asm__("vpmax<sign><lane> %2, %1, %0" : "=x"(a) : "x"(a), "x"(b));
  return a;
}

// for i8 i16

FF_INLINE uint64_t ff_vbits_T(M mask) {
  unsigned bits;
  __asm__("vpmovmskb %1, %0" : "=r"(bits) : "x"(mask));
  return BITS == 8 ? bits : __builtin_ia32_pext_si(bits, 0x55555555);
}

// for i32 i64

FF_INLINE uint64_t ff_vbits_T(M mask) {
  unsigned bits;
  __asm__("vmovmsk<float> %1, %0" : "=r"(bits) : "x"(mask));
  return bits;
}

/* The numbers of the 32-bit lanes are picked out, or spread, as bytes of a word. */
FF_INLINE V ff_vrepack_T(V v, M mask, _Bool compress) {
  uint64_t all = 0x0706050403020100, bits = ff_vbits_i32((ff_mask_i32)mask);
  uint64_t bytes = __builtin_ia32_pdep_di(bits, 0x0101010101010101) * 0xff;
  uint64_t from = compress ? __builtin_ia32_pext_di(all, bytes) : __builtin_ia32_pdep_di(all, bytes);
  return (V)ff_vpermute_i32((ff_vector_i32)v, ff_vload_u8_i32((const uint8_t *)&from));
}

FF_INLINE V ff_vcompress_T(V v, M mask) { return ff_vrepack_T(v, mask, 1); }

FF_INLINE V ff_vexpand_T(V v, M mask) { return ff_vrepack_T(v, mask, 0); }

// for u16

FF_INLINE V ff_vmultiply_high_T(V a, V b) {
  __asm__("vpmulhuw %2, %1, %0" : "=x"(a) : "x"(a), "x"(b));
  return a;
}

// for u32 u64

FF_INLINE ff_vector_u64 ff_vmultiply_low_T(V a, V b) {
  __asm__("vpmuludq %2, %1, %0" : "=x"(a) : "x"(a), "x"(b));
  return (ff_vector_u64)a;
}

// for i64 u64

/* Each half becomes the mantissa of a double, and only their sum rounds. */
FF_INLINE ff_vector_f64 ff_vto_double_T(V a) {
  uint64_t bias = (T)-1 < 0 ? 1u << 31 : 0;
  ff_vector_f64 high = (ff_vector_f64)((VU)a >> 32 ^ (0x4530000000000000 | bias));
  ff_vector_f64 low = (ff_vector_f64)(((VU)a & 0xffffffff) | 0x4330000000000000);
  return high - (0x1p84 + 0x1p32 * bias + 0x1p52) + low;
}

// for f32 f64

FF_INLINE V ff_vwhere_T(M mask, V a, V b) {
  __asm__("vblendv<float> %1, %2, %3, %0" : "=x"(a) : "x"(mask), "x"(a), "x"(b));
  return a;
}

FF_INLINE M ff_vless_T(V a, V b) {
  M mask;
  __asm__("vcmplt_oq<float> %2, %1, %0" : "=x"(mask) : "x"(a), "x"(b));
  return mask;
}

FF_INLINE M ff_vless_equal_T(V a, V b) {
  M mask;
  __asm__("vcmple_oq<float> %2, %1, %0" : "=x"(mask) : "x"(a), "x"(b));
  return mask;
}

FF_INLINE V ff_vfma_T(V a, V b, V c) { return FF_X86(vfmadd<float>256(a, b, c), fma(a, b, c)); }

FF_INLINE V ff_vsqrt_T(V x) {
  __asm__("vsqrt<float> %1, %0" : "=x"(x) : "x"(x));
  return x;
}

FF_INLINE V ff_vrint_T(V x) {
  __asm__("vround<float> $8, %1, %0" : "=x"(x) : "x"(x));
  return x;
}

FF_INLINE V ff_vfloor_T(V x) {
  __asm__("vround<float> $9, %1, %0" : "=x"(x) : "x"(x));
  return x;
}

// for f64

/* GCC 12 would convert each half apart. */
FF_INLINE V ff_vextend_T(ff_packed_f32_T x) {
  V wide;
  __asm__("vcvtps2pd %1, %0" : "=x"(wide) : "x"(x));
  return wide;
}

FF_INLINE ff_vector_f64 ff_vload_f32_f64(const float *p) {
  return ff_vextend_f64(*(const ff_packed_f32_f64 *)p);
}

// for f32

FF_INLINE V ff_vwiden_half_T(VS bits) {
  V x;
  __asm__("vpackusdw %1, %1, %0; vpermq $8, %0, %0; vcvtph2ps %x0, %0" : "=x"(x) : "x"(bits));
  return x;
}

FF_INLINE VS ff_vnarrow_half_T(V x) {
  VS bits;
  __asm__("vcvtps2ph $0, %1, %x0; vpmovzxwd %x0, %0" : "=x"(bits) : "x"(x));
  return bits;
}

// for i8 i16 i32 i64

FF_INLINE V ff_vload_N_T(const N *p) {
  V v;
  if (sizeof(N) == sizeof(T)) __builtin_memcpy(&v, p, sizeof v);
  else __asm__("<load> %1, %0" : "=x"(v) : "m"(*(const ff_packed_N_T *)p));
  return v;
}

/* The low bytes of the lanes move to the front. */
FF_INLINE void ff_vstore_N_T(N *p, V v) {
  ff_vector_u8 byte = (ff_vector_u8)ff_viota_i8();
  ff_vector_u8 from = (byte / sizeof(N) * sizeof(T) + byte % sizeof(N)) % sizeof v;
  byte = ff_vpermute_u8((ff_vector_u8)v, (ff_vector_i8)from);
  __builtin_memcpy(p, &byte, LANES * sizeof(N));
}

// for i32 i64 f32 f64 of the same width

FF_INLINE V ff_vload_some_N_T(const N *p, M mask) {
  V v;
  __asm__("vmaskmov<float> %1, %2, %0" : "=x"(v) : "m"(*(const ff_packed_N_T *)p), "x"(mask));
  return v;
}

FF_INLINE void ff_vstore_some_N_T(N *p, V v, M mask) {
  __asm__("vmaskmov<float> %1, %2, %0" : "+m"(*(ff_packed_N_T *)p) : "x"(v), "x"(mask));
}

FF_INLINE ff_vector_u8 ff_vpick_bytes(ff_vector_u8 v, ff_vector_u8 picks) {
  __asm__("vpshufb %2, %1, %0" : "=x"(v) : "x"(v), "x"(picks));
  return v;
}

FF_INLINE ff_vector_u8 ff_vload_pieces(const void *p, const int *starts) {
  ff_vector_u8 v;
  const ff_piece *high = (const void *)((const char *)p + starts[1]);
  __asm__("vinserti128 $1, %2, %t1, %0"
          : "=x"(v) : "x"(*(const ff_piece *)((const char *)p + starts[0])), "m"(*high));
  return v;
}
