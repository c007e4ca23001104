/* Lists of numbers that the engine has adopted. Each function takes a frame, a cell and a width. */

FF_INLINE ff_number *ff_list_at(ff_list *list, int width, int64_t index) {
  return list->items + index * (width ? width : 1);
}

FF_INLINE ff_number *ff_list_append(ff_frame *frame, ff_cell *cell, int width) {
  ff_list *list = (ff_list *)cell->data;
  if (FF_RARELY(!list || list->width != width || list->length == list->capacity))
    list = ff_engine->open_list(frame, cell, width);
  return list ? ff_list_at(list, width, list->length++) : 0;
}

FF_INLINE ff_number *ff_list_item(ff_frame *frame, ff_cell *cell, int width, int64_t index) {
  ff_list *list = (ff_list *)cell->data;
  if (FF_RARELY(!list) && !(list = ff_engine->open_list(frame, cell, width))) return 0;
  index = ff_size_wrap(index, list->length);
  if (FF_RARELY(list->width != width || (uint64_t)index >= list->length)) return 0;
  return ff_list_at(list, width, index);
}

/* An item of a list that others can see is copied to `room`. */
FF_INLINE const ff_number *ff_list_read(ff_frame *frame, ff_cell *cell, int width, int64_t index,
                                        ff_number *room) {
  if (cell->data) return ff_list_item(frame, cell, width, index);
  return ff_engine->peek(frame, cell, width, index, room);
}

FF_INLINE _Bool ff_list_replace(ff_frame *frame, ff_cell *cell, int64_t index, ff_number number) {
  ff_number *item = ff_list_item(frame, cell, 0, index);
  if (item) *item = number;
  return item || ff_engine->poke(frame, cell, index, number);
}

FF_INLINE int64_t ff_list_length(ff_frame *frame, ff_cell *cell) {
  return cell->data ? ((ff_list *)cell->data)->length : ff_engine->length(frame, cell);
}

FF_INLINE void ff_list_remove(ff_frame *frame, ff_cell *cell, int width, int64_t index) {
  ff_list *list = (ff_list *)cell->data;
  if (index == 0) {
    list->items = ff_list_at(list, width, 1);
    list->capacity--;
  } else if (index != -1) {
    ff_number *gap = ff_list_at(list, width, ff_size_wrap(index, list->length));
    ff_number *rest = gap + (width ? width : 1), *end = ff_list_at(list, width, list->length);
    __builtin_memmove(gap, rest, (end - rest) * sizeof *rest);
  }
  list->length--;
}

FF_INLINE _Bool ff_number_is_real(ff_number x) {
  return x.type == FF_PYTHON_FLOAT || x.type == FF_FLOAT64 || x.type == FF_FLOAT32;
}

FF_INLINE _Bool ff_number_is_unsigned(ff_number x) {
  return x.type == FF_ULONG || x.type == FF_ULONGLONG;
}

// for b8 i8 i16 i32 i64 u8 u16 u32 u64 f32 f64

FF_INLINE T ff_number_as_T(ff_number x) {
  if (ff_number_is_real(x)) return (T)x.real;
  return ff_number_is_unsigned(x) ? (T)(uint64_t)x.integer : (T)x.integer;
}

/* Negative, zero, positive or NaN, as `a` compares with `b` in Python. */
FF_OUTLINE double ff_number_order_slowly(ff_number a, ff_number b) {
  _Bool is_a_real = ff_number_is_real(a), is_b_real = ff_number_is_real(b);
  _Bool is_a_weak = a.type >= FF_PYTHON_BOOL, is_b_weak = b.type >= FF_PYTHON_BOOL;
  if (!is_a_real && !is_b_real) {
    __int128 x = ff_number_is_unsigned(a) ? (__int128)(uint64_t)a.integer : a.integer;
    __int128 y = ff_number_is_unsigned(b) ? (__int128)(uint64_t)b.integer : b.integer;
    return (x > y) - (x < y);
  }
  if (is_a_weak && is_b_weak && is_a_real != is_b_real)
    return is_b_real ? ff_python_exact_difference(a.integer, b.real)
                     : -ff_python_exact_difference(b.integer, a.real);
  double x = ff_number_as_f64(a), y = ff_number_as_f64(b);
  if ((a.type == FF_FLOAT32 && is_b_weak) || (b.type == FF_FLOAT32 && is_a_weak))
    x = (float)x, y = (float)y;
  return x == y ? 0 : x - y;
}

FF_INLINE _Bool ff_item_is_less(const ff_number *a, const ff_number *b, int width) {
  for (int field = 0; field < (width ? width : 1); field++) {
    ff_number x = a[field], y = b[field];
    if (FF_RARELY(x.type != y.type || ff_number_is_unsigned(x))) {
      double order = ff_number_order_slowly(x, y);
      if (order != 0) return __builtin_isless(order, 0);
    } else if (ff_number_is_real(x)) {
      if (!FF_RARELY(x.real == y.real)) return __builtin_isless(x.real, y.real);
    } else if (x.integer != y.integer) return x.integer < y.integer;
  }
  return 0;
}

FF_INLINE void ff_item_copy(ff_number *target, const ff_number *source, int width) {
  __builtin_memcpy(target, source, (width ? width : 1) * sizeof *source);
}

/* The heap's items end up where `heapq` would put them. `item` goes into the hole, or above it. */
FF_INLINE void ff_heap_fill(ff_list heap, int width, int64_t hole, const ff_number *item) {
  for (int64_t parent; hole > 0; hole = parent) {
    parent = (hole - 1) >> 1;
    if (!ff_item_is_less(item, ff_list_at(&heap, width, parent), width)) break;
    ff_item_copy(ff_list_at(&heap, width, hole), ff_list_at(&heap, width, parent), width);
  }
  ff_item_copy(ff_list_at(&heap, width, hole), item, width);
}

static void ff_heap_pushed(ff_frame *frame, ff_cell *cell, int width) {
  ff_list heap = *(ff_list *)cell->data;
  ff_number item[width ? width : 1];
  ff_item_copy(item, ff_list_at(&heap, width, heap.length - 1), width);
  ff_heap_fill(heap, width, heap.length - 1, item);
}

static void ff_heap_remove_top(ff_frame *frame, ff_cell *cell, int width) {
  ((ff_list *)cell->data)->length--;
  ff_list heap = *(ff_list *)cell->data;
  int64_t hole = 0;
  for (int64_t child; (child = 2 * hole + 1) < heap.length; hole = child) {
    ff_number *left = ff_list_at(&heap, width, child);
    if (child + 1 < heap.length)
      child += !ff_item_is_less(left, ff_list_at(&heap, width, child + 1), width);
    ff_item_copy(ff_list_at(&heap, width, hole), ff_list_at(&heap, width, child), width);
  }
  if (heap.length) ff_heap_fill(heap, width, hole, ff_list_at(&heap, width, heap.length));
}
