/* Adler-32, which ends a zlib stream, and CRC-32, which a file's index holds for each chunk. */
#include "common.h"

#if HAS_VECTOR_CODE
#include <cpuid.h>
#endif

bool use_vectors = false, use_wide_vectors = false;

void allow_vectors(bool is_allowed, bool is_wide_allowed) {
#if HAS_VECTOR_CODE
    unsigned eax, ebx, ecx, edx;
    bool has_lzcnt = __get_cpuid(0x80000001, &eax, &ebx, &ecx, &edx) && ecx & bit_LZCNT;
    use_vectors = is_allowed && has_lzcnt && __builtin_cpu_supports("avx2") &&
                  __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2") &&
                  __builtin_cpu_supports("pclmul");
    use_wide_vectors = is_wide_allowed && use_vectors && __builtin_cpu_supports("avx512bw") &&
                       __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vbmi") &&
                       __builtin_cpu_supports("avx512vbmi2") && __builtin_cpu_supports("avx512vnni") &&
                       __builtin_cpu_supports("gfni") && __builtin_cpu_supports("vpclmulqdq");
#else
    (void)is_allowed, (void)is_wide_allowed;
#endif
}

/* Adler-32 ----------------------------------------------------------------------------------------------- */

enum {
    ADLER_MODULUS = 65521,
    ROW = 64,             /* Bytes that are summed side by side. */
    ADLER_SPAN = 16 << 10 /* Bytes after which the sums are reduced, well before any of 32 bits overflows. */
};

/* The sum of some bytes, and their sum weighted by `size`, `size` - 1, ... 1. */
typedef struct {
    uint64_t plain, weighted;
} Sums;

/* By columns, in a form that compilers vectorize for any processor. */
static Sums sum_rows_plain(const uint8_t *data, size_t size) {
    uint16_t columns[ROW] = {0}; /* A span has 256 rows. */
    uint32_t earlier[ROW] = {0};
    for (size_t at = 0; at < size; at += ROW) {
        for (size_t n = 0; n < ROW; n++) {
            earlier[n] += columns[n];
            columns[n] = (uint16_t)(columns[n] + data[at + n]);
        }
    }
    Sums sums = {0, 0};
    for (size_t n = 0; n < ROW; n++) {
        sums.plain += columns[n];
        sums.weighted += (uint64_t)earlier[n] * ROW + (uint64_t)columns[n] * (ROW - n);
    }
    return sums;
}

#if HAS_VECTOR_CODE
static VECTOR_CODE uint64_t add_up(__m256i vector) {
    uint32_t parts[8];
    _mm256_storeu_si256((__m256i *)parts, vector);
    uint64_t total = 0;
    for (int n = 0; n < 8; n++) total += parts[n];
    return total;
}

static VECTOR_CODE Sums sum_rows_vector(const uint8_t *data, size_t size) {
    /* The weights 64 ... 1 less 32, so that four products fit in 16 signed bits. */
    const __m256i left_weights = _mm256_setr_epi8(32, 31, 30, 29, 28, 27, 26, 25, 24, 23, 22, 21, 20, 19, 18,
                                                  17, 16, 15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1);
    const __m256i right_weights = _mm256_sub_epi8(left_weights, _mm256_set1_epi8(32));
    const __m256i zero = _mm256_setzero_si256(), ones = _mm256_set1_epi16(1);
    __m256i plain = zero, earlier = zero, weighted = zero;
    for (size_t at = 0; at < size; at += ROW) {
        __m256i left = _mm256_loadu_si256((const __m256i *)(data + at));
        __m256i right = _mm256_loadu_si256((const __m256i *)(data + at + 32));
        earlier = _mm256_add_epi32(earlier, plain);
        plain = _mm256_add_epi32(plain,
                                 _mm256_add_epi32(_mm256_sad_epu8(left, zero), _mm256_sad_epu8(right, zero)));
        __m256i products = _mm256_add_epi16(_mm256_maddubs_epi16(left, left_weights),
                                            _mm256_maddubs_epi16(right, right_weights));
        weighted = _mm256_add_epi32(weighted, _mm256_madd_epi16(products, ones));
    }
    uint64_t total = add_up(plain);
    uint32_t within_rows = (uint32_t)(add_up(weighted) + 32 * total); /* Negative parts wrap around. */
    return (Sums){total, add_up(earlier) * ROW + within_rows};
}

static WIDE_CODE Sums sum_rows_wide(const uint8_t *data, size_t size) {
    enum { SETS = 4 }; /* So that the products of a row need not wait for those of the last. */
    int8_t weights[ROW];
    for (int n = 0; n < ROW; n++) weights[n] = (int8_t)(ROW - n);
    const __m512i zero = _mm512_setzero_si512(), factors = _mm512_loadu_si512(weights);
    __m512i plain = zero, earlier = zero, weighted[SETS] = {zero, zero, zero, zero};
    for (size_t at = 0; at < size;) {
        UNROLLED
        for (int n = 0; n < SETS; n++, at += ROW) {
            if (at == size) break;
            __m512i row = _mm512_loadu_si512(data + at);
            earlier += plain;
            plain += _mm512_sad_epu8(row, zero);
            weighted[n] = _mm512_dpbusd_epi32(weighted[n], row, factors);
        }
    }
    for (int n = 1; n < SETS; n++) weighted[0] = _mm512_add_epi32(weighted[0], weighted[n]);
    return (Sums){(uint64_t)_mm512_reduce_add_epi64(plain),
                  (uint64_t)_mm512_reduce_add_epi64(earlier) * ROW +
                      (uint32_t)_mm512_reduce_add_epi32(weighted[0])};
}
#else
#define sum_rows_wide sum_rows_plain
#define sum_rows_vector sum_rows_plain
#endif

