#include "blocks.h"

/* A hint takes 20 bytes a lane, so only large blocks get one. The fuzzer wants them in small blocks too. */
#ifndef MIN_HINTED_BITS
#define MIN_HINTED_BITS (8 * (6 << 10))
#endif

enum {
    MIN_MANY_LANES_BITS = 6 * MIN_HINTED_BITS,
    STORED_BYTES = 0xFFFF,
    EMPTY_BLOCK_BYTES = 5,
    MAX_SYMBOLS = 288,
    MOST_BITS = 56, /* For one call of `put_bits`. */
};

typedef struct {
    uint8_t lengths[MAX_SYMBOLS];
    uint16_t codes[MAX_SYMBOLS]; /* Reversed, as in the stream. */
} Code;

/* At most 63 bits may be waiting when `flush` is called. */
INLINE void add_bits(BitWriter *writer, uint64_t value, unsigned count) {
    writer->bits |= value << writer->count;
    writer->count += count;
}

INLINE void flush(BitWriter *writer) {
    store64(writer->next, writer->bits);
    writer->next += writer->count / 8;
    writer->bits >>= writer->count & 56;
    writer->count %= 8;
}

INLINE void put_bits(BitWriter *writer, uint64_t value, unsigned count) {
    add_bits(writer, value, count);
    flush(writer);
}

INLINE void put_symbol(BitWriter *writer, const Code *code, unsigned symbol) {
    put_bits(writer, code->codes[symbol], code->lengths[symbol]);
}

static void pad_to_byte(BitWriter *writer) { put_bits(writer, 0, -writer->count % 8); }

static uint32_t bits_between(BitWriter earlier, BitWriter later) {
    return (uint32_t)(later.next - earlier.next) * 8 + later.count - earlier.count;
}

/* The symbol of a match's length less 3, counted from FIRST_LENGTH. */
INLINE unsigned length_symbol(unsigned excess) {
    if (excess < 8) return excess;
    if (excess == MAX_MATCH - 3) return LITLEN_SYMBOLS - 1 - FIRST_LENGTH;
    unsigned extra = 29 - (unsigned)__builtin_clz(excess);
    return 4 * extra + (excess >> extra);
}

/* Costs -------------------------------------------------------------------------------------------------- */

void count_tokens(Counts *counts, const Token *tokens, size_t count) {
    enum { SETS = 4 }; /* So that equal neighbours do not wait for each other. */
    uint32_t heads[SETS][TOKEN_HEADS] = {{0}}, distances[SETS][32] = {{0}};
    for (size_t at = 0; at < count; at += SETS) {
        UNROLLED
        for (size_t n = 0; n < SETS; n++) {
            if (UNLIKELY(at + n == count)) break;
            heads[n][token_head(tokens[at + n])]++;
            distances[n][token_distance_symbol(tokens[at + n])]++;
        }
    }
    for (size_t n = 1; n < SETS; n++) {
        for (unsigned head = 0; head < TOKEN_HEADS; head++) heads[0][head] += heads[n][head];
        for (unsigned symbol = 0; symbol < 32; symbol++) distances[0][symbol] += distances[n][symbol];
    }
    memset(counts, 0, sizeof *counts);
    memcpy(counts->litlens, heads[0], FIRST_MATCH * sizeof(uint32_t));
    memcpy(counts->distances, distances[0], sizeof counts->distances);
    for (unsigned head = FIRST_MATCH; head < TOKEN_HEADS; head++)
        if (heads[0][head])
            counts->litlens[FIRST_LENGTH + length_symbol(head - FIRST_MATCH)] += heads[0][head];
}

/* In 256ths, to within 0.01. */
static uint32_t log2_of(uint32_t value) {
    unsigned whole = 31 - (unsigned)__builtin_clz(value);
    uint32_t fraction = value << (31 - whole) >> 23 & 255;
    return 256 * whole + fraction + (fraction * (256 - fraction) * 89 >> 16);
}

/* The entropy, except that no code is shorter than a bit. */
static uint64_t estimate_code_bits(const uint32_t *counts, unsigned symbols) {
    uint32_t total = 0, most = 0;
    for (unsigned n = 0; n < symbols; n++) {
        total += counts[n];
        most = MAX(most, counts[n]);
    }
    if (most == total) return total;
    /* A symbol that makes up over half takes one bit, and the others share the codes that start otherwise. */
    bool is_skewed = most > total / 2;
    uint32_t log_total = is_skewed ? 256 + log2_of(total - most) : log2_of(total);
    uint64_t sum = 0;
    for (unsigned n = 0; n < symbols; n++)
        if (counts[n])
            sum += (uint64_t)counts[n] * (counts[n] > total / 2 ? 256 : log_total - log2_of(counts[n]));
    return sum / 256;
}

