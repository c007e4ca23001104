/* AVX-512 F, BW, DQ and VL. Assembly stands in for immintrin.h, which is slow to compile. */

// for i8 i16 i32 i64

typedef MASK_BITS ff_mask_T;

FF_INLINE M ff_vfirst_T(int64_t count) { return __builtin_ia32_bzhi_di(-1, count); }

FF_INLINE uint64_t ff_vbits_T(M mask) { return mask; }

FF_INLINE M ff_vmask_T(_Bool all) { return -(M)all; }

FF_INLINE V ff_vones_T(M mask) { return ff_vwhere_T(mask, ALL(1), ALL(0)); }

// for i32 i64

FF_INLINE M ff_vdouble_mask_T(M mask, int half) {
  return __builtin_ia32_pdep_si(mask >> half * LANES / 2, 0x5555) * 3;
}

FF_INLINE V ff_vcompress_T(V v, M mask) {
  __asm__("vpcompress<lane> %0, %0%{%1%}" : "+v"(v) : "Yk"(mask));
  return v;
}

FF_INLINE V ff_vexpand_T(V v, M mask) {
  __asm__("vpexpand<lane> %0, %0%{%1%}" : "+v"(v) : "Yk"(mask));
  return v;
}

// for i8 i16 i32 i64 u8 u16 u32 u64

FF_INLINE V ff_vwhere_T(M mask, V a, V b) {
  __asm__("vpblendm<lane> %2, %3, %0%{%1%}" : "=v"(a) : "Yk"(mask), "v"(a), "v"(b));
  return a;
}

FF_INLINE M ff_vequal_T(V a, V b) {
  M mask;
  __asm__("vpcmpeq<lane> %2, %1, %0" : "=k"(mask) : "v"(a), "v"(b));
  return mask;
}

FF_INLINE M ff_vnot_equal_T(V a, V b) {
  M mask;
  __asm__("vpcmpneq<lane> %2, %1, %0" : "=k"(mask) : "v"(a), "v"(b));
  return mask;
}

FF_INLINE M ff_vless_T(V a, V b) {
  M mask;
  __asm__("vpcmplt<u><lane> %2, %1, %0" : "=k"(mask) : "v"(a), "v"(b));
  return mask;
}

FF_INLINE M ff_vless_equal_T(V a, V b) {
  M mask;
  __asm__("vpcmple<u><lane> %2, %1, %0" : "=k"(mask) : "v"(a), "v"(b));
  return mask;
}

