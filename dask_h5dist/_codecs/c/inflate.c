/* The decoder. `stream.h` explains hints and lanes.
 *
 * A hint is followed only if each lane ends on the very bit at which the next begins. The symbols are then
 * those that a plain decoder would have found, so a wrong hint can cost time but never change the result.
 */
#include "inflate.h"

#include "lanes.h"

/* An entry of a decoding table says what the next bits of input mean:
 *
 *     bits 0-7    how many bits to consume, with the extra bits of a length or distance
 *     bits 8-11   how many of those are the code; for literals, how many literals there are
 *     bits 12-15  the flags below; none for a length or distance
 *     bits 16-31  one or two literals, or the base to which the extra bits are added
 */
typedef uint32_t Entry;
enum {
    IS_LONG = 1 << 12, /* The code is longer than the table's index, or is not assigned. */
    IS_END = 1 << 13,
    IS_INVALID = 1 << 14,
    IS_LITERAL = 1 << 15,
    IS_SPECIAL = IS_LONG | IS_END | IS_INVALID,
};

typedef enum { HEADER_CODE, LITLEN_CODE, DISTANCE_CODE } CodeKind;

enum {
    MAX_SEQUENCE = 6,          /* Literals that one look-up of a lane can give. */
    LOOKUPS = 5,               /* Of LITLEN_BITS each, from the 56 bits that one load is sure to give. */
    MAX_TOKEN_BYTES = 5,       /* Of input, for a match whose codes fit the tables. */
    COPY_OVERRUN = 32,         /* How far `copy_match_fast` may write past the match. */
    MIN_PAIRED_INPUT = 4 << 10 /* With less input left, pairs of literals do not repay their entries. */
};

/* Up to MAX_SEQUENCE literals: bits 0-7 are the bits to consume, 8-55 the literals, and 56-63 their number.
 */
typedef uint64_t Sequence;

/* The tables for tokens have fields in place of packed entries, since loading one is cheaper than unpacking
 * it. */
typedef struct {
    uint8_t bits;            /* 0 if the ordinary table must be asked. */
    uint16_t value;          /* With the extra bits of a length, which are then part of the index. */
    uint32_t distance_table; /* Where in `token_distances` to look next. */
} TokenHead;

typedef struct {
    uint8_t bits, code_bits;
    uint16_t base;
} TokenDistance;

struct Inflater {
    Entry litlens[1 << LITLEN_BITS];
    Entry distances[1 << DISTANCE_BITS];
    Code litlen_code, distance_code;
    bool has_matches;
    union {
        struct {
            Sequence sequences[1 << LITLEN_BITS];
            /* All sequences that fit, by their bits. At most 2^n have n bits. */
            Sequence listed[2 << LITLEN_BITS];
            uint16_t listed_codes[2 << LITLEN_BITS];
        };
        struct {
            TokenHead token_heads[1 << LITLEN_BITS];
            /* The second half is zeros: the "distance" that follows a literal. */
            TokenDistance token_distances[2 << DISTANCE_BITS];
            Token tokens[LANES][MAX_TOKENS / LANES];
        };
        Token wide_tokens[MAX_TOKENS];
    };
};
const size_t INFLATER_BYTES = sizeof(Inflater);

static const char TRUNCATED[] = "the stream is cut short";
static const char TOO_LONG[] = "the stream holds more bytes than the chunk";
static const char BAD_HEADER[] = "a block has an invalid header";
static const char BAD_SYMBOL[] = "a block has an invalid code";
static const char TOO_FAR[] = "a match starts before the chunk";

/* Input -------------------------------------------------------------------------------------------------- */

/* At least 57 bits. Eight bytes must be there. */
INLINE uint64_t peek_fast(const uint8_t *in, uint64_t position) {
    return load64(in + position / 8) >> position % 8;
}

INLINE uint64_t peek(const Stream *stream, uint64_t position) {
    uint64_t byte = position / 8;
    if (LIKELY(byte + 8 <= stream->in_size)) return peek_fast(stream->in, position);
    uint8_t padded[8] = {0};
    if (byte < stream->in_size) memcpy(padded, stream->in + byte, (size_t)(stream->in_size - byte));
    return load64(padded) >> position % 8;
}

INLINE unsigned take(Stream *stream, unsigned count) {
    unsigned value = (unsigned)low_bits(peek(stream, stream->position), count);
    stream->position += count;
    return value;
}

INLINE bool is_overrun(const Stream *stream) { return stream->position > (uint64_t)stream->in_size * 8; }

/* How often `step` bytes can be consumed from here on by `peek_fast`. */
INLINE size_t fast_steps(const Stream *stream, uint64_t position, size_t step) {
    uint64_t needed = position / 8 + 8;
    return needed < stream->in_size ? (size_t)(stream->in_size - needed) / step : 0;
}

/* Tables ------------------------------------------------------------------------------------------------- */

