/* Choosing how to code each segment of each byte plane.
 *
 * The low bytes of floats are noise, and are stored. Those of counts shrink but have no repeats worth
 * finding, and become literals alone. Rounded, smooth or sparse values get matches, and a constant plane is
 * one long run. Samples decide, since trying every way would take most of the time.
 */
#include "deflate.h"

#include "blocks.h"

enum {
    MIN_PLANE = 1 << 10,    /* Smaller planes are coded together, since each block has a header. */
    MIN_SAMPLED = 32 << 10, /* A smaller segment is counted and searched whole. */
    SAMPLE_RUN = 32,        /* Neighbouring bytes that are counted together. */
    BIT = 256,              /* Rates are in 256ths of a bit for each byte. */
    STORED_RATE = 8 * BIT * 985 / 1000, /* Saving less than this does not repay decoding. */
};

struct Deflater {
    union {
        Matcher matcher;
        PairCodes pairs;
    };
};
const size_t DEFLATER_BYTES = sizeof(Deflater);

/* A segment's coding is discarded if it is larger than the segment, but none takes 12 bits for each byte. */
size_t deflate_room(size_t size) { return size + size / 128 + MIN(size, MAX_SEGMENT) / 2 + 2048; }

INLINE size_t size_of(Segment segment) { return (size_t)(segment.end - segment.begin); }

/* Counting bytes ----------------------------------------------------------------------------------------- */

/* Count a run of bytes in every `step`, and return how many that was. */
static size_t count_bytes(Counts *counts, Segment segment, size_t step) {
    uint32_t sets[4][256] = {{0}}; /* So that equal neighbours do not wait for each other. */
    size_t at = 0, counted = 0, size = size_of(segment);
    for (; at + SAMPLE_RUN <= size; at += step, counted += SAMPLE_RUN) UNROLLED
    for (size_t n = 0; n < SAMPLE_RUN; n++) sets[n % 4][segment.begin[at + n]]++;
    for (; at < size; at++, counted++) sets[0][segment.begin[at]]++;
    memset(counts, 0, sizeof *counts);
    for (size_t n = 0; n < 256; n++) counts->litlens[n] = sets[0][n] + sets[1][n] + sets[2][n] + sets[3][n];
    return counted;
}

static void mark_bytes_plain(bool *occurs, const uint8_t *data, size_t size) {
    UNROLLED
    for (size_t n = 0; n < size; n++) occurs[data[n]] = true;
}

#if HAS_VECTOR_CODE
/* It tests 32 bytes at a time against a bitmap of those that are marked already. */
static VECTOR_CODE void mark_bytes_vector(bool *occurs, const uint8_t *data, size_t size) {
    uint8_t bitmap[2][16] = {{0}}; /* By the top bit and the low four; the other three choose the bit. */
    for (unsigned byte = 0; byte < 256; byte++)
        bitmap[byte / 128][byte % 16] |= (uint8_t)(occurs[byte] << byte / 16 % 8);
    const __m256i powers = _mm256_set1_epi64x((long long)0x8040201008040201), top = _mm256_set1_epi8(-128);
    size_t at = 0;
    for (; at + 32 <= size; at += 32) {
        __m256i low = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)bitmap[0]));
        __m256i high = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)bitmap[1]));
        __m256i bytes = _mm256_loadu_si256((const __m256i *)(data + at));
        __m256i rows = _mm256_or_si256(_mm256_shuffle_epi8(low, bytes),
                                       _mm256_shuffle_epi8(high, _mm256_xor_si256(bytes, top)));
        __m256i bits =
            _mm256_shuffle_epi8(powers, _mm256_and_si256(_mm256_srli_epi16(bytes, 4), _mm256_set1_epi8(7)));
        if (LIKELY(_mm256_testc_si256(rows, bits))) continue;
        for (size_t n = at; n < at + 32; n++) {
            occurs[data[n]] = true;
            bitmap[data[n] / 128][data[n] % 16] |= (uint8_t)(1 << data[n] / 16 % 8);
        }
    }
    mark_bytes_plain(occurs, data + at, size - at);
}
#else
#define mark_bytes_vector mark_bytes_plain
#endif

