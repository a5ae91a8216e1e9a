#include "cells.h"

typedef struct {
    uint8_t *bytes;
    size_t itemsize;
    size_t plane_size; /* 0 if it is not shuffled. */
    bool is_target;    /* Whether cells move into it. */
} Chunk;

/* Runs of cells ------------------------------------------------------------------------------------------ */

/* Compilers vectorize these where the item size is a constant. */
INLINE void to_planes(uint8_t *restrict planes, size_t plane_size, const uint8_t *restrict items,
                      size_t count, const size_t itemsize) {
#ifndef __clang__
#pragma GCC ivdep /* The planes do not overlap. */
#endif
    for (size_t n = 0; n < count; n++) UNROLLED
    for (size_t k = 0; k < itemsize; k++) planes[k * plane_size + n] = items[n * itemsize + k];
}

INLINE void from_planes(const uint8_t *restrict planes, size_t plane_size, uint8_t *restrict items,
                        size_t count, const size_t itemsize) {
    for (size_t n = 0; n < count; n++) UNROLLED
    for (size_t k = 0; k < itemsize; k++) items[n * itemsize + k] = planes[k * plane_size + n];
}

/* Move `count` cells: from item `first` of the chunk in steps of `step`, and from `cell` in steps of
 * `stride`. */
INLINE void move_sized(Chunk chunk, size_t first, size_t step, uint8_t *cell, ptrdiff_t stride, size_t count,
                       const size_t itemsize, const bool is_constant) {
    bool is_dense = step == 1 && stride == (ptrdiff_t)itemsize;
    if (!chunk.plane_size) {
        uint8_t *item = chunk.bytes + first * itemsize;
        if (is_dense) {
            memcpy(chunk.is_target ? item : cell, chunk.is_target ? cell : item, count * itemsize);
            return;
        }
        for (size_t n = 0; n < count; n++) {
            uint8_t *here = item + n * step * itemsize, *there = cell + (ptrdiff_t)n * stride;
            memcpy(chunk.is_target ? here : there, chunk.is_target ? there : here, itemsize);
        }
    } else if (is_dense && is_constant) {
        if (chunk.is_target) to_planes(chunk.bytes + first, chunk.plane_size, cell, count, itemsize);
        else from_planes(chunk.bytes + first, chunk.plane_size, cell, count, itemsize);
    } else {
        /* A tile at a time, since planes that are a power of two apart evict each other from the cache. */
        enum { TILE = 64 };
        for (size_t low = 0; low < count; low += TILE) {
            for (size_t k = 0; k < itemsize; k++) {
                uint8_t *plane = chunk.bytes + k * chunk.plane_size + first, *byte = cell + k;
                size_t high = MIN(count, low + TILE);
                if (chunk.is_target)
                    for (size_t n = low; n < high; n++) plane[n * step] = byte[(ptrdiff_t)n * stride];
                else
                    for (size_t n = low; n < high; n++) byte[(ptrdiff_t)n * stride] = plane[n * step];
            }
        }
    }
}

INLINE bool move_run_body(const Chunk *chunk, size_t first, size_t step, uint8_t *cell, ptrdiff_t stride,
                          size_t count) {
    switch (chunk->itemsize) {
    case 1: move_sized(*chunk, first, step, cell, stride, count, 1, true); break;
    case 2: move_sized(*chunk, first, step, cell, stride, count, 2, true); break;
    case 4: move_sized(*chunk, first, step, cell, stride, count, 4, true); break;
    case 8: move_sized(*chunk, first, step, cell, stride, count, 8, true); break;
    case 16: move_sized(*chunk, first, step, cell, stride, count, 16, true); break;
    default: move_sized(*chunk, first, step, cell, stride, count, chunk->itemsize, false);
    }
    return true;
}
DISPATCHED(bool, move_run,
           (const Chunk *chunk, size_t first, size_t step, uint8_t *cell, ptrdiff_t stride, size_t count),
           (chunk, first, step, cell, stride, count))

void shuffle_items(const uint8_t *items, uint8_t *planes, size_t count, size_t itemsize) {
    move_run(&(Chunk){planes, itemsize, count, true}, 0, 1, (uint8_t *)items, (ptrdiff_t)itemsize, count);
}

void unshuffle_items(const uint8_t *planes, uint8_t *items, size_t count, size_t itemsize) {
    move_run(&(Chunk){(uint8_t *)planes, itemsize, count, false}, 0, 1, items, (ptrdiff_t)itemsize, count);
}

/* Boxes of cells ----------------------------------------------------------------------------------------- */