static uint64_t extra_bits(const Counts *counts) {
    uint64_t sum = 0;
    for (unsigned n = FIRST_LENGTH; n < LITLEN_SYMBOLS; n++)
        sum += counts->litlens[n] * LENGTH_EXTRA_BITS[n - FIRST_LENGTH];
    for (unsigned n = 0; n < DISTANCE_SYMBOLS; n++) sum += counts->distances[n] * distance_extra_bits(n);
    return sum;
}

uint64_t estimate_bits(const Counts *counts) {
    return estimate_code_bits(counts->litlens, LITLEN_SYMBOLS) +
           estimate_code_bits(counts->distances, DISTANCE_SYMBOLS) + extra_bits(counts);
}

static uint64_t code_bits(const Counts *counts, const Code *litlens, const Code *distances) {
    uint64_t sum = 0;
    for (unsigned n = 0; n < LITLEN_SYMBOLS; n++) sum += counts->litlens[n] * litlens->lengths[n];
    for (unsigned n = 0; n < DISTANCE_SYMBOLS; n++) sum += counts->distances[n] * distances->lengths[n];
    return sum;
}

/* Huffman codes ------------------------------------------------------------------------------------------ */

enum { SYMBOL_BITS = 9 }; /* A leaf is its weight, above its symbol. */

/* A stable radix sort by weight. */
static void sort_leaves(uint32_t *leaves, unsigned count) {
    enum { RADIX_BITS = 6, RADIX = 1 << RADIX_BITS };
    uint32_t sorted[MAX_SYMBOLS], all = 0;
    for (unsigned n = 0; n < count; n++) all |= leaves[n];
    for (unsigned shift = SYMBOL_BITS; shift < 32 && all >> shift; shift += RADIX_BITS) {
        uint16_t places[RADIX + 1] = {0};
        for (unsigned n = 0; n < count; n++) places[(leaves[n] >> shift) % RADIX + 1]++;
        for (unsigned digit = 1; digit < RADIX; digit++) places[digit] += places[digit - 1];
        for (unsigned n = 0; n < count; n++) sorted[places[(leaves[n] >> shift) % RADIX]++] = leaves[n];
        memcpy(leaves, sorted, count * sizeof *leaves);
    }
}

/* How many of two or more sorted leaves get each length, in a complete code of at most `limit` bits. */
static void count_lengths(const uint32_t *leaves, unsigned count, unsigned limit, unsigned *by_length) {
    uint32_t weights[2 * MAX_SYMBOLS], total = 0;
    uint16_t parents[2 * MAX_SYMBOLS], depths[2 * MAX_SYMBOLS];
    for (unsigned n = 0; n < count; n++) total += leaves[n] >> SYMBOL_BITS;
    /* Rare symbols weigh as much as their longest code is worth, which keeps the tree close to the limit. */
    for (unsigned n = 0; n < count; n++) weights[n] = MAX(leaves[n] >> SYMBOL_BITS, total >> limit);
    unsigned leaf = 0, branch = count, root = 2 * count - 2;
    for (unsigned node = count; node <= root; node++) {
        weights[node] = 0;
        for (int child = 0; child < 2; child++) {
            bool takes_leaf = leaf < count && (branch == node || weights[leaf] <= weights[branch]);
            unsigned lightest = takes_leaf ? leaf++ : branch++;
            weights[node] += weights[lightest];
            parents[lightest] = (uint16_t)node;
        }
    }
    depths[root] = 0;
    for (unsigned node = root; node-- > 0;) depths[node] = depths[parents[node]] + 1;
    uint32_t space = 0; /* In codes of `limit` bits. */
    for (unsigned n = 0; n < count; n++) {
        unsigned length = MIN(depths[n], limit);
        by_length[length]++;
        space += 1u << (limit - length);
    }
    /* Each turn frees one: a longest code moves next to a shorter one, which grows by a bit. */
    for (; space > 1u << limit; space--) {
        unsigned length = limit - 1;
        while (!by_length[length]) length--;
        by_length[limit]--;
        by_length[length]--;
        by_length[length + 1] += 2;
    }
}