FF_INLINE V ff_vminimum_T(V a, V b) {
  __asm__("vpmin<sign><lane> %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
  return a;
}

FF_INLINE V ff_vmaximum_T(V a, V b) {
  __asm__("vpmax<sign><lane> %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
  return a;
}

// for u16

FF_INLINE V ff_vmultiply_high_T(V a, V b) {
  __asm__("vpmulhuw %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
  return a;
}

// for u32 u64

FF_INLINE ff_vector_u64 ff_vmultiply_low_T(V a, V b) {
  __asm__("vpmuludq %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
  return (ff_vector_u64)a;
}

// for f32 f64

FF_INLINE V ff_vwhere_T(M mask, V a, V b) {
  __asm__("vblendm<float> %2, %3, %0%{%1%}" : "=v"(a) : "Yk"(mask), "v"(a), "v"(b));
  return a;
}

FF_INLINE M ff_vequal_T(V a, V b) {
  M mask;
  __asm__("vcmpeq<float> %2, %1, %0" : "=k"(mask) : "v"(a), "v"(b));
  return mask;
}

FF_INLINE M ff_vnot_equal_T(V a, V b) {
  M mask;
  __asm__("vcmpneq<float> %2, %1, %0" : "=k"(mask) : "v"(a), "v"(b));
  return mask;
}

FF_INLINE M ff_vless_T(V a, V b) {
  M mask;
  __asm__("vcmplt_oq<float> %2, %1, %0" : "=k"(mask) : "v"(a), "v"(b));
  return mask;
}

FF_INLINE M ff_vless_equal_T(V a, V b) {
  M mask;
  __asm__("vcmple_oq<float> %2, %1, %0" : "=k"(mask) : "v"(a), "v"(b));
  return mask;
}

/* The instruction gives b if either is a NaN, and {sae} keeps it quiet. */
FF_INLINE V ff_vminimum_T(V a, V b) {
  __asm__("vmin<float> %{sae%}, %1, %0, %0%{%2%}" : "+v"(a) : "v"(b), "Yk"(ff_vequal_T(a, a)));
  return a;
}

FF_INLINE V ff_vmaximum_T(V a, V b) {
  __asm__("vmax<float> %{sae%}, %1, %0, %0%{%2%}" : "+v"(a) : "v"(b), "Yk"(ff_vequal_T(a, a)));
  return a;
}

FF_INLINE V ff_vfma_T(V a, V b, V c) {
  return FF_X86(vfmadd<float>512_mask(a, b, c, -1, 4), fma(a, b, c));
}

FF_INLINE V ff_vsqrt_T(V x) {
  __asm__("vsqrt<float> %1, %0" : "=v"(x) : "v"(x));
  return x;
}

FF_INLINE V ff_vrint_T(V x) {
  __asm__("vrndscale<float> $8, %1, %0" : "=v"(x) : "v"(x));
  return x;
}

FF_INLINE V ff_vfloor_T(V x) {
  __asm__("vrndscale<float> $9, %1, %0" : "=v"(x) : "v"(x));
  return x;
}

FF_INLINE V ff_vscale_T(V x, V n) {
  __asm__("vscalef<float> %2, %1, %0" : "=v"(x) : "v"(x), "v"(n));
  return x;
}

// for f64

FF_INLINE VS ff_vtruncate_64_T(V x) { return __builtin_convertvector(x, VS); }

// for f32

FF_INLINE V ff_vwiden_half_T(VS bits) {
  V x;
  __asm__("vpmovdw %1, %t0; vcvtph2ps %t0, %0" : "=v"(x) : "v"(bits));
  return x;
}

FF_INLINE VS ff_vnarrow_half_T(V x) {
  VS bits;
  __asm__("vcvtps2ph $0, %1, %t0; vpmovzxwd %t0, %0" : "=v"(bits) : "v"(x));
  return bits;
}

// for i8 i16 i32 i64 f32 f64

FF_INLINE V ff_vload_some_N_T(const N *p, M mask) {
  V v;
  __asm__("<load> %1, %0%{%2%}%{z%}" : "=v"(v) : "m"(*(const ff_packed_N_T *)p), "Yk"(mask));
  return v;
}

// for i8 i16 i32 i64

FF_INLINE V ff_vload_N_T(const N *p) {
  V v;
  if (sizeof(N) == sizeof(T)) __builtin_memcpy(&v, p, sizeof v);
  else __asm__("<load> %1, %0" : "=v"(v) : "m"(*(const ff_packed_N_T *)p));
  return v;
}

FF_INLINE void ff_vstore_N_T(N *p, V v) {
  if (sizeof(N) == sizeof(T)) __builtin_memcpy(p, &v, sizeof v);
  else __asm__("<store> %1, %0" : "=m"(*(ff_packed_N_T *)p) : "v"(v));
}

FF_INLINE void ff_vstore_some_N_T(N *p, V v, M mask) {
  __asm__("<store> %1, %0%{%2%}" : "+m"(*(ff_packed_N_T *)p) : "v"(v), "Yk"(mask));
}

// for f32 f64

FF_INLINE void ff_vstore_some_N_T(N *p, V v, M mask) {
  ff_packed_N_T packed = __builtin_convertvector(v, ff_packed_N_T);
  __asm__("vmovu<narrow> %1, %0%{%2%}" : "+m"(*(ff_packed_N_T *)p) : "v"(packed), "Yk"(mask));
}

// for i32 i64 f32 f64

FF_INLINE void ff_vstore_every_N_T(N *p, V v, int step) {
  VS lane = ff_viota_S();
  if (step < 0) return ff_vstore_N_T(p - (LANES - 1), ff_vpermute_T(v, LANES - 1 - lane));
  uint64_t places = step == 3 ? 0x9249249249249249 : UINT64_MAX / ((1u << (step & 7)) - 1);
#pragma GCC unroll 4
  for (int part = 0; part < step; part++) {
    V spread = ff_vpermute_T(v, (lane + (S)(part * LANES)) / (S)step);
    ff_vstore_some_N_T(p + part * LANES, spread, places >> part * LANES);
  }
}

FF_INLINE ff_vector_u8 ff_vpick_bytes(ff_vector_u8 v, ff_vector_u8 picks) {
  __asm__("vpshufb %2, %1, %0" : "=v"(v) : "v"(v), "v"(picks));
  return v;
}

FF_INLINE ff_vector_u8 ff_vload_pieces(const void *p, const int *starts) {
  ff_vector_u8 v;
  const char *bytes = p;
  __asm__("vmovdqu8 %1, %x0; vinserti32x4 $1, %2, %0, %0;"
          "vinserti32x4 $2, %3, %0, %0; vinserti32x4 $3, %4, %0, %0"
          : "=v"(v)
          : "m"(*(const ff_piece *)(bytes + starts[0])), "m"(*(const ff_piece *)(bytes + starts[1])),
            "m"(*(const ff_piece *)(bytes + starts[2])), "m"(*(const ff_piece *)(bytes + starts[3])));
  return v;
}
