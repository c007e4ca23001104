/* Random numbers, exactly as NumPy and Python draw them. */

FF_INLINE _Bool ff_stream_is_open(ff_frame *frame, ff_stream *stream, ff_cell *owner) {
  return !FF_RARELY(!stream->object || stream->owner != owner) ||
         ff_engine->open_stream(frame, stream, owner);
}

FF_INLINE double ff_draw_unit(ff_stream *stream) {
  return stream->bits->next_double(stream->bits->state);
}

FF_INLINE int64_t ff_draw_integer(ff_stream *stream, int64_t low, int64_t high, _Bool is_masked) {
  uint64_t drawn;
  void (*fill)(void *, uint64_t, uint64_t, int64_t, _Bool, uint64_t *) = stream->routine;
  fill(stream->bits, low, (uint64_t)high - low - 1, 1, is_masked, &drawn);
  return drawn;
}

FF_INLINE void ff_shuffle(ff_stream *stream, int64_t *items, int64_t count, _Bool is_masked) {
  for (int64_t at = count - 1; at > 0; at--) {
    int64_t other = ff_draw_integer(stream, 0, at + 1, is_masked), held = items[other];
    items[other] = items[at], items[at] = held;
  }
}

FF_INLINE void ff_draw_permutation(ff_stream *stream, int64_t count, int64_t *picks) {
  for (int64_t at = 0; at < count; at++) picks[at] = at;
  ff_shuffle(stream, picks, count, 1);
}

/* Floyd's algorithm for `wanted` distinct numbers below `count`, which are then shuffled. */
FF_INLINE void ff_draw_distinct(ff_stream *stream, int64_t count, int64_t wanted, int64_t *picks) {
  for (int64_t at = 0, top = count - wanted; at < wanted; at++, top++) {
    int64_t drawn = ff_draw_integer(stream, 0, top + 1, 0);
    _Bool is_taken = 0;
    for (int64_t earlier = 0; earlier < at; earlier++) is_taken |= picks[earlier] == drawn;
    picks[at] = is_taken ? top : drawn;
  }
  ff_shuffle(stream, picks, wanted, 0);
}

FF_INLINE double ff_total_weight(const double *weights, int64_t stride, int64_t count) {
  double total = 0;
  for (int64_t at = 0; at < count; at++) total += weights[at * stride];
  return total;
}

/* Well within what NumPy accepts as probabilities. */
FF_INLINE _Bool ff_are_weights(const double *weights, int64_t stride, int64_t count) {
  for (int64_t at = 0; at < count; at++)
    if (!(weights[at * stride] >= 0)) return 0;
  return __builtin_fabs(ff_total_weight(weights, stride, count) - 1) < 1e-9;
}

FF_INLINE int64_t ff_draw_weighted(ff_stream *stream, const double *weights, int64_t stride,
                                   int64_t count) {
  double total = ff_total_weight(weights, stride, count), drawn = ff_draw_unit(stream);
  int64_t at = 0;
  for (double sum = weights[0]; sum / total <= drawn;) sum += weights[++at * stride];
  return at;
}

/* The polar method makes two normals at a time. `state` is where the generator keeps the other. */
static double ff_draw_gauss(ff_stream *stream, void *state) {
  struct { int is_there; double value; } *spare = state;
  double x, y, square, drawn = spare->value;
  if (spare->is_there) {
    spare->is_there = spare->value = 0;
    return drawn;
  }
  do {
    x = 2 * ff_draw_unit(stream) - 1;
    y = 2 * ff_draw_unit(stream) - 1;
    square = x * x + y * y;
  } while (square >= 1 || square == 0);
  double scale = __builtin_sqrt(-2 * __builtin_log(square) / square);
  spare->is_there = 1;
  spare->value = scale * x;
  return scale * y;
}

/* Python's Mersenne Twister. */
typedef struct { int position; uint32_t words[624]; } ff_twister;

FF_INLINE uint32_t ff_twisted(uint32_t high, uint32_t low, uint32_t far) {
  return far ^ ((high & 0x80000000) | (low & 0x7fffffff)) >> 1 ^ (-(low & 1) & 0x9908b0df);
}

FF_OUTLINE void ff_twister_renew(ff_twister *twister) {
  uint32_t *w = twister->words;
  for (int k = 0; k < 227; k++) w[k] = ff_twisted(w[k], w[k + 1], w[k + 397]);
  for (int k = 227; k < 623; k++) w[k] = ff_twisted(w[k], w[k + 1], w[k - 227]);
  w[623] = ff_twisted(w[623], w[0], w[396]);
  twister->position = 0;
}

FF_INLINE uint32_t ff_twister_next(ff_twister *twister) {
  if (FF_RARELY(twister->position >= 624)) ff_twister_renew(twister);
  uint32_t word = twister->words[twister->position++];
  word ^= word >> 11;
  word ^= word << 7 & 0x9d2c5680;
  word ^= word << 15 & 0xefc60000;
  return word ^ word >> 18;
}

FF_INLINE double ff_twister_unit(ff_twister *twister) {
  int64_t high = ff_twister_next(twister) >> 5, low = ff_twister_next(twister) >> 6;
  return (double)(high << 26 | low) * 0x1p-53;
}

FF_INLINE int64_t ff_twister_below(ff_twister *twister, uint32_t limit) {
  for (;;) {
    uint32_t drawn = ff_twister_next(twister) >> __builtin_clz(limit);
    if (drawn < limit) return drawn;
  }
}