static void assign_codes(Code *code, unsigned symbols) {
    unsigned by_length[MAX_CODE_BITS + 1] = {0}, next[MAX_CODE_BITS + 1] = {0};
    for (unsigned n = 0; n < symbols; n++)
        if (code->lengths[n]) by_length[code->lengths[n]]++;
    for (unsigned bits = 1; bits < MAX_CODE_BITS; bits++) next[bits + 1] = 2 * (next[bits] + by_length[bits]);
    for (unsigned n = 0; n < symbols; n++) {
        unsigned bits = code->lengths[n];
        code->codes[n] = bits ? (uint16_t)reverse_bits(next[bits]++, bits) : 0;
    }
}

/* The code is always complete, so that no reader has reason to refuse it. */
static void build_code(Code *code, const uint32_t *counts, unsigned symbols, unsigned limit) {
    uint32_t leaves[MAX_SYMBOLS];
    unsigned count = 0, by_length[MAX_CODE_BITS + 1] = {0};
    for (unsigned n = 0; n < symbols; n++) {
        leaves[count] = counts[n] << SYMBOL_BITS | n;
        count += counts[n] != 0;
    }
    for (unsigned n = 0; count < 2; n++)
        if (!counts[n]) leaves[count++] = n;
    sort_leaves(leaves, count);
    count_lengths(leaves, count, limit, by_length);
    memset(code->lengths, 0, sizeof code->lengths);
    const uint32_t *leaf = leaves;
    for (unsigned bits = limit; bits > 0; bits--)
        for (unsigned n = 0; n < by_length[bits]; n++)
            code->lengths[*leaf++ % (1 << SYMBOL_BITS)] = (uint8_t)bits;
    assign_codes(code, symbols);
}

static void build_codes(Code *litlens, Code *distances, const Counts *counts, bool for_lanes) {
    Counts ended = *counts;
    ended.litlens[END_OF_BLOCK] = 1;
    build_code(litlens, ended.litlens, LITLEN_SYMBOLS, for_lanes ? LITLEN_BITS : MAX_CODE_BITS);
    build_code(distances, ended.distances, DISTANCE_SYMBOLS, for_lanes ? DISTANCE_BITS : MAX_CODE_BITS);
}

/* Headers and hints -------------------------------------------------------------------------------------- */

static unsigned used_symbols(const uint8_t *lengths, unsigned symbols) {
    while (!lengths[symbols - 1]) symbols--;
    return symbols;
}

static void write_dynamic_header(BitWriter *writer, const Code *litlens, const Code *distances) {
    static const uint8_t EXTRA_BITS[HEADER_SYMBOLS] = {[16] = 2, [17] = 3, [18] = 7};
    uint8_t lengths[LITLEN_SYMBOLS + DISTANCE_SYMBOLS];
    unsigned litlen_count = used_symbols(litlens->lengths, LITLEN_SYMBOLS);
    unsigned distance_count = used_symbols(distances->lengths, DISTANCE_SYMBOLS);
    memcpy(lengths, litlens->lengths, litlen_count);
    memcpy(lengths + litlen_count, distances->lengths, distance_count);

    struct {
        uint8_t symbol, extra;
    } items[LITLEN_SYMBOLS + DISTANCE_SYMBOLS];
    uint32_t counts[HEADER_SYMBOLS] = {0};
    unsigned item_count = 0, total = litlen_count + distance_count;
    for (unsigned at = 0; at < total;) {
        unsigned length = lengths[at], run = 1, symbol = length, least = 1;
        bool can_repeat = !length || (at && lengths[at - 1] == length);
        while (can_repeat && at + run < total && lengths[at + run] == length && run < (length ? 6 : 138))
            run++;
        if (run < 3) {
            run = 1;
        } else {
            symbol = length ? 16 : run < 11 ? 17 : 18;
            least = symbol == 18 ? 11 : 3;
        }
        items[item_count].symbol = (uint8_t)symbol;
        items[item_count++].extra = (uint8_t)(run - least);
        counts[symbol]++;
        at += run;
    }
    Code code;
    build_code(&code, counts, HEADER_SYMBOLS, MAX_HEADER_CODE_BITS);
    unsigned listed = HEADER_SYMBOLS;
    while (listed > 4 && !code.lengths[HEADER_ORDER[listed - 1]]) listed--;

    put_bits(writer, DYNAMIC_BLOCK << 1, 3);
    put_bits(writer, litlen_count - FIRST_LENGTH, 5);
    put_bits(writer, distance_count - 1, 5);
    put_bits(writer, listed - 4, 4);
    for (unsigned n = 0; n < listed; n++) put_bits(writer, code.lengths[HEADER_ORDER[n]], 3);
    for (unsigned n = 0; n < item_count; n++) {
        put_symbol(writer, &code, items[n].symbol);
        put_bits(writer, items[n].extra, EXTRA_BITS[items[n].symbol]);
    }
}

