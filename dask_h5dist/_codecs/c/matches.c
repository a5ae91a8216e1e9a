/* A greedy search in two passes, neither of which branches on whether it finds a match.
 *
 * The first gives every position a candidate: the last one whose first bytes had the same hash. The second
 * walks from token to token. Each of its steps must wait for the length of the last, so it takes turns among
 * four parts of the segment, the *chains*.
 */
#include "matches.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

enum { WORD = 8, SPAN = 16, MIN_MATCH = 4, BATCH = 256 };

/* Until `add_distance_symbols` has run, a token lacks that field. */
INLINE Token match_token(size_t length, size_t distance) {
    return (Token)((distance - 1) << 16 | (FIRST_MATCH + length - 3));
}

/* How many leading bytes agree, up to SPAN. */
INLINE size_t common_span(const uint8_t *a, const uint8_t *b) {
#ifdef __SSE2__
    __m128i equal = _mm_cmpeq_epi8(_mm_loadu_si128((const __m128i *)a), _mm_loadu_si128((const __m128i *)b));
    return (unsigned)__builtin_ctz((unsigned)_mm_movemask_epi8(equal) + 1);
#else
    uint64_t low = load64(a) ^ load64(b), high = load64(a + WORD) ^ load64(b + WORD);
    return low ? (size_t)__builtin_ctzll(low) / 8 : high ? WORD + (size_t)__builtin_ctzll(high) / 8 : SPAN;
#endif
}

INLINE size_t common_length(const uint8_t *a, const uint8_t *b, size_t most) {
    size_t length = 0;
    for (; length + SPAN <= most; length += SPAN) {
        size_t more = common_span(a + length, b + length);
        if (more < SPAN) return length + more;
    }
    while (length < most && a[length] == b[length]) length++;
    return length;
}

/* Candidates --------------------------------------------------------------------------------------------- */

/* In 16 bits and from single bytes, so that compilers vectorize it. */
INLINE void hash_batch(uint16_t *hashes, const uint8_t *data, size_t count, unsigned hashed) {
    static const uint16_t FACTORS[WORD / 2] = {0x9E37, 0x6A8B, 0xC2B3, 0x4F1D};
    uint16_t pairs[BATCH + WORD], factors[WORD / 2];
    for (unsigned n = 0; n < WORD / 2; n++) factors[n] = 2 * n < hashed ? FACTORS[n] : 0;
    for (size_t n = 0; n < count + WORD - 2; n++) pairs[n] = (uint16_t)(data[n] | data[n + 1] << 8);
    for (size_t n = 0; n < count; n++) {
        uint16_t sum = 0;
        UNROLLED
        for (size_t k = 0; k < WORD / 2; k++) sum = (uint16_t)(sum + (unsigned)pairs[n + 2 * k] * factors[k]);
        hashes[n] = sum >> (16 - HASH_BITS);
    }
}

/* Give a candidate to each of `size` positions that starts a whole word. */
INLINE void find_candidates(Matcher *matcher, const uint8_t *data, size_t size, unsigned hashed) {
    enum { GROUP = 8 };
    uint16_t *table = matcher->table;
    memset(table, 0, sizeof matcher->table);
    for (size_t at = 0; at + WORD <= size; at += BATCH) {
        uint16_t hashes[BATCH], *candidates = matcher->candidates + at;
        size_t count = size - at - (WORD - 1);
        if (count < BATCH) {
            memset(hashes, 0, sizeof hashes);
            hash_batch(hashes, data + at, count, hashed);
        } else if (at && common_length(data + at, data + at - 1, BATCH) == BATCH) { /* Within a run. */
            uint16_t previous = (uint16_t)(at - 1);
            for (size_t n = 0; n < BATCH; n++) candidates[n] = previous++;
            continue;
        } else {
            hash_batch(hashes, data + at, count = BATCH, hashed);
        }
        for (size_t first = 0; first < count; first += GROUP) {
            size_t slots[GROUP];
            UNROLLED
            for (size_t n = 0; n < GROUP; n++) slots[n] = hashes[first + n];
            UNROLLED
            for (size_t n = 0; n < GROUP; n++) {
                candidates[first + n] = table[slots[n]];
                table[slots[n]] = (uint16_t)(at + first + n);
            }
        }
    }
}

/* Tokens ------------------------------------------------------------------------------------------------- */

typedef struct {
    size_t number, at, end;
    Token *next;
} Chain;

/* The token at a span that equals its candidate, or that is one byte throughout. It returns its length. */
INLINE size_t long_token(const uint8_t *here, size_t left, size_t distance, Token *token) {
    size_t most = MIN(left, MAX_MATCH), length = common_length(here, here - distance, most);
    if (length < SPAN && here[-1] != here[0]) { /* The next token will take the rest of the run. */
        *token = here[0];
        return 1;
    }
    if (length < SPAN) length = common_length(here, here - (distance = 1), most);
    *token = match_token(length, distance);
    return length;
}

