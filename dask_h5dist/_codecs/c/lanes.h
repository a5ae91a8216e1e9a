/* Decoding MANY_LANES lanes at once with AVX-512, and what that shares with the rest of the decoder. */
#ifndef H5DIST_LANES_H
#define H5DIST_LANES_H

#include "stream.h"

enum {
    FIXED_LITLEN_SYMBOLS = 288, /* The fixed codes each have two symbols that must not occur. */
    FIXED_DISTANCE_SYMBOLS = 32,
};

/* A canonical Huffman code. Its symbols are ranked by the length of their codes. */
typedef struct {
    unsigned longest;
    uint16_t first_rank[MAX_CODE_BITS + 2]; /* By length. */
    uint16_t first_code[MAX_CODE_BITS + 1];
    uint16_t symbols[FIXED_LITLEN_SYMBOLS]; /* By rank. */
    uint16_t codes[FIXED_LITLEN_SYMBOLS];   /* By rank, reversed as in the stream. */
} Code;

/* A decoded symbol. */
typedef struct {
    uint16_t value;    /* A literal, or the length of a match. */
    uint16_t distance; /* 0 for a literal. */
} Token;

typedef struct {
    const uint8_t *in;
    size_t in_size;
    uint64_t position; /* In bits. It may pass the end, where the input reads as zeros. */
    uint8_t *begin, *out, *end;
} Stream;

typedef struct {
    size_t lanes;
    size_t symbols; /* In each lane. */
    uint64_t starts[MANY_LANES];
} Hint;

/* From here a literal is copied as if it were a match. The rest is room for the widest copy. */
extern uint8_t every_byte[256 + 32];

#if HAS_VECTOR_CODE
/* Each decodes MANY_LANES lanes of a multiple of LANE_STEP symbols, for which there must be room. It returns
 * the position at which the last lane ends, or 0 if the hint cannot be followed. */
uint64_t decode_wide_literals(const Code *litlens, const Stream *stream, const Hint *hint);
uint64_t decode_wide_tokens(const Code *litlens, const Code *distances, const Stream *stream,
                            const Hint *hint, Token *tokens);

/* Carry out tokens and advance `stream->out`. It stops short of the end of the output and of any invalid
 * token, and returns how many it has done. */
size_t run_wide_tokens(Stream *stream, const Token *tokens, size_t count);
#else
#define decode_wide_literals(litlens, stream, hint) 0
#define decode_wide_tokens(litlens, distances, stream, hint, tokens) 0
#define run_wide_tokens(stream, tokens, count) 0
#endif

#endif
