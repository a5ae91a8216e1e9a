/* Moving cells between an array and a chunk, through HDF5's byte shuffle: byte k of every item lies in plane
 * k. */
#ifndef H5DIST_CELLS_H
#define H5DIST_CELLS_H

#include "common.h"

enum { MAX_AXES = 64 };

/* Positions on an axis: `listed`, or else a range. */
typedef struct {
    const int64_t *listed;
    int64_t start, step;
} Positions;

INLINE int64_t position_at(Positions positions, int64_t n) {
    return positions.listed ? positions.listed[n] : positions.start + n * positions.step;
}

/* `count` positions of a dataset, ascending, and the position of each in the array. */
typedef struct {
    int64_t count;
    Positions in_dataset, in_array;
    int64_t chunk_length, chunk_count;
    ptrdiff_t stride; /* Of the array, in bytes. */
} Axis;

/* Which cells of a chunked dataset an array holds. All positions must be within the two. */
typedef struct {
    uint8_t *array;
    size_t itemsize, chunk_items;
    int rank;
    Axis axes[MAX_AXES];
} Mapping;

/* Each takes a chunk's number in C order. `gather` puts zeros where the array has no cell. */
void scatter(const Mapping *mapping, int64_t number, const uint8_t *chunk, bool is_shuffled);
void gather(const Mapping *mapping, int64_t number, uint8_t *chunk, bool is_shuffled);

/* Where an unshuffled chunk lies in the array, if it is there whole and in one piece; else NULL. */
uint8_t *chunk_in_array(const Mapping *mapping, int64_t number);

/* The same for `count` items that lie end to end. */
void shuffle_items(const uint8_t *items, uint8_t *planes, size_t count, size_t itemsize);
void unshuffle_items(const uint8_t *planes, uint8_t *items, size_t count, size_t itemsize);

#endif
