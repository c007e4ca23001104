/* Calls of the inner loops of other libraries' ufuncs. */

typedef struct { void (*run)(char **, const long *, const long *, void *); void *data; } ff_inner_loop;

/* `table` has a row for each operand and one for the result, `pitch` elements apart. Those loops
   raise and clear float flags as they please, so the caller's are put back. */
FF_OUTLINE void ff_run_inner_loop(const ff_inner_loop *loop, int operands, void *table, long length,
                                  long pitch, long size) {
  char *rows[8];
  long steps[8];
  for (int k = 0; k <= operands; k++) rows[k] = (char *)table + k * pitch * size, steps[k] = size;
  unsigned long state = ff_float_state();
  loop->run(rows, &length, steps, loop->data);
  ff_restore_float_errors(state);
}

// for f32 f64 c64 c128

FF_INLINE T ff_borrow_T(const ff_inner_loop *loop, int operands, T *table) {
  ff_run_inner_loop(loop, operands, table, 1, 1, sizeof(T));
  return table[operands];
}

// for f32 f64

FF_INLINE V ff_vborrow_T(const ff_inner_loop *loop, int operands, V *table) {
  ff_run_inner_loop(loop, operands, table, LANES, LANES, sizeof(T));
  return table[operands];
}