INLINE Entry make_entry(CodeKind kind, unsigned symbol, unsigned bits) {
    if (kind == HEADER_CODE) return symbol << 16 | bits;
    if (kind == DISTANCE_CODE) {
        if (symbol >= DISTANCE_SYMBOLS) return IS_INVALID;
        return distance_base(symbol) << 16 | bits << 8 | (bits + distance_extra_bits(symbol));
    }
    if (symbol < END_OF_BLOCK) return symbol << 16 | IS_LITERAL | 1 << 8 | bits;
    if (symbol == END_OF_BLOCK) return IS_END | bits;
    if (symbol >= LITLEN_SYMBOLS) return IS_INVALID;
    symbol -= FIRST_LENGTH;
    return (Entry)LENGTH_BASES[symbol] << 16 | bits << 8 | (bits + LENGTH_EXTRA_BITS[symbol]);
}

INLINE unsigned entry_bits(Entry entry) { return entry & 63; }

/* The length or distance at the start of `bits`. */
INLINE unsigned entry_value(Entry entry, uint64_t bits) {
    return (entry >> 16) + (unsigned)(low_bits(bits, (uint8_t)entry) >> (entry >> 8 & 63));
}

/* False for the lengths that zlib refuses: too many codes, or too few unless there is at most one, of one
 * bit. */
static bool build_code(Code *code, CodeKind kind, const uint8_t *lengths, unsigned symbols) {
    /* Unused symbols come in long runs, and counting them would make each step wait for the last. */
    uint16_t used[FIXED_LITLEN_SYMBOLS + 1], counts[MAX_CODE_BITS + 1] = {0}, ranks[MAX_CODE_BITS + 1];
    unsigned used_count = 0;
    for (unsigned symbol = 0; symbol < symbols; symbol++) {
        used[used_count] = (uint16_t)symbol;
        used_count += lengths[symbol] != 0;
    }
    for (unsigned n = 0; n < used_count; n++) counts[lengths[used[n]]]++;

    unsigned next_code = 0, rank = 0;
    code->longest = 0;
    for (unsigned bits = 1; bits <= MAX_CODE_BITS; bits++) {
        next_code *= 2;
        code->first_code[bits] = (uint16_t)next_code;
        code->first_rank[bits] = ranks[bits] = (uint16_t)rank;
        next_code += counts[bits];
        rank += counts[bits];
        if (next_code > 1u << bits) return false;
        if (counts[bits]) code->longest = bits;
    }
    code->first_rank[MAX_CODE_BITS + 1] = (uint16_t)rank;
    if (next_code < 1u << MAX_CODE_BITS && (kind == HEADER_CODE || code->longest > 1)) return false;

    for (unsigned n = 0; n < used_count; n++) code->symbols[ranks[lengths[used[n]]]++] = used[n];
    for (unsigned bits = 1; bits <= code->longest; bits++) {
        unsigned offset = (unsigned)code->first_code[bits] - code->first_rank[bits];
        for (rank = code->first_rank[bits]; rank < code->first_rank[bits + 1]; rank++)
            code->codes[rank] = (uint16_t)reverse_bits(rank + offset, bits);
    }
    return true;
}

/* Enter all pairs of literals whose codes have `bits` bits together. Of one length, literals rank first. */
static void add_pairs(Entry *table, const Code *code, unsigned bits) {
    for (unsigned head = 1; head < bits; head++) {
        unsigned low = code->first_rank[bits - head], high = code->first_rank[bits - head + 1];
        while (high > low && code->symbols[high - 1] >= END_OF_BLOCK) high--;
        if (low == high) continue;
        for (unsigned first = code->first_rank[head]; first < code->first_rank[head + 1]; first++) {
            if (code->symbols[first] >= END_OF_BLOCK) break;
            Entry entry = (Entry)code->symbols[first] << 16 | IS_LITERAL | 2 << 8 | bits;
            for (unsigned second = low; second < high; second++)
                table[code->codes[first] | code->codes[second] << head] = entry | (Entry)code->symbols[second]
                                                                                      << 24;
        }
    }
}

/* A table for one bit more is two copies of the last, plus the codes of just that length. */
INLINE void build_table(Entry *table, unsigned table_bits, const Code *code, CodeKind kind, bool with_pairs) {
    table[0] = IS_LONG;
    for (unsigned bits = 1; bits <= table_bits; bits++) {
        memcpy(table + (1 << (bits - 1)), table, sizeof(Entry) << (bits - 1));
        for (unsigned rank = code->first_rank[bits]; rank < code->first_rank[bits + 1]; rank++)
            table[code->codes[rank]] = make_entry(kind, code->symbols[rank], bits);
        if (with_pairs) add_pairs(table, code, bits);
    }
}

