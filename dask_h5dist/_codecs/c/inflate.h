/* Decoding any zlib stream. It accepts exactly what zlib accepts, and trusts nothing in its input. */
#ifndef H5DIST_INFLATE_H
#define H5DIST_INFLATE_H

#include "common.h"

/* With this much room after the result, all of it is decoded by the fast loop. */
enum { INFLATE_SLACK = 320 };

typedef struct {
    const char *error; /* NULL if the stream is valid and fits. */
    size_t size;
    size_t hints_followed;
} Inflated;

/* Working memory, which needs no initial value. */
typedef struct Inflater Inflater;
extern const size_t INFLATER_BYTES;

/* Any of the `capacity` bytes of `out` may be overwritten. Like HDF5, it ignores what follows the stream. */
Inflated inflate_stream(Inflater *inflater, const uint8_t *in, size_t in_size, uint8_t *out, size_t capacity);

#endif