uint32_t update_adler32(uint32_t adler, const uint8_t *data, size_t size) {
    uint64_t low = adler & 0xFFFF, high = adler >> 16;
    while (size >= ROW) {
        size_t span = MIN(size - size % ROW, ADLER_SPAN);
        Sums sums = (use_wide_vectors ? sum_rows_wide
                     : use_vectors    ? sum_rows_vector
                                      : sum_rows_plain)(data, span);
        high = (high + low * span + sums.weighted) % ADLER_MODULUS;
        low = (low + sums.plain) % ADLER_MODULUS;
        data += span;
        size -= span;
    }
    for (size_t n = 0; n < size; n++) {
        low += data[n];
        high += low;
    }
    return (uint32_t)(high % ADLER_MODULUS << 16 | low % ADLER_MODULUS);
}

/* CRC-32 -------------------------------------------------------------------------------------------------
 *
 * Polynomials are reflected: the top bit is the constant term. */

enum { WIDE_ROW = 4 * ROW };

static uint32_t crc_tables[8][256];   /* Of a byte that is followed by 0 to 7 zeros. */
static uint32_t fold_factors[2];      /* They move the two halves of 16 bytes forward by one ROW. */
static uint32_t wide_fold_factors[2]; /* By one WIDE_ROW. */

static uint32_t times_power_of_x(uint32_t polynomial, unsigned exponent) {
    while (exponent--) polynomial = polynomial >> 1 ^ (polynomial & 1 ? 0xEDB88320 : 0);
    return polynomial;
}

static __attribute__((constructor)) void prepare_crc32(void) {
    for (unsigned zeros = 0; zeros < 8; zeros++)
        for (uint32_t byte = 0; byte < 256; byte++)
            crc_tables[zeros][byte] = times_power_of_x(byte, 8 * (zeros + 1));
    /* A reflected product of 64 and 32 bits comes out multiplied by x^33. */
    fold_factors[0] = times_power_of_x(1u << 31, 8 * ROW + 64 - 33);
    fold_factors[1] = times_power_of_x(1u << 31, 8 * ROW - 33);
    for (int n = 0; n < 2; n++)
        wide_fold_factors[n] = times_power_of_x(fold_factors[n], 8 * (WIDE_ROW - ROW));
}

static uint32_t crc_by_tables(uint32_t state, const uint8_t *data, size_t size) {
    for (; size >= 8; data += 8, size -= 8) {
        uint64_t word = load64(data) ^ state;
        state = 0;
        UNROLLED
        for (int n = 0; n < 8; n++) state ^= crc_tables[7 - n][word >> 8 * n & 0xFF];
    }
    for (size_t n = 0; n < size; n++) state = state >> 8 ^ crc_tables[0][(state ^ data[n]) & 0xFF];
    return state;
}

#if HAS_VECTOR_CODE
/* Fold whole rows onto the last, which then has the remainder of them all. */
static VECTOR_CODE uint32_t crc_by_folding(uint32_t state, const uint8_t *data, size_t size) {
    const __m128i factors = _mm_set_epi64x(fold_factors[1], fold_factors[0]);
    __m128i row[ROW / 16];
    memcpy(row, data, ROW);
    row[0] = _mm_xor_si128(row[0], _mm_cvtsi32_si128((int)state));
    for (size_t at = ROW; at < size; at += ROW) {
        UNROLLED
        for (int n = 0; n < ROW / 16; n++) {
            __m128i moved = _mm_xor_si128(_mm_clmulepi64_si128(row[n], factors, 0x00),
                                          _mm_clmulepi64_si128(row[n], factors, 0x11));
            row[n] = _mm_xor_si128(moved, _mm_loadu_si128((const __m128i *)(data + at) + n));
        }
    }
    uint8_t last[ROW];
    memcpy(last, row, ROW);
    return crc_by_tables(0, last, ROW);
}

static WIDE_CODE uint32_t crc_by_wide_folding(uint32_t state, const uint8_t *data, size_t size) {
    const __m512i factors =
        _mm512_broadcast_i32x4(_mm_set_epi64x(wide_fold_factors[1], wide_fold_factors[0]));
    __m512i row[WIDE_ROW / 64];
    memcpy(row, data, WIDE_ROW);
    row[0] ^= _mm512_maskz_set1_epi32(1, (int)state);
    for (size_t at = WIDE_ROW; at < size; at += WIDE_ROW) {
        UNROLLED
        for (int n = 0; n < WIDE_ROW / 64; n++)
            row[n] = _mm512_clmulepi64_epi128(row[n], factors, 0x00) ^
                     _mm512_clmulepi64_epi128(row[n], factors, 0x11) ^ _mm512_loadu_si512(data + at + 64 * n);
    }
    uint8_t last[WIDE_ROW];
    memcpy(last, row, WIDE_ROW);
    return crc_by_folding(0, last, WIDE_ROW);
}
#else
#define crc_by_folding crc_by_tables
#define crc_by_wide_folding crc_by_tables
#endif

uint32_t update_crc32(uint32_t crc, const uint8_t *data, size_t size) {
    size_t wide = use_wide_vectors ? size - size % WIDE_ROW : 0, folded = use_vectors ? size - size % ROW : 0;
    uint32_t state = wide ? crc_by_wide_folding(~crc, data, wide) : ~crc;
    if (folded > wide) state = crc_by_folding(state, data + wide, folded - wide);
    return ~crc_by_tables(state, data + folded, size - folded);
}
