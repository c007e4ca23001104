#define FF_INLINE static inline __attribute__((always_inline))
#define FF_OUTLINE static __attribute__((noinline, unused))
#define FF_RARELY(condition) __builtin_expect(!!(condition), 0)