/* The part of a mapping that lies in one chunk. It is runs of cells, one for each position on the outer axes.
 */
typedef struct {
    struct {
        int64_t low, high; /* Among the axis's positions. */
        int64_t origin;    /* Of the chunk. */
        size_t items;      /* Between neighbours in the chunk. */
    } sides[MAX_AXES];
    int outer_axes;
    size_t cells;
    size_t run_first, run_step, run_count;
    ptrdiff_t run_offset, run_stride;
} Box;

/* How many of an axis's positions are below `limit`. */
static int64_t count_below(const Axis *axis, int64_t limit) {
    int64_t low = 0, high = axis->count;
    while (low < high) {
        int64_t middle = low + (high - low) / 2;
        if (position_at(axis->in_dataset, middle) < limit) low = middle + 1;
        else high = middle;
    }
    return low;
}

static void find_box(Box *box, const Mapping *mapping, int64_t number) {
    size_t items = 1;
    box->outer_axes = mapping->rank;
    box->cells = box->run_count = box->run_step = 1;
    box->run_first = 0;
    box->run_offset = 0;
    box->run_stride = (ptrdiff_t)mapping->itemsize;
    for (int n = mapping->rank - 1; n >= 0; n--) {
        const Axis *axis = &mapping->axes[n];
        int64_t origin = number % axis->chunk_count * axis->chunk_length;
        int64_t low = count_below(axis, origin), high = count_below(axis, origin + axis->chunk_length);
        size_t count = (size_t)(high - low);
        box->sides[n].low = low;
        box->sides[n].high = high;
        box->sides[n].origin = origin;
        box->sides[n].items = items;
        box->cells *= count;

        /* The axis joins the run if that is a single cell so far, or if it goes on where the run ends. */
        bool is_regular = !axis->in_dataset.listed && !axis->in_array.listed;
        bool joins = box->outer_axes == n + 1 && count == 1;
        if (box->outer_axes == n + 1 && count > 1 && is_regular) {
            size_t step = (size_t)axis->in_dataset.step * items;
            ptrdiff_t stride = axis->in_array.step * axis->stride;
            if (box->run_count == 1) {
                box->run_step = step;
                box->run_stride = stride;
            }
            joins = step == box->run_step * box->run_count &&
                    stride == box->run_stride * (ptrdiff_t)box->run_count;
        }
        if (joins) {
            box->outer_axes = n;
            box->run_count *= count;
            box->run_first += (size_t)(position_at(axis->in_dataset, low) - origin) * items;
            box->run_offset += position_at(axis->in_array, low) * axis->stride;
        }
        items *= (size_t)axis->chunk_length;
        number /= axis->chunk_count;
    }
}

static void move_box(const Mapping *mapping, const Box *box, const Chunk *chunk, int n, size_t first,
                     uint8_t *cell) {
    if (n == box->outer_axes) {
        move_run(chunk, first + box->run_first, box->run_step, cell + box->run_offset, box->run_stride,
                 box->run_count);
        return;
    }
    const Axis *axis = &mapping->axes[n];
    for (int64_t at = box->sides[n].low; at < box->sides[n].high; at++) {
        size_t within = (size_t)(position_at(axis->in_dataset, at) - box->sides[n].origin);
        move_box(mapping, box, chunk, n + 1, first + within * box->sides[n].items,
                 cell + position_at(axis->in_array, at) * axis->stride);
    }
}

void scatter(const Mapping *mapping, int64_t number, const uint8_t *bytes, bool is_shuffled) {
    Box box;
    find_box(&box, mapping, number);
    Chunk chunk = {(uint8_t *)bytes, mapping->itemsize, is_shuffled ? mapping->chunk_items : 0, false};
    move_box(mapping, &box, &chunk, 0, 0, mapping->array);
}

void gather(const Mapping *mapping, int64_t number, uint8_t *bytes, bool is_shuffled) {
    Box box;
    find_box(&box, mapping, number);
    if (box.cells != mapping->chunk_items) memset(bytes, 0, mapping->chunk_items * mapping->itemsize);
    Chunk chunk = {bytes, mapping->itemsize, is_shuffled ? mapping->chunk_items : 0, true};
    move_box(mapping, &box, &chunk, 0, 0, mapping->array);
}

uint8_t *chunk_in_array(const Mapping *mapping, int64_t number) {
    Box box;
    find_box(&box, mapping, number);
    bool is_whole = !box.outer_axes && box.run_count == mapping->chunk_items;
    return is_whole && box.run_stride == (ptrdiff_t)mapping->itemsize ? mapping->array + box.run_offset
                                                                      : NULL;
}