/* The entry that a table marked IS_LONG. */
static Entry long_entry(const Code *code, CodeKind kind, uint64_t input) {
    unsigned reversed = reverse_bits(input & 0x7FFF, MAX_CODE_BITS);
    for (unsigned bits = 1 + (kind == LITLEN_CODE ? LITLEN_BITS : DISTANCE_BITS); bits <= code->longest;
         bits++) {
        unsigned place = (reversed >> (MAX_CODE_BITS - bits)) - code->first_code[bits];
        if (place < (unsigned)(code->first_rank[bits + 1] - code->first_rank[bits]))
            return make_entry(kind, code->symbols[code->first_rank[bits] + place], bits);
    }
    return IS_INVALID;
}

INLINE Entry distance_entry(const Inflater *self, uint64_t bits) {
    Entry entry = self->distances[low_bits(bits, DISTANCE_BITS)];
    return UNLIKELY(entry & IS_LONG) ? long_entry(&self->distance_code, DISTANCE_CODE, bits) : entry;
}

static void build_tables(Inflater *self, bool with_pairs) {
    build_table(self->litlens, LITLEN_BITS, &self->litlen_code, LITLEN_CODE, with_pairs);
    build_table(self->distances, DISTANCE_BITS, &self->distance_code, DISTANCE_CODE, false);
}

static void build_fixed_tables(Inflater *self) {
    uint8_t lengths[FIXED_LITLEN_SYMBOLS];
    for (unsigned symbol = 0; symbol < FIXED_LITLEN_SYMBOLS; symbol++)
        lengths[symbol] = (uint8_t)fixed_code_bits(symbol);
    build_code(&self->litlen_code, LITLEN_CODE, lengths, FIXED_LITLEN_SYMBOLS);
    memset(lengths, 5, FIXED_DISTANCE_SYMBOLS);
    build_code(&self->distance_code, DISTANCE_CODE, lengths, FIXED_DISTANCE_SYMBOLS);
    build_tables(self, false);
}

static bool read_dynamic_codes(Inflater *self, Stream *stream) {
    unsigned litlens = FIRST_LENGTH + take(stream, 5);
    unsigned distances = 1 + take(stream, 5);
    unsigned listed = 4 + take(stream, 4);
    if (litlens > LITLEN_SYMBOLS || distances > DISTANCE_SYMBOLS) return false;

    uint8_t header_lengths[HEADER_SYMBOLS] = {0};
    for (unsigned n = 0; n < listed; n++) header_lengths[HEADER_ORDER[n]] = (uint8_t)take(stream, 3);
    Code code;
    Entry table[1 << MAX_HEADER_CODE_BITS];
    if (!build_code(&code, HEADER_CODE, header_lengths, HEADER_SYMBOLS)) return false;
    build_table(table, MAX_HEADER_CODE_BITS, &code, HEADER_CODE, false);

    uint8_t lengths[LITLEN_SYMBOLS + DISTANCE_SYMBOLS];
    unsigned done = 0, total = litlens + distances;
    uint64_t position = stream->position, loaded_at = position, bits = peek(stream, position);
    while (done < total) {
        if (position - loaded_at > 57 - 2 * MAX_HEADER_CODE_BITS) bits = peek(stream, loaded_at = position);
        Entry entry = table[low_bits(bits, MAX_HEADER_CODE_BITS)];
        unsigned symbol = entry >> 16;
        bits >>= entry_bits(entry);
        position += entry_bits(entry);
        if (symbol < 16) {
            lengths[done++] = (uint8_t)symbol;
            continue;
        }
        /* 16 repeats the last length; 17 and 18 are runs of zeros. */
        unsigned extra = symbol == 16 ? 2 : symbol == 17 ? 3 : 7;
        unsigned run = (symbol == 18 ? 11 : 3) + (unsigned)low_bits(bits, extra);
        if (run > total - done || (symbol == 16 && !done)) return false;
        memset(lengths + done, symbol == 16 ? lengths[done - 1] : 0, run);
        done += run;
        bits >>= extra;
        position += extra;
    }
    stream->position = position;
    self->has_matches = litlens > FIRST_LENGTH;
    return lengths[END_OF_BLOCK] && build_code(&self->litlen_code, LITLEN_CODE, lengths, litlens) &&
           build_code(&self->distance_code, DISTANCE_CODE, lengths + litlens, distances);
}

/* Matches ------------------------------------------------------------------------------------------------ */

/* The two may overlap. */
INLINE void move16(uint8_t *to, const uint8_t *from) {
    uint8_t held[16];
    memcpy(held, from, 16);
    memcpy(to, held, 16);
}

