/* Advanced SIMD on AArch64. */

// for i8 i16 i32 i64

FF_INLINE _Bool ff_vany_T(M mask) { return ((ff_vector_u64)mask)[0] | ((ff_vector_u64)mask)[1]; }

// for f32 f64

FF_INLINE V ff_vfma_T(V a, V b, V c) {
  __asm__("fmla %0.<shape>, %1.<shape>, %2.<shape>" : "+w"(c) : "w"(a), "w"(b));
  return c;
}

FF_INLINE V ff_vsqrt_T(V x) {
  __asm__("fsqrt %0.<shape>, %1.<shape>" : "=w"(x) : "w"(x));
  return x;
}

FF_INLINE V ff_vrint_T(V x) {
  __asm__("frintn %0.<shape>, %1.<shape>" : "=w"(x) : "w"(x));
  return x;
}

FF_INLINE V ff_vfloor_T(V x) {
  __asm__("frintm %0.<shape>, %1.<shape>" : "=w"(x) : "w"(x));
  return x;
}

FF_INLINE ff_vector_u8 ff_vpick_bytes(ff_vector_u8 v, ff_vector_u8 picks) {
  __asm__("tbl %0.16b, {%1.16b}, %2.16b" : "=w"(v) : "w"(v), "w"(picks));
  return v;
}
