#define FF_INLINE static inline __attribute__((always_inline))
#define FF_OUTLINE static __attribute__((noinline, unused))
#define FF_RARELY(condition) __builtin_expect_with_probability(!!(condition), 0, 0.9999)
/* GCC 12 turns a conversion to an integer and back into `trunc`, which keeps the sign of a zero. */
#if !defined(__clang__) && __GNUC__ >= 12
#define FF_WHOLE(type, x) __builtin_assoc_barrier((type)(x))
#else
#define FF_WHOLE(type, x) ((type)(x))
#endif
#ifndef __clang__
#define FF_PERMUTE __builtin_shuffle
#define FF_X86(builtin, portable) __builtin_ia32_##builtin
#elif __has_builtin(__builtin_elementwise_fma)
#define FF_PERMUTE __builtin_shufflevector
#define FF_X86(builtin, portable) __builtin_elementwise_##portable
#else
#define FF_PERMUTE __builtin_shufflevector
#define FF_X86(builtin, portable) __builtin_ia32_##builtin
#endif