INLINE void copy_match_fast(uint8_t *out, size_t length, size_t distance) {
    /* Multiplying by these repeats the low 1, 2, 4 or 8 bytes of a word. */
    static const uint64_t REPEATERS[16] = {
        [1] = 0x0101010101010101, [2] = 0x0001000100010001, [4] = 0x0000000100000001, [8] = 1};
    const uint8_t *from = out - distance, *stop = out + length;
    if (LIKELY(distance >= 16)) {
        do {
            move16(out, from);
            move16(out + 16, from + 16);
            out += 32;
            from += 32;
        } while (out < stop);
    } else if (REPEATERS[distance]) {
        uint64_t word = (load64(from) & UINT64_MAX >> (64 - 8 * distance)) * REPEATERS[distance];
        do {
            UNROLLED
            for (int n = 0; n < 4; n++) store64(out + 8 * n, word);
            out += 32;
        } while (out < stop);
    } else {
        /* Only the first `distance` bytes are right, and each store overwrites the rest of the last. */
        uint8_t period[16];
        memcpy(period, from, 16);
        do {
            memcpy(out, period, 16);
            out += distance;
        } while (out < stop);
    }
}

/* It returns an error, or NULL. */
INLINE const char *copy_match(const Stream *stream, uint8_t *out, size_t length, size_t distance) {
    size_t room = (size_t)(stream->end - out);
    if (UNLIKELY(distance > (size_t)(out - stream->begin))) return TOO_FAR;
    if (LIKELY(length + COPY_OVERRUN <= room)) {
        copy_match_fast(out, length, distance);
        return NULL;
    }
    if (length > room) return TOO_LONG;
    const uint8_t *from = out - distance;
    for (size_t n = 0; n < length; n++) out[n] = from[n];
    return NULL;
}

/* One chain of symbols ----------------------------------------------------------------------------------- */

typedef struct {
    const uint8_t *next;
    uint64_t bits;
    unsigned count; /* Only its low six bits mean anything, which saves masking what is subtracted. */
} BitBuffer;

/* Afterwards all 64 bits are input, and at least 56 of them are counted. */
INLINE void refill(BitBuffer *buffer) {
    buffer->bits |= load64(buffer->next) << (buffer->count & 63);
    buffer->next += 7 - (buffer->count >> 3 & 7);
    buffer->count |= 56;
}

INLINE void consume(BitBuffer *buffer, Entry entry) {
    buffer->bits >>= entry_bits(entry);
    buffer->count -= entry;
}

/* Write the literals of an entry, and return the next entry. */
INLINE Entry put_literals(const Inflater *self, BitBuffer *buffer, Entry entry, uint8_t **out) {
    consume(buffer, entry);
    store16(*out, (uint16_t)(entry >> 16));
    *out += entry >> 8 & 3;
    return self->litlens[low_bits(buffer->bits, LITLEN_BITS)];
}

/* Decode while both buffers have room to spare. It stops before the end of the block, and before any error.
 */
INLINE bool decode_fast_body(const Inflater *self, Stream *stream) {
    enum { IN_MARGIN = 32, OUT_MARGIN = 4 + MAX_MATCH + COPY_OVERRUN }; /* For one turn of the loop. */
    if (!fast_steps(stream, stream->position, IN_MARGIN) || stream->end - stream->out <= OUT_MARGIN)
        return false;
    const uint8_t *in_limit = stream->in + stream->in_size - IN_MARGIN, *begin = stream->begin;
    uint8_t *out = stream->out, *out_limit = stream->end - OUT_MARGIN;
    BitBuffer buffer = {stream->in + stream->position / 8, 0, 0};
    refill(&buffer);
    consume(&buffer, stream->position % 8);
    refill(&buffer);
    Entry entry = self->litlens[low_bits(buffer.bits, LITLEN_BITS)];
    unsigned unread = 0;
    while (buffer.next < in_limit && out < out_limit) {
        if (entry & IS_LITERAL) {
            entry = put_literals(self, &buffer, entry, &out);
            if (entry & IS_LITERAL) {
                entry = put_literals(self, &buffer, entry, &out);
                if (entry & IS_LITERAL) {
                    entry = put_literals(self, &buffer, entry, &out);
                    refill(&buffer);
                    continue;
                }
            }
            refill(&buffer);
        }
        if (UNLIKELY(entry & IS_SPECIAL)) {
            if (entry & IS_LONG) entry = long_entry(&self->litlen_code, LITLEN_CODE, buffer.bits);
            if (entry & IS_SPECIAL) break;
            if (entry & IS_LITERAL) continue;
        }
        /* A match takes up to 48 bits, which leaves enough to look up the next entry before refilling. */
        size_t length = entry_value(entry, buffer.bits);
        consume(&buffer, entry);
        Entry second = distance_entry(self, buffer.bits);
        size_t distance = entry_value(second, buffer.bits);
        if (UNLIKELY(second & IS_INVALID || distance > (size_t)(out - begin))) {
            unread = entry_bits(entry);
            break;
        }
        consume(&buffer, second);
        entry = self->litlens[low_bits(buffer.bits, LITLEN_BITS)];
        refill(&buffer);
        copy_match_fast(out, length, distance);
        out += length;
    }
    stream->position = (uint64_t)(buffer.next - stream->in) * 8 - (buffer.count & 63) - unread;
    stream->out = out;
    return true;
}
DISPATCHED(bool, decode_fast, (const Inflater *self, Stream *stream), (self, stream))