static void write_stored_header(BitWriter *writer, size_t size) {
    put_bits(writer, STORED_BLOCK << 1, 3);
    pad_to_byte(writer);
    put_bits(writer, size | (size ^ 0xFFFF) << 16, 32);
}

/* How a block's symbols are cut up. The rest follow the last lane. */
typedef struct {
    size_t count, symbols;
    uint8_t *hint; /* NULL if there is just one lane. */
    BitWriter starts[MANY_LANES];
} Lanes;

/* Choose lanes for symbols that take about `bits`, and write the empty blocks of their hint. */
static void begin_lanes(Lanes *lanes, BitWriter *writer, size_t symbols, uint64_t bits, bool wants_many) {
    lanes->count = bits >= MIN_HINTED_BITS ? LANES : 1;
    lanes->symbols = symbols / lanes->count;
    lanes->hint = NULL;
    if (lanes->count == 1) return;
    if (wants_many && bits >= MIN_MANY_LANES_BITS && symbols >= MANY_LANES * LANE_STEP + LANE_MARGIN) {
        /* An odd number of steps, or the lanes' output would share a few sets of the cache. */
        size_t steps = (symbols - LANE_MARGIN) / (MANY_LANES * LANE_STEP);
        lanes->count = MANY_LANES;
        lanes->symbols = ((steps - 1) | 1) * LANE_STEP;
    }
    if (writer->count) write_stored_header(writer, 0);
    lanes->hint = writer->next;
    for (size_t n = 0; n < lanes->count * NUMBER_DIGITS; n++) write_stored_header(writer, 0);
}

/* Note that a lane starts here. It returns the symbols up to the next, or to the end of all `symbols`. */
static size_t start_lane(Lanes *lanes, size_t lane, const BitWriter *writer, size_t symbols) {
    lanes->starts[lane] = *writer;
    return lane + 1 < lanes->count ? lanes->symbols : symbols - lane * lanes->symbols;
}

/* No number exceeds its 20 bits: a lane has at most 2^16 literals of 11 bits, or 2^14 matches of 38. */
static void fill_hint(const Lanes *lanes) {
    uint8_t *hint = lanes->hint;
    for (size_t lane = 0; hint && lane < lanes->count; lane++) {
        uint32_t number =
            lane ? bits_between(lanes->starts[lane - 1], lanes->starts[lane]) : (uint32_t)lanes->symbols;
        for (unsigned n = 0; n < NUMBER_DIGITS; n++, hint += EMPTY_BLOCK_BYTES)
            *hint = (uint8_t)(number >> n * DIGIT_BITS << 3);
    }
}

/* Blocks ------------------------------------------------------------------------------------------------- */

void write_stored(BitWriter *writer, const uint8_t *data, size_t size) {
    for (size_t at = 0; at < size; at += STORED_BYTES) {
        size_t part = MIN(size - at, STORED_BYTES);
        write_stored_header(writer, part);
        memcpy(writer->next, data + at, part);
        writer->next += part;
    }
}

/* An entry has the bits of two literals above their number, which is its low byte. */
INLINE bool build_pairs_body(PairCodes *pairs, const Code *code) {
    for (unsigned second = 0; second < 256; second++) {
        uint32_t bits = (uint32_t)code->codes[second] << 8, count = code->lengths[second];
        uint32_t *restrict row = pairs->entries + 256 * second;
        if (!count) continue;
        for (unsigned first = 0; first < 256; first++)
            row[first] = bits << code->lengths[first] | (uint32_t)code->codes[first] << 8 |
                         (code->lengths[first] + count);
    }
    return true;
}
DISPATCHED(bool, build_pairs, (PairCodes * pairs, const Code *code), (pairs, code))

INLINE uint32_t pair_entry(const PairCodes *pairs, const uint8_t *literals) {
    uint16_t pair;
    memcpy(&pair, literals, sizeof pair);
    return pairs->entries[LITTLE(16, pair)];
}

