/* Writing deflate's blocks, with their hints. */
#ifndef H5DIST_BLOCKS_H
#define H5DIST_BLOCKS_H

#include "matches.h"

/* It stores whole words, so it may write up to eight bytes ahead. A copy of it serves to go back. */
typedef struct {
    uint8_t *next;
    uint64_t bits;
    unsigned count; /* Under 8 between calls. */
} BitWriter;

/* How often each symbol occurs. */
typedef struct {
    uint32_t litlens[LITLEN_SYMBOLS], distances[DISTANCE_SYMBOLS];
} Counts;

/* Working memory for coding two literals at a time. */
typedef struct {
    uint32_t entries[1 << 16];
} PairCodes;

void count_tokens(Counts *counts, const Token *tokens, size_t count);

/* About how many bits these symbols take in a block made for them, without its header. */
uint64_t estimate_bits(const Counts *counts);

void write_stored(BitWriter *writer, const uint8_t *data, size_t size);

/* The counts may be rough, but must not be zero for any byte that occurs. At most MAX_SEGMENT bytes. */
void write_literals(BitWriter *writer, const Counts *counts, const uint8_t *data, size_t size,
                    PairCodes *pairs);

/* At most MAX_TOKENS. */
void write_tokens(BitWriter *writer, const Counts *counts, const Token *tokens, size_t count);

/* An empty last block, and padding up to a byte. */
void write_end(BitWriter *writer);

#endif