/* Decode to the end of the block, checking every step that the fast loop leaves. It returns an error, or
 * NULL. */
static const char *decode_rest(const Inflater *self, Stream *stream) {
    decode_fast(self, stream);
    while (!is_overrun(stream)) {
        uint64_t bits = peek(stream, stream->position);
        Entry entry = self->litlens[low_bits(bits, LITLEN_BITS)];
        if (entry & IS_LONG) entry = long_entry(&self->litlen_code, LITLEN_CODE, bits);
        if (entry & IS_INVALID) return BAD_SYMBOL;
        stream->position += entry_bits(entry);
        if (entry & IS_END) return NULL;
        if (entry & IS_LITERAL) {
            unsigned count = entry >> 8 & 3;
            if (count > (size_t)(stream->end - stream->out)) return TOO_LONG;
            for (unsigned n = 0; n < count; n++) *stream->out++ = (uint8_t)(entry >> (16 + 8 * n));
            continue;
        }
        size_t length = entry_value(entry, bits);
        bits >>= entry_bits(entry);
        entry = distance_entry(self, bits);
        if (entry & IS_INVALID) return BAD_SYMBOL;
        stream->position += entry_bits(entry);
        const char *error = copy_match(stream, stream->out, length, entry_value(entry, bits));
        if (error) return error;
        stream->out += length;
    }
    return TRUNCATED;
}

/* Lanes of literals -------------------------------------------------------------------------------------- */

typedef struct {
    uint64_t position;
    uint64_t stop; /* The position at which it must end. */
    uint8_t *out, *end;
} Lane;

/* As `build_table`. The sequences of n bits are each literal followed by each sequence of the bits that
 * remain. Where the input starts with no literal the entry is 0, on which a lane stands still. */
static void build_sequences(Inflater *self) {
    const Code *code = &self->litlen_code;
    unsigned firsts[LITLEN_BITS + 2] = {0, 1}, count = 1;
    self->sequences[0] = self->listed[0] = self->listed_codes[0] = 0;
    for (unsigned bits = 1; bits <= LITLEN_BITS; bits++) {
        memcpy(self->sequences + (1 << (bits - 1)), self->sequences, sizeof(Sequence) << (bits - 1));
        for (unsigned head = 1; head <= bits; head++) {
            for (unsigned rest = firsts[bits - head]; rest < firsts[bits - head + 1]; rest++) {
                Sequence literals = self->listed[rest] >> 8 << 24 >> 8, number = self->listed[rest] >> 56;
                if (number == MAX_SEQUENCE) continue;
                Sequence tail = (number + 1) << 56 | literals | bits;
                for (unsigned rank = code->first_rank[head]; rank < code->first_rank[head + 1]; rank++) {
                    if (code->symbols[rank] >= END_OF_BLOCK) break;
                    unsigned index = code->codes[rank] | (unsigned)self->listed_codes[rest] << head;
                    self->sequences[index] = self->listed[count] = tail | (Sequence)code->symbols[rank] << 8;
                    self->listed_codes[count++] = (uint16_t)index;
                }
            }
        }
        firsts[bits + 1] = count;
    }
}

/* Advance the first `count` lanes together until one is near its end or stands still; return which. */
INLINE int run_literal_lanes(const Inflater *self, const Stream *stream, Lane *lanes, const int count) {
    const uint8_t *in = stream->in;
    for (;;) {
        size_t rounds = SIZE_MAX;
        for (int n = 0; n < count; n++) {
            size_t room = (size_t)(lanes[n].end - lanes[n].out);
            size_t by_output = room < 8 ? 0 : (room - 8) / (LOOKUPS * MAX_SEQUENCE);
            size_t by_input = fast_steps(stream, lanes[n].position, 7);
            if (!by_output || !by_input) return n;
            if (!self->sequences[low_bits(peek_fast(in, lanes[n].position), LITLEN_BITS)]) return n;
            rounds = MIN(rounds, MIN(by_output, by_input));
        }
        uint8_t *outs[LANES];
        UNROLLED
        for (int n = 0; n < count; n++) outs[n] = lanes[n].out;
        while (rounds--) {
            /* The top bit is a marker: how far it has moved says how many bits were consumed. */
            uint64_t bits[LANES];
            UNROLLED
            for (int n = 0; n < count; n++) bits[n] = peek_fast(in, lanes[n].position) | (uint64_t)1 << 63;
            UNROLLED
            for (int lookup = 0; lookup < LOOKUPS; lookup++) {
                UNROLLED
                for (int n = 0; n < count; n++) {
                    Sequence sequence = self->sequences[low_bits(bits[n], LITLEN_BITS)];
                    bits[n] >>= sequence & 63;
                    store64(outs[n], sequence >> 8 | sequence << 56);
                    outs[n] += sequence >> 56;
                }
            }
            UNROLLED
            for (int n = 0; n < count; n++) lanes[n].position += (unsigned)__builtin_clzll(bits[n]);
        }
        UNROLLED
        for (int n = 0; n < count; n++) lanes[n].out = outs[n];
    }
}

