/* Coding a chunk as one zlib stream. The bytes depend on the input alone: not on the processor, nor on what
 * was coded before. So all decisions are made in integers. */
#ifndef H5DIST_DEFLATE_H
#define H5DIST_DEFLATE_H

#include "common.h"

/* Working memory, which needs no initial value. */
typedef struct Deflater Deflater;
extern const size_t DEFLATER_BYTES;

/* The room that `deflate_stream` needs. It tries codings that it may discard, so this is more than it keeps.
 */
size_t deflate_room(size_t size);

/* `data` is `planes` byte planes of equal size, and under 2 GiB. It returns the size of the stream. */
size_t deflate_stream(Deflater *deflater, const uint8_t *data, size_t size, size_t planes, uint8_t *out);

#endif