/* Counts that are good enough for a code: scaled up from a sample, and 1 for the bytes that it missed. */
static void count_roughly(Counts *counts, Segment segment) {
    enum { SCALE = 16 };
    bool occurs[256];
    count_bytes(counts, segment, SCALE * SAMPLE_RUN - 13);
    for (size_t n = 0; n < 256; n++) occurs[n] = counts->litlens[n];
    (use_vectors ? mark_bytes_vector : mark_bytes_plain)(occurs, segment.begin, size_of(segment));
    for (size_t n = 0; n < 256; n++) counts->litlens[n] = SCALE * counts->litlens[n] + occurs[n];
}

/* Choosing ----------------------------------------------------------------------------------------------- */

/* The cheaper literals are, the longer a match must be to pay. */
static unsigned bytes_to_hash(unsigned rate) { return rate >= 7 * BIT / 2 ? 4 : rate >= 5 * BIT / 2 ? 6 : 8; }

typedef enum { NO_SEARCH, SPARSE_SEARCH, FULL_SEARCH } Search;

enum {
    PROBE_BYTES = 1 << 10,
    PROBE_HISTORY = 3 << 10,
    MOST_PLACES = 3,
    LONG_MATCH = 24, /* About the shortest that the sparse search is sure to find. */
};

/* The bits that a few places of a segment would take with all matches, with the long ones alone, and with
 * none. */
typedef struct {
    uint64_t full, sparse, none;
} Probed;

static Probed probe(Matcher *matcher, Segment segment, unsigned rate, size_t places) {
    Token tokens[MOST_PLACES * PROBE_BYTES], sparse[MOST_PLACES * PROBE_BYTES];
    size_t count = 0, sparse_count = 0;
    Counts counts = {{0}, {0}};
    for (size_t place = 0; place < places; place++) {
        const uint8_t *byte = segment.begin + size_of(segment) * (2 * place + 1) / (2 * places);
        /* A run of fill values says nothing about the data. */
        const uint8_t *last = segment.end - PROBE_BYTES - PROBE_BYTES / 4;
        while (byte <= last && !memcmp(byte, byte + 1, PROBE_BYTES / 4)) byte += PROBE_BYTES / 4;
        Segment part = {segment.plane, byte, byte + PROBE_BYTES};
        size_t found = find_matches(matcher, part, bytes_to_hash(rate), PROBE_HISTORY);
        for (size_t n = 0; n < PROBE_BYTES; n++) counts.litlens[byte[n]]++;
        for (size_t n = 0; n < found; n++) {
            Token token = tokens[count++] = matcher->tokens[n];
            size_t length = token_length(token);
            if (length >= LONG_MATCH) sparse[sparse_count++] = token;
            else
                for (size_t k = 0; k < length; k++) sparse[sparse_count++] = literal_token(byte[k]);
            byte += length;
        }
    }
    Probed probed = {.none = estimate_bits(&counts)};
    if (count == places * PROBE_BYTES) return (Probed){probed.none, probed.none, probed.none};
    count_tokens(&counts, tokens, count);
    probed.full = estimate_bits(&counts);
    count_tokens(&counts, sparse, sparse_count);
    probed.sparse = estimate_bits(&counts);
    return probed;
}

/* The quickest search that, going by samples, loses little. `rate` is that of literals alone, and
 * `plain_rate` that of the segment before if that was found to have no repeats, or else 0. */
static Search choose_search(Matcher *matcher, Segment segment, unsigned rate, unsigned plain_rate) {
    enum { NOISE_RATE = 8 * BIT - BIT / 16, HIGH_RATE = 8 * BIT - BIT / 2 };
    /* The fewer bits a byte takes, the longer are the repeats that chance alone makes. */
    bool has_long_repeats = share_of_long_repeats(matcher, segment, MAX(32, 256 * BIT / rate)) >= 8;
    bool is_like_plain = 32 * MAX(rate, plain_rate) <= 33 * MIN(rate, plain_rate);
    if (is_like_plain && !has_long_repeats) return NO_SEARCH;
    size_t places = rate >= NOISE_RATE && !has_long_repeats ? 1 : MOST_PLACES;
    Probed probed = probe(matcher, segment, rate, places);
    if (!has_long_repeats && probed.full * 100 >= probed.none * (rate >= HIGH_RATE ? 100 : 98))
        return NO_SEARCH;
    uint64_t gain = probed.sparse - MIN(probed.sparse, probed.full);
    /* Among bytes that are nearly noise, a probe's short history shows only a small part of the matches. */
    if (rate >= HIGH_RATE) gain *= 5;
    /* The full search must save a quarter of a bit for each byte, or a quarter of all. */
    if (4 * gain > MIN(probed.sparse, places * PROBE_BYTES)) return FULL_SEARCH;
    return has_long_repeats || probed.sparse * 100 < probed.none * 98 ? SPARSE_SEARCH : NO_SEARCH;
}