/* The codes of a group of pairs are joined on their own, so only one step waits for the group before. */
INLINE size_t put_groups(BitWriter *writer, const PairCodes *pairs, const uint8_t *data, size_t size,
                         const size_t group) {
    size_t at = 0;
    for (; at + 2 * group <= size; at += 2 * group) {
        uint64_t bits = 0;
        uint32_t sum = 0; /* Only its low byte means anything. */
        UNROLLED
        for (size_t n = 0; n < group; n++) {
            uint32_t entry = pair_entry(pairs, data + at + 2 * n);
            bits |= (uint64_t)(entry >> 8) << sum % 64;
            sum += entry;
        }
        if (LIKELY((uint8_t)sum <= MOST_BITS)) {
            put_bits(writer, bits, (uint8_t)sum);
            continue;
        }
        __asm__ volatile(
            "" ::
                : "memory"); /* Load the entries again, rather than hold registers for them above. */
        for (size_t n = 0; n < group; n++) {
            uint32_t entry = pair_entry(pairs, data + at + 2 * n);
            put_bits(writer, entry >> 8, (uint8_t)entry);
        }
    }
    return at;
}

#if HAS_VECTOR_CODE
/* In each 64 bits, the joined codes of some literals and their number of bits. */
typedef struct {
    __m512i bits, counts;
} Joined;

/* An entry of 16 bits has a code below its length, which is the top four. */
INLINE WIDE_CODE Joined join_fours(__m512i entries) {
    const __m512i low16 = _mm512_set1_epi32(0xFFFF), low32 = _mm512_set1_epi64(0xFFFFFFFF);
    __m512i codes = entries & _mm512_set1_epi16(0x0FFF), lengths = _mm512_srli_epi16(entries, 12);
    __m512i twos = (codes & low16) | _mm512_sllv_epi32(_mm512_srli_epi32(codes, 16), lengths & low16);
    __m512i two_counts = _mm512_madd_epi16(lengths, _mm512_set1_epi16(1));
    return (Joined){(twos & low32) | _mm512_sllv_epi64(_mm512_srli_epi64(twos, 32), two_counts & low32),
                    _mm512_sad_epu8(lengths, _mm512_setzero_si512())};
}

/* Put whole vectors of literals, and return how many literals that was. */
static WIDE_CODE size_t put_wide(BitWriter *shared, const Code *code, const uint8_t *data, size_t size) {
    enum {
        RUN = 8
    }; /* Vectors that are joined before any is put, so that their stores have time to finish. */
    BitWriter writer = *shared;
    uint8_t lows[256], highs[256];
    for (size_t n = 0; n < 256; n++) {
        lows[n] = (uint8_t)code->codes[n];
        highs[n] = (uint8_t)(code->codes[n] >> 8 | code->lengths[n] << 4);
    }
    const __m512i first_half = _mm512_setr_epi64(0, 1, 8, 9, 2, 3, 10, 11);
    const __m512i second_half = _mm512_setr_epi64(4, 5, 12, 13, 6, 7, 14, 15);
    size_t at = 0;
    while (at + 64 * RUN <= size) {
        uint64_t bits[16 * RUN], counts[16 * RUN];
        size_t items = 0;
        for (int n = 0; n < RUN; n++, at += 64, items += 8) {
            __m512i bytes = _mm512_loadu_si512(data + at), low = look_up_bytes(lows, bytes),
                    high = look_up_bytes(highs, bytes);
            /* Of every 16 literals, `a` has the first eight and `b` the others. */
            Joined a = join_fours(_mm512_unpacklo_epi8(low, high)),
                   b = join_fours(_mm512_unpackhi_epi8(low, high));
            __m512i shifts = _mm512_unpacklo_epi64(a.counts, b.counts);
            Joined eights = {_mm512_unpacklo_epi64(a.bits, b.bits) |
                                 _mm512_sllv_epi64(_mm512_unpackhi_epi64(a.bits, b.bits), shifts),
                             shifts + _mm512_unpackhi_epi64(a.counts, b.counts)};
            if (_mm512_cmpgt_epu64_mask(eights.counts, _mm512_set1_epi64(MOST_BITS))) { /* Then by fours. */
                _mm512_storeu_si512(bits + items, _mm512_permutex2var_epi64(a.bits, first_half, b.bits));
                _mm512_storeu_si512(counts + items,
                                    _mm512_permutex2var_epi64(a.counts, first_half, b.counts));
                items += 8;
                eights.bits = _mm512_permutex2var_epi64(a.bits, second_half, b.bits);
                eights.counts = _mm512_permutex2var_epi64(a.counts, second_half, b.counts);
            }
            _mm512_storeu_si512(bits + items, eights.bits);
            _mm512_storeu_si512(counts + items, eights.counts);
        }
        for (size_t first = 0; first < items; first += 8) UNROLLED
        for (size_t n = 0; n < 8; n++) put_bits(&writer, bits[first + n], (unsigned)counts[first + n]);
    }
    *shared = writer;
    return at;
}
#else
#define put_wide(writer, code, data, size) 0
#endif

