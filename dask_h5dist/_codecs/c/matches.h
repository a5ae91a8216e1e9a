/* Finding repeats. */
#ifndef H5DIST_MATCHES_H
#define H5DIST_MATCHES_H

#include "stream.h"

enum {
    MAX_SEGMENT = 256 << 10, /* The most bytes that are searched, or coded in one way, at a time. */
    CHAINS = 4,
    CHAIN_STAGGER = 48, /* Tokens between the chains' arrays, which would else share sets of the cache. */
    HASH_BITS = 14,
    FIRST_MATCH = 256,
    TOKEN_HEADS = FIRST_MATCH + MAX_MATCH - 2,
};

/* A literal or a match:
 *
 *     bits 0-8    its head: the literal, or FIRST_MATCH plus the length less 3
 *     bits 9-13   the symbol of the distance; DISTANCE_SYMBOLS for a literal
 *     bits 16-30  the distance less 1
 */
typedef uint32_t Token;

INLINE unsigned token_head(Token token) { return token & 511; }
INLINE Token literal_token(uint8_t byte) { return (Token)byte | DISTANCE_SYMBOLS << 9; }
INLINE unsigned token_length(Token token) {
    return token_head(token) < FIRST_MATCH ? 1 : token_head(token) - FIRST_MATCH + 3;
}
INLINE unsigned token_distance_symbol(Token token) { return token >> 9 & 31; }

/* Part of a byte plane. Matches may reach back as far as `plane`. */
typedef struct {
    const uint8_t *plane, *begin, *end;
} Segment;

typedef struct {
    uint16_t table[1 << HASH_BITS];            /* By hash, the low bits of the last position that had it. */
    uint16_t candidates[WINDOW + MAX_SEGMENT]; /* By position, the low bits of an earlier one. */
    Token tokens[MAX_SEGMENT + CHAINS * CHAIN_STAGGER];
} Matcher;

/* Fill `matcher->tokens` and return their number. It looks for repeats of `hashed` bytes, which is 4, 6 or 8,
 * in the segment and in the `history` bytes before it, which is at most a WINDOW. */
size_t find_matches(Matcher *matcher, Segment segment, unsigned hashed, size_t history);

/* The same, but more quickly, by finding only runs and long repeats. */
size_t find_long_matches(Matcher *matcher, Segment segment);

/* The same for a segment that is one byte throughout. */
size_t find_run(Matcher *matcher, Segment segment);

/* An estimate of the share, in 256ths, of a segment that lies in repeats of at least `length` bytes. */
unsigned share_of_long_repeats(Matcher *matcher, Segment segment, size_t length);

#endif
