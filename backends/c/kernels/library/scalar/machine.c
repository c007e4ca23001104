/* The processor's sticky floating-point flags, and arithmetic on sizes. */

FF_INLINE unsigned long ff_float_state(void) {
#if defined(__x86_64__)
  unsigned state;
  __asm__ volatile("stmxcsr %0" : "=m"(state) : : "memory");
  return state;
#elif defined(__aarch64__)
  unsigned long state;
  __asm__ volatile("mrs %0, fpsr" : "=r"(state) : : "memory");
  return state;
#else
  return 0;
#endif
}

FF_INLINE void ff_clear_float_errors(void) {
#if defined(__x86_64__)
  unsigned state = ff_float_state();
  if (FF_RARELY(state & 13)) {
    state &= ~13u;
    __asm__ volatile("ldmxcsr %0" : : "m"(state) : "memory");
  }
#elif defined(__aarch64__)
  unsigned long state = ff_float_state();
  if (FF_RARELY(state & 7)) __asm__ volatile("msr fpsr, %0" : : "r"(state & ~7ul) : "memory");
#endif
}

FF_INLINE void ff_restore_float_errors(unsigned long earlier) {
#if defined(__x86_64__)
  unsigned state = earlier;
  if (FF_RARELY((ff_float_state() ^ state) & 13))
    __asm__ volatile("ldmxcsr %0" : : "m"(state) : "memory");
#elif defined(__aarch64__)
  __asm__ volatile("msr fpsr, %0" : : "r"(earlier) : "memory");
#endif
}

/* The errors since the flags were last cleared, as bits of a status. It clears them again. */
FF_INLINE int ff_take_float_errors(void) {
  unsigned long state = ff_float_state();
#if defined(__x86_64__)
  state = (state & 1) | (state >> 1 & 6);
#endif
  if (!FF_RARELY(state & 7)) return 0;
  ff_clear_float_errors();
  return (state & 1 ? FF_INVALID : 0) | (state & 2 ? FF_DIVIDE : 0) | (state & 4 ? FF_OVERFLOW : 0);
}

/* A size may be evaluated ahead of the check on its divisor, so division must not trap. */
FF_INLINE int64_t ff_size_quotient(int64_t a, int64_t b) {
  if (b == 0 || b == -1) return (int64_t)((uint64_t)a * (uint64_t)b);
  if (__builtin_constant_p(b) && b > 0 && !(b & (b - 1))) return a >> __builtin_ctzll(b);
  return a / b - (a % b != 0 && (a ^ b) < 0);
}

FF_INLINE int64_t ff_size_modulo(int64_t a, int64_t b) {
  if (b == 0 || b == -1) return 0;
  if (__builtin_constant_p(b) && b > 0 && !(b & (b - 1))) return a & (b - 1);
  int64_t rest = a % b;
  return rest != 0 && (rest ^ b) < 0 ? rest + b : rest;
}

/* For an index that comes from data. If GCC sees that it was a comparison, and vectorises the load,
 * it takes true for -1. */
FF_INLINE int64_t ff_opaque(int64_t index) {
  __asm__("" : "+r"(index));
  return index;
}

FF_INLINE int64_t ff_size_min(int64_t a, int64_t b) { return a < b ? a : b; }

FF_INLINE int64_t ff_size_max(int64_t a, int64_t b) { return a > b ? a : b; }

FF_INLINE int64_t ff_size_clamp(int64_t size, int64_t low, int64_t high) {
  return ff_size_min(ff_size_max(size, low), high);
}

FF_INLINE int64_t ff_size_wrap(int64_t index, int64_t extent) {
  return index < 0 ? index + extent : index;
}

/* A copy whose whole cache lines go straight to memory. */
FF_OUTLINE void ff_deposit(char *target, const char *source, int64_t bytes) {
#if defined(__x86_64__)
  typedef char Piece __attribute__((vector_size(16), aligned(1)));
  int64_t at = -(uintptr_t)target % 64;
  if (at < bytes) {
    __builtin_memcpy(target, source, at);
    for (; at + 64 <= bytes; at += 64)
      _Pragma("GCC unroll 4") for (int k = 0; k < 4; k++) {
        Piece *to = (Piece *)(target + at) + k, piece = ((const Piece *)(source + at))[k];
#ifdef __AVX__
        __asm__ volatile("vmovntdq %1, %0" : "=m"(*to) : "x"(piece));
#else
        __asm__ volatile("movntdq %1, %0" : "=m"(*to) : "x"(piece));
#endif
      }
    __asm__ volatile("sfence" ::: "memory");
    target += at, source += at, bytes -= at;
  }
#endif
  __builtin_memcpy(target, source, bytes);
}