INLINE size_t next_token(const uint8_t *data, const uint16_t *candidates, size_t at, const Chain *chain,
                         Token *token) {
    const uint8_t *here = data + at;
    /* A stale or empty slot gives some other distance within the window and the data, which is just as valid.
     */
    size_t distance = (at - 1 - candidates[at]) % WINDOW + 1;
    size_t length = common_span(here, here - distance), run = common_span(here, here + 1);
    if (UNLIKELY((length | run) & SPAN)) return long_token(here, chain->end - at, distance, token);
    /* Where a longer run starts, a literal lets the next token take all of it. This is a mask, since
     * compilers would branch on a bool. */
    size_t is_match = (size_t)((ptrdiff_t)((MIN_MATCH - 1 - length) & (run - 2 - length)) >> 8);
    Token literal = *here;
    *token = literal ^ ((literal ^ match_token(length, distance)) & (Token)is_match);
    return 1 + ((length - 1) & is_match);
}

/* Advance the first `count` chains in turns until one has no more than a span left; return which. */
INLINE int run_chains(const uint8_t *data, const uint16_t *candidates, Chain *chains, const int count) {
    size_t ats[CHAINS], limits[CHAINS], done = 0;
    UNROLLED
    for (int n = 0; n < count; n++) {
        ats[n] = chains[n].at;
        limits[n] = chains[n].end - MIN(chains[n].end, SPAN);
    }
    int finished = -1;
    for (;; done++) {
        UNROLLED
        for (int n = 0; n < count; n++) {
            if (UNLIKELY(ats[n] >= limits[n])) {
                finished = n;
                goto stop;
            }
        }
        UNROLLED
        for (int n = 0; n < count; n++)
            ats[n] += next_token(data, candidates, ats[n], &chains[n], chains[n].next + done);
    }
stop:
    UNROLLED
    for (int n = 0; n < count; n++) {
        chains[n].at = ats[n];
        chains[n].next += done;
    }
    return finished;
}

/* The last few bytes: a run, or literals. */
INLINE void finish_chain(const uint8_t *data, Chain *chain) {
    while (chain->at < chain->end) {
        const uint8_t *here = data + chain->at;
        size_t run = common_length(here, here - 1, chain->end - chain->at);
        *chain->next++ = run >= MIN_MATCH ? match_token(run, 1) : here[0];
        chain->at += run >= MIN_MATCH ? run : 1;
    }
}

/* A distance's symbol is the exponent and the first binary digit of a float, which compilers can vectorize.
 */
INLINE void add_distance_symbols(Token *tokens, size_t count) {
    for (size_t n = 0; n < count; n++) {
        int32_t offset = (int32_t)(tokens[n] >> 16), bits;
        float exact = (float)offset;
        memcpy(&bits, &exact, sizeof bits);
        int32_t symbol = MAX((bits >> 22) - 2 * 127, 0) + (offset == 1);
        tokens[n] |= (Token)(symbol + (token_head(tokens[n]) >= FIRST_MATCH ? 0 : DISTANCE_SYMBOLS)) << 9;
    }
}

INLINE size_t search_segment_body(Matcher *matcher, Segment segment, unsigned hashed, size_t history) {
    enum { MIN_CHAIN = 256 };
    size_t begin = MIN(history, (size_t)(segment.begin - segment.plane)),
           size = (size_t)(segment.end - segment.begin);
    const uint8_t *data = segment.begin - begin;
    find_candidates(matcher, data, begin + size, hashed);
    size_t count = size >= CHAINS * MIN_CHAIN ? CHAINS : 1;
    Chain chains[CHAINS];
    Token *firsts[CHAINS], *lasts[CHAINS];
    for (size_t n = 0; n < count; n++) {
        firsts[n] = matcher->tokens + size * n / count + CHAIN_STAGGER * n;
        chains[n] = (Chain){n, begin + size * n / count, begin + size * (n + 1) / count, firsts[n]};
    }
    if (!begin) *chains[0].next++ = data[chains[0].at++];
    UNROLLED
    for (int left = CHAINS; left > 0; left--) {
        if ((size_t)left > count) continue;
        Chain *chain = &chains[run_chains(data, matcher->candidates, chains, left)];
        finish_chain(data, chain);
        lasts[chain->number] = chain->next;
        *chain = chains[left - 1];
    }
    Token *next = matcher->tokens;
    for (size_t n = 0; n < count; n++) {
        size_t found = (size_t)(lasts[n] - firsts[n]);
        add_distance_symbols(firsts[n], found);
        memmove(next, firsts[n], found * sizeof(Token));
        next += found;
    }
    return (size_t)(next - matcher->tokens);
}
DISPATCHED(size_t, search_segment, (Matcher * matcher, Segment segment, unsigned hashed, size_t history),
           (matcher, segment, hashed, history))