/* Groups are as large as will nearly always fit, given the `usual_bits` of eight literals. */
INLINE BitWriter put_literals_body(BitWriter writer, const Code *code, const PairCodes *pairs,
                                   unsigned usual_bits, const uint8_t *data, size_t size) {
    size_t at = !pairs             ? 0
                : usual_bits <= 16 ? put_groups(&writer, pairs, data, size, 8)
                : usual_bits <= 40 ? put_groups(&writer, pairs, data, size, 4)
                                   : put_groups(&writer, pairs, data, size, 3);
    for (; at + 4 <= size; at += 4) {
        UNROLLED
        for (size_t n = at; n < at + 4; n++) add_bits(&writer, code->codes[data[n]], code->lengths[data[n]]);
        flush(&writer);
    }
    for (; at < size; at++) put_symbol(&writer, code, data[at]);
    return writer;
}
DISPATCHED(BitWriter, put_literals,
           (BitWriter writer, const Code *code, const PairCodes *pairs, unsigned usual_bits,
            const uint8_t *data, size_t size),
           (writer, code, pairs, usual_bits, data, size))

void write_literals(BitWriter *writer, const Counts *counts, const uint8_t *data, size_t size,
                    PairCodes *pairs) {
    enum { MIN_PAIRED = 64 << 10 }; /* Fewer literals do not repay the table. */
    Code litlens, distances;
    build_codes(&litlens, &distances, counts, true);
    if (size >= MIN_PAIRED && !use_wide_vectors) build_pairs(pairs, &litlens);
    else pairs = NULL;
    uint64_t bits = code_bits(counts, &litlens, &distances);
    Lanes lanes;
    /* Short codes are decoded more quickly by a table that gives several at a time. */
    begin_lanes(&lanes, writer, size, bits, bits >= 5 * size / 2);
    write_dynamic_header(writer, &litlens, &distances);
    for (size_t lane = 0; lane < lanes.count; lane++) {
        size_t count = start_lane(&lanes, lane, writer, size);
        const uint8_t *literals = data + lane * lanes.symbols;
        size_t done = use_wide_vectors ? put_wide(writer, &litlens, literals, count) : 0;
        *writer = put_literals(*writer, &litlens, pairs, (unsigned)(8 * bits / size), literals + done,
                               count - done);
    }
    put_symbol(writer, &litlens, END_OF_BLOCK);
    fill_hint(&lanes);
}

/* The codes by the fields of a token. Those of a literal's distance are empty. */
typedef struct {
    uint32_t heads[TOKEN_HEADS]; /* With the extra bits of a length. */
    uint8_t head_bits[TOKEN_HEADS];
    uint32_t distances[32]; /* Less the base of the extra bits, so that the distance need only be added. */
    uint8_t distance_code_bits[32], distance_bits[32];
} TokenCodes;

static void build_token_codes(TokenCodes *codes, const Code *litlens, const Code *distances) {
    memset(codes, 0, sizeof *codes);
    for (unsigned head = 0; head < FIRST_MATCH; head++) {
        codes->heads[head] = litlens->codes[head];
        codes->head_bits[head] = litlens->lengths[head];
    }
    for (unsigned n = 0; n < LITLEN_SYMBOLS - FIRST_LENGTH; n++) {
        unsigned bits = litlens->lengths[FIRST_LENGTH + n], first = FIRST_MATCH + LENGTH_BASES[n] - 3u;
        for (unsigned extra = 0; bits && extra < 1u << LENGTH_EXTRA_BITS[n]; extra++) {
            codes->heads[first + extra] = litlens->codes[FIRST_LENGTH + n] | extra << bits;
            codes->head_bits[first + extra] = (uint8_t)(bits + LENGTH_EXTRA_BITS[n]);
        }
    }
    for (unsigned n = 0; n < DISTANCE_SYMBOLS; n++) {
        codes->distances[n] = distances->codes[n] - ((distance_base(n) - 1) << distances->lengths[n]);
        codes->distance_code_bits[n] = distances->lengths[n];
        codes->distance_bits[n] = (uint8_t)(distances->lengths[n] + distance_extra_bits(n));
    }
}

