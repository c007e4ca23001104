/* Frames and their cells. Only cells that have a Python object need the GIL. */
#include "engine.h"

static char *end_of_cells(const ff_frame *frame)
{
    return frame->cells + frame->function->cell_count * frame->function->cell_size;
}

/* `room` is the caller's stack space for the cells; if they need more they go on the heap. */
bool frame_open(ff_frame *frame, const Function *function, void *room, size_t room_size)
{
    size_t bytes = function->cell_count * function->cell_size;
    char *cells = bytes <= room_size ? room : block_allocate(bytes);
    *frame = (ff_frame){.function = function, .cells = cells, .unused_cells = cells};
    return cells != NULL;
}

void frame_close(ff_frame *frame, void *room)
{
    for (char *at = frame->cells; at < frame->unused_cells; at += frame->function->cell_size) {
        ff_cell *cell = (ff_cell *)at;
        if (cell->storage == STORAGE_OWNED)
            block_free(cell->data);
        Py_XDECREF(cell->object);
    }
    while (frame->spare_count)
        block_free(frame->spares[--frame->spare_count]);
    if (frame->cells != room)
        block_free(frame->cells);
}

ff_cell *cell_new(ff_frame *frame, const Format *format)
{
    ff_cell *cell = frame->free_cells;
    if (cell)
        frame->free_cells = cell->base;
    else {
        if (frame->unused_cells == end_of_cells(frame))
            Py_FatalError("generated code holds more values than it declared");
        cell = (ff_cell *)frame->unused_cells;
        frame->unused_cells += frame->function->cell_size;
    }
    *cell = (ff_cell){.references = 1, .format = format};
    return cell;
}

void cell_destroy(ff_frame *frame, ff_cell *cell)
{
    if (cell->storage == STORAGE_OWNED) {
        if (frame->spare_count < SPARE_BLOCKS && block_is_small(cell->data))
            frame->spares[frame->spare_count++] = cell->data;
        else
            block_free(cell->data);
    }
    if (cell->object) {
        hold_gil(frame);
        Py_DECREF(cell->object);
    }
    cell_release(frame, cell->base);
    *cell = (ff_cell){.base = frame->free_cells};
    frame->free_cells = cell;
}

void cell_release(ff_frame *frame, ff_cell *cell)
{
    if (cell && --cell->references == 0)
        cell_destroy(frame, cell);
}

static ff_cell *new_array(ff_frame *frame, int format_index, void *data, va_list *dims)
{
    const Format *format = &frame->function->formats[format_index];
    ff_cell *cell = cell_new(frame, format);
    cell->data = data;
    for (int index = 0; index < 2 * format->ndim; index++)
        cell->dims[index] = va_arg(*dims, int64_t);
    return cell;
}

/* Of a dense NumPy array; negative if the count overflows. */
int64_t cell_bytes(const ff_cell *cell)
{
    const Format *format = cell->format;
    int64_t bytes = PyDataType_ELSIZE((PyArray_Descr *)format->detail);
    for (int axis = 0; axis < format->ndim; axis++)
        if (__builtin_mul_overflow(bytes, cell->dims[axis], &bytes))
            return -1;
    return bytes;
}

static void *recycle(ff_frame *frame, int64_t bytes)
{
    for (int index = frame->spare_count - 1; index >= 0; index--) {
        void *data = frame->spares[index];
        if (block_suits(data, bytes)) {
            frame->spares[index] = frame->spares[--frame->spare_count];
            return data;
        }
    }
    if (frame->spare_count == SPARE_BLOCKS) /* or sizes that are past would hold every place */
        block_free(frame->spares[--frame->spare_count]);
    return block_allocate(bytes);
}

ff_cell *cell_allocate(ff_frame *frame, int format, ...)
{
    va_list dims;
    va_start(dims, format);
    ff_cell *cell = new_array(frame, format, NULL, &dims);
    va_end(dims);
    int64_t bytes = cell_bytes(cell);
    if (bytes < 0 || !(cell->data = recycle(frame, bytes)))
        return NULL;
    cell->storage = STORAGE_OWNED;
    return cell;
}

ff_cell *cell_view(ff_frame *frame, int format, ff_cell *base, void *data, ...)
{
    va_list dims;
    va_start(dims, data);
    ff_cell *cell = new_array(frame, format, data, &dims);
    va_end(dims);
    cell->base = base->base ? base->base : base;
    cell->base->references++;
    return cell;
}

ff_cell *cell_borrow(ff_frame *frame, int format, void *data, ...)
{
    va_list dims;
    va_start(dims, data);
    ff_cell *cell = new_array(frame, format, data, &dims);
    va_end(dims);
    cell->storage = STORAGE_BORROWED;
    return cell;
}