static bool finish_literal_lane(const Inflater *self, const Stream *stream, Lane *lane) {
    while (lane->out < lane->end) {
        Entry entry = self->litlens[low_bits(peek(stream, lane->position), LITLEN_BITS)];
        if (!(entry & IS_LITERAL)) return false;
        *lane->out++ = (uint8_t)(entry >> 16);
        lane->position += entry_bits(entry);
    }
    return true;
}

/* Decode LANES lanes and advance the stream. There must be room for them. */
INLINE bool decode_literal_lanes_body(const Inflater *self, Stream *stream, size_t symbols,
                                      const uint64_t *starts) {
    Lane lanes[LANES];
    for (size_t n = 0; n < LANES; n++) {
        uint8_t *out = stream->out + n * symbols;
        lanes[n] = (Lane){starts[n], starts[(n + 1) % LANES], out, out + symbols};
    }
    uint8_t *last_end = lanes[LANES - 1].end;
    uint64_t last_position = 0;
    UNROLLED
    for (int count = LANES; count > 0; count--) {
        Lane *lane = &lanes[run_literal_lanes(self, stream, lanes, count)];
        if (!finish_literal_lane(self, stream, lane)) return false;
        if (lane->end == last_end) last_position = lane->position;
        else if (lane->position != lane->stop) return false;
        *lane = lanes[count - 1];
    }
    stream->position = last_position;
    stream->out = last_end;
    return true;
}
DISPATCHED(bool, decode_literal_lanes,
           (const Inflater *self, Stream *stream, size_t symbols, const uint64_t *starts),
           (self, stream, symbols, starts))

/* Lanes with matches -------------------------------------------------------------------------------------
 *
 * First the lanes are decoded into tokens, side by side. Then the tokens are carried out in order, so a match
 * may reach into any earlier lane. Neither step branches on whether a symbol is a literal or a match. */

/* False if some distance has no code that fits the table. */
static bool build_token_tables(Inflater *self) {
    for (unsigned index = 0; index < 1 << LITLEN_BITS; index++) {
        Entry entry = self->litlens[index];
        uint8_t bits = entry & IS_SPECIAL || entry_bits(entry) > LITLEN_BITS ? 0 : (uint8_t)entry;
        self->token_heads[index] = entry & IS_LITERAL
                                       ? (TokenHead){bits, (uint16_t)(entry >> 16), 1 << DISTANCE_BITS}
                                       : (TokenHead){bits, (uint16_t)entry_value(entry, index), 0};
    }
    for (unsigned index = 0; index < 1 << DISTANCE_BITS; index++) {
        Entry entry = self->distances[index];
        if (entry & IS_SPECIAL) return false;
        self->token_distances[index] =
            (TokenDistance){(uint8_t)entry, entry >> 8 & 15, (uint16_t)(entry >> 16)};
    }
    memset(self->token_distances + (1 << DISTANCE_BITS), 0, sizeof(TokenDistance) << DISTANCE_BITS);
    return true;
}

/* False for anything but a literal or a match whose codes fit the tables. */
INLINE bool decode_token(const Inflater *self, uint64_t bits, uint64_t *position, Token *token) {
    const TokenHead *head = &self->token_heads[low_bits(bits, LITLEN_BITS)];
    uint64_t head_bits = head->bits;
    token->value = head->value;
    if (UNLIKELY(!head_bits)) {
        Entry entry = self->litlens[low_bits(bits, LITLEN_BITS)];
        if (entry & IS_SPECIAL) return false;
        head_bits = entry_bits(entry);
        token->value = (uint16_t)entry_value(entry, bits);
    }
    bits >>= head_bits;
    const TokenDistance *distance =
        &self->token_distances[(bits & ((1 << DISTANCE_BITS) - 1)) | head->distance_table];
    *position += head_bits + distance->bits;
    token->distance = (uint16_t)(distance->base + (low_bits(bits, distance->bits) >> distance->code_bits));
    return true;
}

