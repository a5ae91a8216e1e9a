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

/* DISPATCHED(type, name, (parameters), (arguments)) defines `name` from the inline function `name_body`,
 * compiled once for any processor and once for those with vectors. */
#if defined(__x86_64__)
#define HAS_VECTOR_CODE 1
#define VECTOR_CODE __attribute__((target("avx2,bmi,bmi2,lzcnt,pclmul")))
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

bool processor_has_vectors(void);

/* Each continues a checksum. Adler-32 starts from 1 and CRC-32 from 0. */
uint32_t update_adler32(uint32_t adler, const uint8_t *data, size_t size);
uint32_t update_crc32(uint32_t crc, const uint8_t *data, size_t size);

#endif
