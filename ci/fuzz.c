/* The libFuzzer target of `ci/fuzz`: our decoder must agree with zlib on every input, with each set of
 * instructions.
 *
 * Random changes would seldom make a valid hint, so some mutations code their input, which tests the coder
 * too.
 */
#include <stdlib.h>
#include <zlib.h>

#include "deflate.h"
#include "inflate.h"

#define REQUIRE(condition) ((condition) ? (void)0 : abort())

enum { MOST = 1 << 17 }; /* Bytes of output. */

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t max_size);

static uint8_t expected[MOST];

typedef struct {
    bool is_valid;
    size_t consumed, size;
} Verdict;

/* With negative `window_bits`, of a stream without header and checksum. */
static Verdict ask_zlib(const uint8_t *data, size_t size, int window_bits) {
    static z_stream stream;
    REQUIRE((stream.state ? inflateReset2(&stream, window_bits) : inflateInit2(&stream, window_bits)) ==
            Z_OK);
    stream.next_in = (uint8_t *)data;
    stream.avail_in = (uInt)size;
    stream.next_out = expected;
    stream.avail_out = MOST;
    bool is_valid = inflate(&stream, Z_FINISH) == Z_STREAM_END;
    return (Verdict){is_valid, stream.total_in, stream.total_out};
}

/* The buffer has just this size, so that the sanitizer sees any step beyond it. */
static void check(const uint8_t *data, size_t size, Verdict verdict, size_t capacity, size_t instructions) {
    static Inflater *inflater;
    if (!inflater) inflater = malloc(INFLATER_BYTES);
    allow_vectors(instructions > 0, instructions > 1);
    uint8_t *out = malloc(capacity);
    Inflated found = inflate_stream(inflater, data, size, out, capacity);
    REQUIRE(!found.error == (verdict.is_valid && verdict.size <= capacity));
    REQUIRE(found.error || (found.size == verdict.size && !memcmp(out, expected, found.size)));
    free(out);
}

static void compare(const uint8_t *data, size_t size) {
    Verdict verdict = ask_zlib(data, size, MAX_WBITS);
    size_t capacities[] = {verdict.size, verdict.size / 2, MIN(verdict.size + INFLATE_SLACK, MOST)};
    for (size_t n = 0; n < 3; n++) check(data, size, verdict, capacities[n], (size + n) % 3);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    compare(data, size);
    /* Again with the right checksum, or a wrong result would be refused by both and go unnoticed. */
    Verdict raw = size > 2 ? ask_zlib(data + 2, size - 2, -MAX_WBITS) : (Verdict){0};
    if (raw.is_valid) {
        size_t body = 2 + raw.consumed;
        uint8_t *mended = malloc(body + 4);
        memcpy(mended, data, body);
        uLong adler = adler32(1, expected, (uInt)raw.size);
        for (size_t n = 0; n < 4; n++) mended[body + n] = (uint8_t)(adler >> (24 - 8 * n));
        compare(mended, body + 4);
        free(mended);
    }
    return 0;
}

/* Bytes of a random alphabet and skew, with repeats. */
static size_t invent(uint8_t *data, unsigned *seed) {
    size_t size = 1 + (size_t)rand_r(seed) % (MOST >> rand_r(seed) % 12);
    int alphabet = 1 << rand_r(seed) % 9, skew = 1 + rand_r(seed) % 8, rarity = 1 << rand_r(seed) % 16;
    size_t longest = (size_t)4 << rand_r(seed) % 8, farthest = (size_t)1 << rand_r(seed) % 16;
    for (size_t at = 0; at < size;) {
        if (at && rand_r(seed) % rarity == 0) {
            size_t distance = 1 + (size_t)rand_r(seed) % MIN(at, farthest),
                   length = (size_t)rand_r(seed) % longest;
            for (; length && at < size; length--, at++) data[at] = data[at - distance];
        } else {
            data[at++] = (uint8_t)(rand_r(seed) % alphabet >> rand_r(seed) % skew);
        }
    }
    return size;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed) {
    static uint8_t plain[MOST];
    static Deflater *deflater;
    if (rand_r(&seed) % 32) return LLVMFuzzerMutate(data, size, max_size);
    if (!deflater) deflater = malloc(DEFLATER_BYTES);
    size_t plain_size = size > 2 && rand_r(&seed) % 2 ? ask_zlib(data + 2, size - 2, -MAX_WBITS).size : 0;
    memcpy(plain, expected, plain_size);
    plain_size = plain_size ? LLVMFuzzerMutate(plain, plain_size, MOST) : invent(plain, &seed);

    uLongf coded_size = deflate_room(plain_size);
    uint8_t *input = memcpy(malloc(plain_size), plain, plain_size), *coded = malloc(coded_size);
    if (rand_r(&seed) % 4)
        coded_size = deflate_stream(deflater, input, plain_size, 1 + rand_r(&seed) % 2, coded);
    else REQUIRE(compress2(coded, &coded_size, input, plain_size, rand_r(&seed) % 7) == Z_OK);
    Verdict verdict = ask_zlib(coded, coded_size, MAX_WBITS);
    REQUIRE(verdict.is_valid && verdict.size == plain_size && !memcmp(expected, plain, plain_size));
    size = MIN(coded_size, max_size);
    memcpy(data, coded, size);
    free(input);
    free(coded);
    return size;
}