INLINE bool decode_tokens_body(Inflater *self, const Stream *stream, size_t symbols, const uint64_t *starts,
                               uint64_t *end_position) {
    const uint8_t *in = stream->in;
    uint64_t positions[LANES];
    UNROLLED
    for (int n = 0; n < LANES; n++) positions[n] = starts[n];
    size_t done = 0;
    for (;;) {
        size_t rounds = symbols - done;
        UNROLLED
        for (int n = 0; n < LANES; n++)
            rounds = MIN(rounds, fast_steps(stream, positions[n], MAX_TOKEN_BYTES));
        if (!rounds) break;
        for (size_t stop = done + rounds; done < stop; done++) {
            UNROLLED
            for (int n = 0; n < LANES; n++)
                if (!decode_token(self, peek_fast(in, positions[n]), &positions[n], &self->tokens[n][done]))
                    return false;
        }
    }
    for (; done < symbols; done++) {
        UNROLLED
        for (int n = 0; n < LANES; n++)
            if (!decode_token(self, peek(stream, positions[n]), &positions[n], &self->tokens[n][done]))
                return false;
    }
    UNROLLED
    for (int n = 1; n < LANES; n++)
        if (positions[n - 1] != starts[n]) return false;
    *end_position = positions[LANES - 1];
    return true;
}
DISPATCHED(bool, decode_tokens,
           (Inflater * self, const Stream *stream, size_t symbols, const uint64_t *starts,
            uint64_t *end_position),
           (self, stream, symbols, starts, end_position))

/* It returns the end of the output, or NULL if a token is invalid. */
INLINE uint8_t *run_tokens_body(const Stream *stream, const Token *token, size_t count, uint8_t *out) {
    const uint8_t *begin = stream->begin, *end = stream->end;
    for (const Token *stop = token + count; token < stop; token++) {
        size_t distance = token->distance, value = token->value;
        uintptr_t is_literal =
            -(uintptr_t)(distance == 0);         /* A mask, since compilers would branch on a bool. */
        size_t last = (value - 1) & ~is_literal; /* The length less one. */
        if (LIKELY(last < 16 && distance - 1 >= last && distance <= (size_t)(out - begin) &&
                   end - out >= 16)) {
            uintptr_t match = (uintptr_t)out - distance, literal = (uintptr_t)every_byte + value;
            move16(out, (const uint8_t *)(match ^ ((match ^ literal) & is_literal)));
        } else if (distance) {
            if (copy_match(stream, out, value, distance)) return NULL;
        } else {
            if (out == end) return NULL;
            *out = (uint8_t)value;
        }
        out += last + 1;
    }
    return out;
}
DISPATCHED(uint8_t *, run_tokens, (const Stream *stream, const Token *token, size_t count, uint8_t *out),
           (stream, token, count, out))

/* Carry out tokens and advance the stream. False if one is invalid. */
static bool run_all_tokens(Stream *stream, const Token *tokens, size_t count) {
    size_t done = use_wide_vectors ? run_wide_tokens(stream, tokens, count) : 0;
    stream->out = run_tokens(stream, tokens + done, count - done, stream->out);
    return stream->out;
}

/* As `decode_literal_lanes`. */
static bool decode_match_lanes(Inflater *self, Stream *stream, size_t symbols, const uint64_t *starts) {
    if (!decode_tokens(self, stream, symbols, starts, &stream->position)) return false;
    for (int n = 0; n < LANES; n++)
        if (!run_all_tokens(stream, self->tokens[n], symbols)) return false;
    return true;
}

/* Blocks ------------------------------------------------------------------------------------------------- */

/* Each of these two leaves the stream in no useful state if it fails. */
static bool decode_lanes_in_groups(Inflater *self, Stream *stream, const Hint *hint) {
    if (!self->has_matches) build_sequences(self);
    else if (!build_token_tables(self)) return false;
    for (const uint64_t *starts = hint->starts; starts < hint->starts + hint->lanes; starts += LANES) {
        if (stream->position != *starts) return false;
        if (!(self->has_matches ? decode_match_lanes(self, stream, hint->symbols, starts)
                                : decode_literal_lanes(self, stream, hint->symbols, starts)))
            return false;
    }
    return true;
}

static bool decode_lanes_at_once(Inflater *self, Stream *stream, const Hint *hint) {
    size_t count = MANY_LANES * hint->symbols;
    if (!self->has_matches) {
        stream->position = decode_wide_literals(&self->litlen_code, stream, hint);
        stream->out += count;
        return stream->position;
    }
    stream->position =
        decode_wide_tokens(&self->litlen_code, &self->distance_code, stream, hint, self->wide_tokens);
    return stream->position && run_all_tokens(stream, self->wide_tokens, count);
}

/* Whether under a fifth of the symbols are matches, going by the lengths of their codes. */
static bool has_few_matches(const Code *code) {
    unsigned share = 0;
    for (unsigned bits = 1; bits <= code->longest; bits++)
        for (unsigned rank = code->first_rank[bits]; rank < code->first_rank[bits + 1]; rank++)
            if (code->symbols[rank] > END_OF_BLOCK) share += 1u << (MAX_CODE_BITS - bits);
    return share < (1u << MAX_CODE_BITS) / 5;
}

/* Whether the block has a hint that would save time. Where most symbols are literals, one chain has
 * predictable branches, and only AVX-512 is quicker. */
static bool has_useful_hint(const Inflater *self, size_t digit_count) {
    if (digit_count != MANY_LANES * NUMBER_DIGITS) return digit_count == LANES * NUMBER_DIGITS;
    return use_wide_vectors || !self->has_matches || !has_few_matches(&self->litlen_code);
}

