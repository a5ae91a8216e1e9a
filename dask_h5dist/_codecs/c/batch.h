/* The loops over many chunks, which run without the GIL. The pipeline is deflate, with or without a shuffle.
 */
#ifndef H5DIST_BATCH_H
#define H5DIST_BATCH_H

#include "cells.h"

/* Chunks in a file, sorted by offset. Bit k of a mask is set where filter k was skipped. */
typedef struct {
    int64_t count;
    const int64_t *numbers, *offsets, *sizes, *masks;
} StoredChunks;

/* It succeeded if all chunks are done. Otherwise one of the other fields says what is wrong with the next. */
typedef struct {
    int64_t done;
    const char *problem;
    int error_number;
} Outcome;

/* The bytes of working memory that each loop needs. That memory must be aligned as malloc's is. */
size_t reading_memory(size_t chunk_bytes, size_t largest_stored);
size_t coding_memory(size_t chunk_bytes);

/* An open file, or with `bytes` a part of one that is in memory. */
typedef struct {
    int descriptor;
    const uint8_t *bytes;
    int64_t size;
} File;

/* Read, check, decode and scatter chunks. */
Outcome read_chunks(File file, StoredChunks chunks, const Mapping *mapping, bool has_shuffle,
                    uint8_t *memory);

typedef struct {
    int64_t size, crc;
} CodedChunk;

/* Gather and code up to `count` chunks from number `first` on, end to end, while `out` has `deflate_room`
 * left. It returns how many it has coded. */
int64_t code_chunks(const Mapping *mapping, bool has_shuffle, int64_t first, int64_t count, CodedChunk *coded,
                    uint8_t *out, size_t capacity, uint8_t *memory);

#endif
