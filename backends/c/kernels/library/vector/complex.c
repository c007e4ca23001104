/* Complex numbers, as a vector of real parts and one of imaginary parts. */

// for c64 c128

typedef struct { VR re, im; } ff_vector_T;

FF_INLINE V ff_vsplat_T(T a) { return (V){ff_vsplat_R(a.re), ff_vsplat_R(a.im)}; }

FF_INLINE V ff_vwhere_T(M mask, V a, V b) {
  return (V){ff_vwhere_R(mask, a.re, b.re), ff_vwhere_R(mask, a.im, b.im)};
}

FF_INLINE V ff_vpermute_T(V a, VS from) {
  return (V){ff_vpermute_R(a.re, from), ff_vpermute_R(a.im, from)};
}

FF_INLINE V ff_vrefill_T(M active, V a) {
  return (V){ff_vrefill_R(active, a.re), ff_vrefill_R(active, a.im)};
}

/* From and to the order in memory. */
FF_INLINE V ff_vunzip_T(VR first, VR second) {
  VS even = ff_viota_S() * 2;
  return (V){ff_vpermute2_R(first, second, even), ff_vpermute2_R(first, second, even + 1)};
}

FF_INLINE VR ff_vzip_T(V a, int half) {
  VS lane = ff_viota_S();
  return ff_vpermute2_R(a.re, a.im, lane / 2 + (lane & 1) * LANES + half * LANES / 2);
}

FF_INLINE V ff_vadd_T(V a, V b) { return (V){a.re + b.re, a.im + b.im}; }

FF_INLINE V ff_vsubtract_T(V a, V b) { return (V){a.re - b.re, a.im - b.im}; }

