/* What all of the kernel shares: unaligned access, the choice of instructions, and the checksums. */
#ifndef H5DIST_COMMON_H
#define H5DIST_COMMON_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define UNROLLED _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

/* Whether to run the code that is compiled for AVX2, BMI2 and carry-less multiplication. */
extern bool use_vectors;
/* Whether to run that for AVX-512 too, as Ice Lake and Zen 4 have it. Never without `use_vectors`. */
extern bool use_wide_vectors;

/* DISPATCHED(type, name, (parameters), (arguments)) defines `name` from the inline function `name_body`,
 * compiled once for any processor and once for those with vectors. */
#if defined(__x86_64__)
#define HAS_VECTOR_CODE 1
#define VECTOR_CODE __attribute__((target("avx2,bmi,bmi2,lzcnt,pclmul")))
#define WIDE_CODE                                                                                            \
    __attribute__((target("avx2,bmi,bmi2,lzcnt,pclmul,avx512bw,avx512vl,avx512vbmi,avx512vbmi2,"             \
                          "avx512vnni,gfni,vpclmulqdq")))
#else
#define HAS_VECTOR_CODE 0
#define VECTOR_CODE
#endif
#define DISPATCHED(type, name, parameters, arguments)                                                        \
    static __attribute__((noinline)) type name##_plain parameters { return name##_body arguments; }          \
    static __attribute__((noinline)) VECTOR_CODE type name##_vector parameters {                             \
        return name##_body arguments;                                                                        \
    }                                                                                                        \
    static type name parameters {                                                                            \
        return HAS_VECTOR_CODE && use_vectors ? name##_vector arguments : name##_plain arguments;            \
    }

#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
#define LITTLE(bits, value) (value)
#else
#define LITTLE(bits, value) __builtin_bswap##bits(value)
#endif

/* Numbers in memory are little-endian on every processor, as deflate has them. */
INLINE uint64_t load64(const uint8_t *from) {
    uint64_t value;
    memcpy(&value, from, sizeof value);
    return LITTLE(64, value);
}

INLINE uint32_t load32(const uint8_t *from) {
    uint32_t value;
    memcpy(&value, from, sizeof value);
    return LITTLE(32, value);
}

INLINE void store64(uint8_t *to, uint64_t value) {
    value = LITTLE(64, value);
    memcpy(to, &value, sizeof value);
}

INLINE void store16(uint8_t *to, uint16_t value) {
    value = LITTLE(16, value);
    memcpy(to, &value, sizeof value);
}

INLINE uint64_t low_bits(uint64_t value, unsigned count) { return value & (((uint64_t)1 << count) - 1); }

#if HAS_VECTOR_CODE
#include <immintrin.h>

/* AVX-512 can look up 64 bytes at once in a table of 256, which AVX2 cannot. */
INLINE WIDE_CODE __m512i look_up_bytes(const uint8_t *table, __m512i bytes) {
    __m512i low = _mm512_permutex2var_epi8(_mm512_loadu_si512(table), bytes, _mm512_loadu_si512(table + 64));
    __m512i high =
        _mm512_permutex2var_epi8(_mm512_loadu_si512(table + 128), bytes, _mm512_loadu_si512(table + 192));
    return _mm512_mask_blend_epi8(_mm512_movepi8_mask(bytes), low, high);
}
#endif

/* Set `use_vectors` and `use_wide_vectors`, as far as the processor allows. */
void allow_vectors(bool is_allowed, bool is_wide_allowed);

/* Each continues a checksum. Adler-32 starts from 1 and CRC-32 from 0. */
uint32_t update_adler32(uint32_t adler, const uint8_t *data, size_t size);
uint32_t update_crc32(uint32_t crc, const uint8_t *data, size_t size);

#endif