size_t find_matches(Matcher *matcher, Segment segment, unsigned hashed, size_t history) {
    return search_segment(matcher, segment, hashed, history);
}

size_t find_run(Matcher *matcher, Segment segment) {
    Token *next = matcher->tokens;
    size_t left = (size_t)(segment.end - segment.begin) - 1;
    *next++ = *segment.begin;
    for (; left >= 3; left -= MIN(left, MAX_MATCH)) *next++ = match_token(MIN(left, MAX_MATCH), 1);
    for (; left; left--) *next++ = *segment.begin;
    add_distance_symbols(matcher->tokens, (size_t)(next - matcher->tokens));
    return (size_t)(next - matcher->tokens);
}

/* Long repeats ------------------------------------------------------------------------------------------- */

INLINE size_t hash_word(const uint8_t *at, unsigned bits) {
    return load64(at) * 0x9E3779B97F4A7C15 >> (64 - bits);
}

INLINE Token *add_literals(Token *restrict next, const uint8_t *restrict from, const uint8_t *to) {
    size_t count = (size_t)(to - from);
    for (size_t n = 0; n < count; n++) next[n] = literal_token(from[n]);
    return next + count;
}

/* Positions are entered at one step and looked up at another that shares no factor with it. So every repeat
 * of their product and a word is met, whatever its distance, and is then followed in both directions. */
INLINE size_t search_sparsely_body(Matcher *matcher, Segment segment) {
    enum { ENTER_STEP = 5, LOOKUP_STEP = 4, AHEAD = 64 };
    uint16_t *table = matcher->table;
    memset(table, 0, sizeof matcher->table);
    const uint8_t *data = segment.begin - MIN(WINDOW, segment.begin - segment.plane);
    size_t end = (size_t)(segment.end - data), done = (size_t)(segment.begin - data), entered = 0;
    Token *next = matcher->tokens;
    for (size_t at = MAX(done, 1); at + WORD <= end;) {
        /* Entering in bursts keeps this loop's branch predictable. Closer repeats are met a little later. */
        for (; entered + WORD <= at; entered += ENTER_STEP)
            table[hash_word(data + entered, HASH_BITS)] = (uint16_t)entered;
        size_t distance = 0, stop = MIN(at + AHEAD, end - WORD + 1);
        for (; at < stop; at += LOOKUP_STEP) {
            uint64_t word = load64(data + at);
            size_t candidate = (at - 1 - table[hash_word(data + at, HASH_BITS)]) % WINDOW + 1;
            if (LIKELY(word != load64(data + at - 1) && word != load64(data + at - candidate))) continue;
            distance = word == load64(data + at - 1) ? 1 : candidate;
            break;
        }
        if (!distance) continue;
        while (at > MAX(done, distance) && data[at - 1] == data[at - 1 - distance]) at--;
        next = add_literals(next, data + done, data + at);
        Token *first = next;
        size_t left = common_length(data + at, data + at - distance, end - at);
        for (; left >= 3; left -= MIN(left, MAX_MATCH)) {
            *next++ = match_token(MIN(left, MAX_MATCH), distance);
            at += MIN(left, MAX_MATCH);
        }
        add_distance_symbols(first, (size_t)(next - first));
        done = at;
        if (distance == 1) entered = MAX(entered, at - WORD);
    }
    return (size_t)(add_literals(next, data + done, segment.end) - matcher->tokens);
}
DISPATCHED(size_t, search_sparsely, (Matcher * matcher, Segment segment), (matcher, segment))

size_t find_long_matches(Matcher *matcher, Segment segment) { return search_sparsely(matcher, segment); }

/* Every STRIDE-th position is entered, and at each site STRIDE neighbours are looked up. So one of them meets
 * an entered position if the site lies in a long repeat, whatever its distance. */
unsigned share_of_long_repeats(Matcher *matcher, Segment segment, size_t length) {
    enum { STRIDE = 64, SITE_EVERY = 93 * STRIDE, BITS = 12 };
    uint16_t *table = matcher->table;
    memset(table, 0, sizeof(uint16_t) << BITS);
    size_t size = (size_t)(segment.end - segment.begin), entered = 0;
    unsigned sites = 0, found = 0;
    for (size_t site = SITE_EVERY; site + STRIDE + length <= size; site += SITE_EVERY, sites++) {
        for (; entered < site; entered += STRIDE)
            table[hash_word(segment.begin + entered, BITS)] = (uint16_t)(entered / STRIDE);
        for (size_t at = site; at < site + STRIDE; at++) {
            const uint8_t *here = segment.begin + at;
            const uint8_t *there = segment.begin + STRIDE * (size_t)table[hash_word(here, BITS)];
            if (load64(here) == load64(there) && here - there <= WINDOW && !memcmp(here, there, length)) {
                found++;
                break;
            }
        }
    }
    return sites ? 256 * found / sites : 0;
}
