/* The zlib streams that we read and write: RFC 1950 and 1951, and our hints.
 *
 * Inflating is slow because the place of each symbol is known only once the one before has been decoded. A
 * hint cuts the start of a block into 4 or 32 *lanes*, which one core can decode side by side. It is as many
 * numbers: how many symbols each lane has, and how many bits each but the last takes. A match counts as
 * one symbol.
 *
 * An empty stored block that starts on a byte has five bits of padding, which readers must ignore. Four of
 * them spell a number, low digits first, and a hint comes just before its dynamic block. So every reader sees
 * an ordinary stream, and whatever copies a chunk keeps its hints.
 */
#ifndef H5DIST_STREAM_H
#define H5DIST_STREAM_H

#include "common.h"

enum { STORED_BLOCK, FIXED_BLOCK, DYNAMIC_BLOCK };

enum {
    END_OF_BLOCK = 256,
    FIRST_LENGTH = 257,
    LITLEN_SYMBOLS = 286, /* Literals, the end of the block, and lengths of matches. */
    DISTANCE_SYMBOLS = 30,
    HEADER_SYMBOLS = 19, /* Of the code in which a block's header gives the lengths of the other two. */
    MAX_CODE_BITS = 15,
    MAX_HEADER_CODE_BITS = 7,
    MAX_MATCH = 258,
    WINDOW = 32768,

    LANES = 4,
    MANY_LANES = 32,
    /* AVX-512 decodes that many lanes at once if each has a multiple of LANE_STEP symbols, and the stream
       goes on for LANE_MARGIN bits. */
    LANE_STEP = 16,
    LANE_MARGIN = 128,
    DIGIT_BITS = 5,
    NUMBER_DIGITS = 4,
    /* A hint is followed only in a block whose codes are no longer than these, */
    LITLEN_BITS = 11,
    DISTANCE_BITS = 9,
    /* and, if the block has matches, only up to this many symbols in all lanes. */
    MAX_TOKENS = 1 << 16,
};

static const uint16_t LENGTH_BASES[] = {3,  4,  5,  6,  7,  8,  9,  10, 11,  13,  15,  17,  19,  23, 27,
                                        31, 35, 43, 51, 59, 67, 83, 99, 115, 131, 163, 195, 227, 258};
static const uint8_t LENGTH_EXTRA_BITS[] = {0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2,
                                            2, 3, 3, 3, 3, 4, 4, 4, 4, 5, 5, 5, 5, 0};
static const uint8_t HEADER_ORDER[] = {16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15};

INLINE unsigned distance_extra_bits(unsigned symbol) { return symbol < 2 ? 0 : symbol / 2 - 1; }

INLINE unsigned distance_base(unsigned symbol) {
    return 1 + (symbol < 2 ? symbol : (2 + symbol % 2) << distance_extra_bits(symbol));
}

/* The length of a symbol's code in a fixed block. Those of distances all have five bits. */
INLINE unsigned fixed_code_bits(unsigned symbol) {
    return symbol < 144 ? 8 : symbol < 256 ? 9 : symbol < 280 ? 7 : 8;
}

/* Huffman codes enter the stream from their high end, and all else from the low end. */
INLINE unsigned reverse_bits(unsigned code, unsigned count) {
    code = (code & 0x5555) << 1 | (code >> 1 & 0x5555);
    code = (code & 0x3333) << 2 | (code >> 2 & 0x3333);
    code = (code & 0x0F0F) << 4 | (code >> 4 & 0x0F0F);
    return (unsigned)__builtin_bswap16((uint16_t)code) >> (16 - count);
}

#endif