typedef struct {
    uint64_t bits;
    unsigned count;
} Coded;

INLINE Coded code_token(const TokenCodes *codes, Token token) {
    unsigned head = token_head(token), symbol = token_distance_symbol(token),
             head_bits = codes->head_bits[head];
    uint64_t distance = codes->distances[symbol] + (token >> 16 << codes->distance_code_bits[symbol]);
    return (Coded){codes->heads[head] | distance << head_bits, head_bits + codes->distance_bits[symbol]};
}

INLINE BitWriter put_tokens_body(BitWriter writer, const TokenCodes *codes, const Token *tokens,
                                 size_t count) {
    for (size_t n = 0; n + 2 <= count; n += 2) {
        Coded first = code_token(codes, tokens[n]), second = code_token(codes, tokens[n + 1]);
        if (LIKELY(first.count + second.count <= MOST_BITS)) {
            put_bits(&writer, first.bits | second.bits << first.count, first.count + second.count);
        } else {
            put_bits(&writer, first.bits, first.count);
            put_bits(&writer, second.bits, second.count);
        }
    }
    if (count % 2) {
        Coded last = code_token(codes, tokens[count - 1]);
        put_bits(&writer, last.bits, last.count);
    }
    return writer;
}
DISPATCHED(BitWriter, put_tokens,
           (BitWriter writer, const TokenCodes *codes, const Token *tokens, size_t count),
           (writer, codes, tokens, count))

/* In a short block the fixed codes may cost less than the header that was begun at `start`. If so, use them.
 */
static void prefer_fixed_codes(BitWriter *writer, BitWriter start, const Counts *counts, Code *litlens,
                               Code *distances) {
    Code fixed_litlens, fixed_distances;
    for (unsigned n = 0; n < MAX_SYMBOLS; n++) fixed_litlens.lengths[n] = (uint8_t)fixed_code_bits(n);
    memset(fixed_distances.lengths, 5, DISTANCE_SYMBOLS);
    uint64_t dynamic = bits_between(start, *writer) + code_bits(counts, litlens, distances);
    if (code_bits(counts, &fixed_litlens, &fixed_distances) >= dynamic) return;
    assign_codes(&fixed_litlens, MAX_SYMBOLS);
    assign_codes(&fixed_distances, DISTANCE_SYMBOLS);
    *litlens = fixed_litlens;
    *distances = fixed_distances;
    *writer = start;
    put_bits(writer, FIXED_BLOCK << 1, 3);
}

void write_tokens(BitWriter *writer, const Counts *counts, const Token *tokens, size_t count) {
    size_t matches = 0;
    for (unsigned n = 0; n < DISTANCE_SYMBOLS; n++) matches += counts->distances[n];
    uint64_t bits = estimate_bits(counts);
    /* Where most are literals, one chain decodes them as quickly as four, since its branches are predictable.
     */
    bool gains = matches >= count / 5 || bits >= MIN_MANY_LANES_BITS;
    Lanes lanes;
    begin_lanes(&lanes, writer, count, gains ? bits : 0, true);
    Code litlens, distances;
    build_codes(&litlens, &distances, counts, lanes.hint);
    BitWriter start = *writer;
    write_dynamic_header(writer, &litlens, &distances);
    if (!lanes.hint) prefer_fixed_codes(writer, start, counts, &litlens, &distances);
    TokenCodes codes;
    build_token_codes(&codes, &litlens, &distances);
    for (size_t lane = 0; lane < lanes.count; lane++) {
        size_t in_lane = start_lane(&lanes, lane, writer, count);
        *writer = put_tokens(*writer, &codes, tokens + lane * lanes.symbols, in_lane);
    }
    put_symbol(writer, &litlens, END_OF_BLOCK);
    fill_hint(&lanes);
}

void write_end(BitWriter *writer) {
    put_bits(writer, 1 | FIXED_BLOCK << 1, 3 + fixed_code_bits(END_OF_BLOCK)); /* That code is all zeros. */
    pad_to_byte(writer);
}