FF_INLINE V ff_vmultiply_T(V a, V b) {
  return (V){a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

FF_INLINE V ff_vsquare_T(V a) { return ff_vmultiply_T(a, a); }

FF_INLINE V ff_vcube_T(V a) {
  return ff_vwhere_T(ff_vnonzero_T(a), ff_vmultiply_T(a, ff_vsquare_T(a)), (V){0});
}

FF_INLINE V ff_vnegative_T(V a) { return (V){-a.re, -a.im}; }

FF_INLINE V ff_vconjugate_T(V a) { return (V){a.re, -a.im}; }

FF_INLINE V ff_vdivide_T(V a, V b) {
  VR none = ff_vsplat_R(0);
  M flat = ff_vless_equal_R(ff_vfabs_R(b.im), ff_vfabs_R(b.re));
  M zero = flat & ff_vequal_R(b.re, none);
  VR large = ff_vwhere_R(flat, b.re, b.im), small = ff_vwhere_R(flat, b.im, b.re);
  VR ratio = small / ff_vwhere_R(zero, ff_vsplat_R(1), large);
  VR scale = 1 / ff_vwhere_R(zero, none, large + small * ratio);
  VR first = ff_vwhere_R(flat, a.re, a.im), second = ff_vwhere_R(flat, a.im, a.re);
  VR across = ff_vwhere_R(zero, none, first) * ratio;
  VR re = first + ff_vwhere_R(zero, none, second) * ratio;
  return (V){re * scale, ff_vwhere_R(flat, second - across, across - second) * scale};
}

FF_INLINE VR ff_vabsolute_T(V a) { return ff_vhypot_R(a.re, a.im); }

FF_INLINE M ff_visnan_T(V a) { return ff_visnan_R(a.re) | ff_visnan_R(a.im); }

FF_INLINE M ff_visinf_T(V a) { return ff_visinf_R(a.re) | ff_visinf_R(a.im); }

FF_INLINE M ff_visfinite_T(V a) { return ff_visfinite_R(a.re) & ff_visfinite_R(a.im); }

FF_INLINE M ff_vequal_T(V a, V b) { return ff_vequal_R(a.re, b.re) & ff_vequal_R(a.im, b.im); }

FF_INLINE M ff_vnot_equal_T(V a, V b) { return ~ff_vequal_T(a, b); }

FF_INLINE M ff_vnonzero_T(V a) { return ff_vnot_equal_T(a, (V){0}); }

/* As `ff_vpatch` for real numbers. */
FF_INLINE V ff_vpatch_T(M odd, V result, V a, _Complex R (*scalar)(_Complex R)) {
  for (uint64_t bits = ff_vbits_S(odd); FF_RARELY(bits); bits &= bits - 1) {
    int lane = __builtin_ctzll(bits);
    _Complex R exact = scalar(__builtin_complex(a.re[lane], a.im[lane]));
    result.re[lane] = __real__ exact, result.im[lane] = __imag__ exact;
  }
  return result;
}

/* Neither usual nor all NaN. */
FF_INLINE M ff_vodd_T(M usual, V a) { return ~(usual | (ff_visnan_R(a.re) & ff_visnan_R(a.im))); }

/* Whether the squares of the parts are in range, and not both zero. */
FF_INLINE M ff_vmoderate_T(V a) {
  R limit = BITS == 32 ? 0x1p50 : 0x1p480;
  VR large = ff_vmaximum_R(ff_vfabs_R(a.re), ff_vfabs_R(a.im));
  return ff_vabove_R(large, 1 / limit) & ff_vless_R(large, ff_vsplat_R(limit));
}

FF_OUTLINE V ff_vexp_T(V a) {
  M odd = ff_vodd_T(ff_vless_R(a.re, ff_vsplat_R(80)) & ff_visfinite_R(a.im), a);
  V z = ff_vwhere_T(odd, (V){0}, a);
  VR size = ff_vexp_R(z.re);
  return ff_vpatch_T(odd, (V){size * ff_vcos_R(z.im), size * ff_vsin_R(z.im)}, a, LIBM(cexp));
}

FF_OUTLINE V ff_vlog_T(V a) {
  M odd = ff_vodd_T(ff_vmoderate_T(a), a);
  V z = ff_vwhere_T(odd, ALL((T){1, 0}), a);
  VR x = ff_vfabs_R(z.re), y = ff_vfabs_R(z.im);
  VR large = ff_vmaximum_R(x, y), small = ff_vminimum_R(x, y);
  VR norm = ff_vfma_R(large, large, small * small);
  /* Near the unit circle, what the norm lost in rounding matters. */
  VR lost = ff_vfma_R(large, large, -norm) + small * small;
  VR size = ff_vusual_log_R(norm, lost / norm) / 2;
  return ff_vpatch_T(odd, (V){size, ff_vusual_arctan2_R(z.im, z.re)}, a, LIBM(clog));
}

FF_OUTLINE V ff_vsqrt_T(V a) {
  M odd = ff_vodd_T(ff_vmoderate_T(a), a), left = ff_vsignbit_R(a.re);
  V z = ff_vwhere_T(odd, ALL((T){1, 0}), a);
  VR size = ff_vsqrt_R(ff_vfma_R(z.re, z.re, z.im * z.im));
  VR large = ff_vsqrt_R((size + ff_vfabs_R(z.re)) / 2), small = ff_vfabs_R(z.im) / (2 * large);
  V root = {ff_vwhere_R(left, small, large), ff_vcopysign_R(ff_vwhere_R(left, large, small), z.im)};
  return ff_vpatch_T(odd, root, a, LIBM(csqrt));
}

// for c128

FF_INLINE V ff_vround_c64_T(V a) { return (V){ff_vround_f32_R(a.re), ff_vround_f32_R(a.im)}; }

FF_INLINE ff_vector_c64 ff_vnarrow_T(V a) {
  return (ff_vector_c64){ff_vnarrow_R(a.re), ff_vnarrow_R(a.im)};
}

FF_INLINE V ff_vwiden_T(ff_vector_c64 a) { return (V){ff_vwiden_R(a.re), ff_vwiden_R(a.im)}; }