/* Decode the lanes of the block whose symbols start here. If the hint is wrong the stream stays where it was.
 */
static bool follow_hint(Inflater *self, Stream *stream, const uint8_t *digits, size_t lanes) {
    uint32_t numbers[MANY_LANES] = {0};
    for (unsigned n = 0; n < lanes * NUMBER_DIGITS; n++)
        numbers[n / NUMBER_DIGITS] |= (uint32_t)digits[n] << n % NUMBER_DIGITS * DIGIT_BITS;
    Hint hint = {lanes, numbers[0], {stream->position}};
    for (size_t n = 1; n < lanes; n++) hint.starts[n] = hint.starts[n - 1] + numbers[n];
    size_t count = lanes * hint.symbols;
    if (!count || count > (size_t)(stream->end - stream->out) || (self->has_matches && count > MAX_TOKENS))
        return false;
    bool is_wide = use_wide_vectors && lanes == MANY_LANES && hint.symbols % LANE_STEP == 0;
    Stream ahead = *stream;
    if (!(is_wide ? decode_lanes_at_once : decode_lanes_in_groups)(self, &ahead, &hint)) return false;
    *stream = ahead;
    return true;
}

static const char *copy_stored(Stream *stream) {
    stream->position = (stream->position + 7) / 8 * 8;
    size_t size = take(stream, 16);
    size_t complement = take(stream, 16);
    if (is_overrun(stream)) return TRUNCATED;
    if ((size ^ complement) != 0xFFFF) return BAD_HEADER;
    size_t at = (size_t)(stream->position / 8);
    if (size > stream->in_size - at) return TRUNCATED;
    if (size > (size_t)(stream->end - stream->out)) return TOO_LONG;
    memcpy(stream->out, stream->in + at, size);
    stream->out += size;
    stream->position += 8 * size;
    return NULL;
}

static bool is_zlib_header(unsigned method, unsigned flags) {
    bool needs_dictionary = flags & 0x20;
    return method % 16 == 8 && method / 16 <= 7 && (method * 256 + flags) % 31 == 0 && !needs_dictionary;
}

Inflated inflate_stream(Inflater *self, const uint8_t *in, size_t in_size, uint8_t *out, size_t capacity) {
    if (in_size < 2) return (Inflated){.error = TRUNCATED};
    if (!is_zlib_header(in[0], in[1])) return (Inflated){.error = "it is not a zlib stream"};
    Stream stream = {in, in_size, 16, out, out, out + capacity};
    uint32_t adler = 1;
    uint8_t digits[MANY_LANES * NUMBER_DIGITS];
    size_t digit_count = 0, hints_followed = 0;
    bool heeds_hints = true; /* Only until one is wrong, which bounds the time that wrong ones can waste. */
    bool has_fixed_tables = false, is_last = false;
    while (!is_last) {
        uint8_t *block_start = stream.out;
        bool is_aligned = stream.position % 8 == 0;
        unsigned first_byte = (uint8_t)peek(&stream, stream.position);
        is_last = take(&stream, 1);
        unsigned type = take(&stream, 2);
        const char *error = NULL;
        if (type == STORED_BLOCK) {
            error = copy_stored(&stream);
        } else if (type == FIXED_BLOCK) {
            if (!has_fixed_tables) build_fixed_tables(self);
            has_fixed_tables = true;
            error = decode_rest(self, &stream);
        } else if (type == DYNAMIC_BLOCK && read_dynamic_codes(self, &stream)) {
            has_fixed_tables = false;
            bool has_hint = heeds_hints && has_useful_hint(self, digit_count);
            build_tables(self, !has_hint && fast_steps(&stream, stream.position, MIN_PAIRED_INPUT));
            if (has_hint) {
                heeds_hints = follow_hint(self, &stream, digits, digit_count / NUMBER_DIGITS);
                hints_followed += heeds_hints;
            }
            error = decode_rest(self, &stream);
        } else {
            error = BAD_HEADER;
        }
        if (is_overrun(&stream)) error = TRUNCATED;
        if (error) return (Inflated){.error = error};

        if (type == STORED_BLOCK && is_aligned && stream.out == block_start) {
            digits[digit_count++ % sizeof digits] = (uint8_t)(first_byte >> 3);
        } else {
            digit_count = 0;
            adler = update_adler32(adler, block_start,
                                   (size_t)(stream.out - block_start)); /* While it is cached. */
        }
    }
    size_t at = (size_t)((stream.position + 7) / 8);
    if (in_size - at < 4) return (Inflated){.error = TRUNCATED};
    if (__builtin_bswap32(load32(in + at)) != adler)
        return (Inflated){.error = "its Adler-32 checksum is wrong"};
    return (Inflated){.size = (size_t)(stream.out - out), .hints_followed = hints_followed};
}