static void write_matches(BitWriter *writer, const Token *tokens, size_t count) {
    size_t blocks = (count + MAX_TOKENS - 1) / MAX_TOKENS;
    for (size_t n = 0; n < blocks; n++) {
        size_t first = count * n / blocks, size = count * (n + 1) / blocks - first;
        Counts counts;
        count_tokens(&counts, tokens + first, size);
        write_tokens(writer, &counts, tokens + first, size);
    }
}

/* It updates `plain_rate`, which is as for `choose_search`. */
static void write_segment(Deflater *self, BitWriter *writer, Segment segment, unsigned *plain_rate) {
    enum { HEADER_BYTES = 16 }; /* About the least that a dynamic block's header takes. */
    Matcher *matcher = &self->matcher;
    size_t size = size_of(segment);
    BitWriter start = *writer;
    if (!memcmp(segment.begin, segment.begin + 1, size - 1)) {
        write_matches(writer, matcher->tokens, find_run(matcher, segment));
        return;
    }
    bool is_sampled = size >= MIN_SAMPLED;
    Counts counts;
    size_t counted = count_bytes(&counts, segment, is_sampled ? size / 128 | 1 : SAMPLE_RUN);
    unsigned rate = (unsigned)(estimate_bits(&counts) * BIT / counted);
    size_t stored_bytes = size * STORED_RATE / (8 * BIT),
           literal_bytes = size * rate / (8 * BIT) + HEADER_BYTES;

    Search search = is_sampled       ? choose_search(matcher, segment, rate, *plain_rate)
                    : rate < 7 * BIT ? FULL_SEARCH
                                     : SPARSE_SEARCH;
    /* At least every other segment is probed. */
    *plain_rate = search == NO_SEARCH && !*plain_rate ? rate : 0;
    if (search != NO_SEARCH) {
        size_t count = search == SPARSE_SEARCH ? find_long_matches(matcher, segment)
                                               : find_matches(matcher, segment, bytes_to_hash(rate), WINDOW);
        if (count < size - size / 128) { /* Or too few were found to matter. */
            write_matches(writer, matcher->tokens, count);
            if ((size_t)(writer->next - start.next) < MIN(literal_bytes, stored_bytes)) return;
            *writer = start;
        }
    }
    if (literal_bytes < stored_bytes) {
        if (is_sampled) count_roughly(&counts, segment);
        write_literals(writer, &counts, segment.begin, size, &self->pairs);
        if ((size_t)(writer->next - start.next) < size) return;
        *writer = start;
    }
    write_stored(writer, segment.begin, size);
}

size_t deflate_stream(Deflater *self, const uint8_t *data, size_t size, size_t planes, uint8_t *out) {
    if (size % planes || size / planes < MIN_PLANE) planes = 1;
    uint64_t plane_size = size / planes, segments = (plane_size + MAX_SEGMENT - 1) / MAX_SEGMENT;
    out[0] = 0x78; /* Deflate with a window of 32 KiB, */
    out[1] = 0x01; /* at the fastest level. */
    BitWriter writer = {out + 2, 0, 0};
    uint32_t adler = 1;
    for (const uint8_t *plane = data; plane < data + size; plane += plane_size) {
        unsigned plain_rate = 0;
        for (uint64_t n = 0; n < segments; n++) {
            Segment segment = {plane, plane + plane_size * n / segments,
                               plane + plane_size * (n + 1) / segments};
            adler = update_adler32(adler, segment.begin, size_of(segment));
            write_segment(self, &writer, segment, &plain_rate);
        }
    }
    write_end(&writer);
    for (int shift = 24; shift >= 0; shift -= 8) *writer.next++ = (uint8_t)(adler >> shift);
    return (size_t)(writer.next - out);
}
