/* Each of the 32 words of a vector belongs to one lane. Tables in memory would take a load for each symbol,
 * so codes are decoded by arithmetic, with tables that fit in registers. */
#include "lanes.h"

uint8_t every_byte[];

static __attribute__((constructor)) void prepare_literals(void) {
    for (unsigned byte = 0; byte < 256; byte++) every_byte[byte] = (uint8_t)byte;
}

#if HAS_VECTOR_CODE
typedef __m512i Words;

INLINE WIDE_CODE Words all_words(unsigned value) { return _mm512_set1_epi16((short)value); }

/* Codes -------------------------------------------------------------------------------------------------- */

enum { INDEX_BITS = 7 };

/* Among the codes of one length, literals come first. So literals, and the other symbols, each have ranks of
 * their own that follow from a code's value. Tables of 32 words are indexed by length, or by the rank of
 * another symbol. */
typedef struct {
    _Alignas(64) uint8_t lengths[1 << INDEX_BITS]; /* By the next bits; INDEX_BITS + 1 for any longer code. */
    uint8_t literals[256];                         /* By rank. */
    uint16_t first_other[32];                      /* The lowest code that is no literal. */
    uint16_t literal_offsets[32], other_offsets[32]; /* From a code less `first_other` to its rank. */
    uint16_t bases[32], extra_bits[32];              /* The base is 0 for the end of the block. */
    uint16_t last_shorter[LITLEN_BITS + 1];          /* The highest 16 bits that start with a shorter code. */
} WideCode;

/* False unless the code is complete, and has at most `most_bits`. */
static bool widen_code(WideCode *wide, const Code *code, bool is_litlen, unsigned most_bits) {
    if (code->longest > most_bits || code->first_rank[MAX_CODE_BITS + 1] < 2) return false;
    memset(wide, 0, sizeof *wide);
    memset(wide->lengths, INDEX_BITS + 1, sizeof wide->lengths);
    unsigned literals = 0, others = 0;
    for (unsigned bits = 1; bits <= most_bits; bits++) {
        unsigned earlier_literals = literals;
        wide->other_offsets[bits] = (uint16_t)others;
        for (unsigned rank = code->first_rank[bits]; rank < code->first_rank[bits + 1]; rank++) {
            unsigned symbol = code->symbols[rank];
            for (unsigned at = code->codes[rank]; bits <= INDEX_BITS && at < 1 << INDEX_BITS; at += 1 << bits)
                wide->lengths[at] = (uint8_t)bits;
            if (!is_litlen) {
                wide->bases[others] = (uint16_t)distance_base(symbol);
                wide->extra_bits[others++] = (uint16_t)distance_extra_bits(symbol);
            } else if (symbol > END_OF_BLOCK) {
                wide->bases[others] = LENGTH_BASES[symbol - FIRST_LENGTH];
                wide->extra_bits[others++] = LENGTH_EXTRA_BITS[symbol - FIRST_LENGTH];
            } else if (symbol == END_OF_BLOCK) {
                others++;
            } else {
                wide->literals[literals++] = (uint8_t)symbol;
            }
        }
        wide->first_other[bits] = (uint16_t)(code->first_code[bits] + literals - earlier_literals);
        wide->literal_offsets[bits] = (uint16_t)literals;
        wide->last_shorter[bits] = (uint16_t)(((unsigned)code->first_code[bits] << (16 - bits)) - 1);
    }
    return true;
}

INLINE WIDE_CODE Words look_up_words(const uint16_t *table, Words indexes) {
    return _mm512_permutexvar_epi16(indexes, _mm512_load_si512(table));
}

typedef struct {
    Words length;
    Words place; /* The code less `first_other`, so negative for a literal. */
} Found;

/* The code at the start of each word. */
INLINE WIDE_CODE Found find_codes(const WideCode *code, Words input, const unsigned most_bits) {
    const __m512i mirror = _mm512_set1_epi64((long long)0x8040201008040201);
    Words reversed = _mm512_gf2p8affine_epi64_epi8(_mm512_shldi_epi16(input, input, 8), mirror, 0);
    Words length = _mm512_maskz_permutex2var_epi8(0x5555555555555555, _mm512_load_si512(code->lengths), input,
                                                  _mm512_load_si512(code->lengths + 64));
    UNROLLED
    for (unsigned bits = INDEX_BITS + 2; bits <= most_bits; bits++)
        length = _mm512_mask_mov_epi16(
            length, _mm512_cmpgt_epu16_mask(reversed, all_words(code->last_shorter[bits])), all_words(bits));
    Words value = _mm512_shldv_epi16(_mm512_setzero_si512(), reversed, length);
    return (Found){length, _mm512_sub_epi16(value, look_up_words(code->first_other, length))};
}

INLINE WIDE_CODE Words rank_of(const uint16_t *offsets, Found found) {
    return _mm512_add_epi16(found.place, look_up_words(offsets, found.length));
}

/* Input and output --------------------------------------------------------------------------------------- */

enum { HELD_BITS = 48, PARTS = 4 };

/* Element e of part k belongs to lane 4 e + k, so that no bits need leave their 64 to become words. */
typedef struct {
    const uint8_t *in;
    __m512i last_load; /* No load starts later, whatever the hint says. */
    __m512i positions[PARTS], held[PARTS];
} Input;

/* The next HELD_BITS of each lane. */
typedef struct {
    Words low, middle, high;
    Words consumed;
} Window;

/* At least 57 bits. */
INLINE WIDE_CODE __m512i load_bits(const Input *input, __m512i positions, unsigned skipped_bytes) {
    __m512i bytes = _mm512_srli_epi64(positions, 3) + _mm512_set1_epi64(skipped_bytes);
    __m512i loaded = _mm512_i64gather_epi64(_mm512_min_epu64(bytes, input->last_load), input->in, 1);
    return _mm512_srlv_epi64(loaded, positions & _mm512_set1_epi64(7));
}

/* The stream has over eight bytes, since it has a hint. */
INLINE WIDE_CODE void start_input(Input *input, const Stream *stream, const Hint *hint) {
    input->in = stream->in;
    input->last_load = _mm512_set1_epi64((long long)stream->in_size - 8);
    UNROLLED
    for (int k = 0; k < PARTS; k++) {
        uint64_t starts[8];
        for (int e = 0; e < 8; e++) starts[e] = hint->starts[PARTS * e + k];
        input->positions[k] = _mm512_loadu_si512(starts);
        input->held[k] = load_bits(input, input->positions[k], 0);
    }
}

INLINE WIDE_CODE Window open_window(const Input *input) {
    const __m512i *held = input->held;
    __m512i even_low = _mm512_mask_shuffle_epi32(held[0], 0xAAAA, held[2], _MM_PERM_CDAB);
    __m512i odd_low = _mm512_mask_shuffle_epi32(held[1], 0xAAAA, held[3], _MM_PERM_CDAB);
    __m512i even_high = _mm512_mask_shuffle_epi32(held[2], 0x5555, held[0], _MM_PERM_CDAB);
    __m512i odd_high = _mm512_mask_shuffle_epi32(held[3], 0x5555, held[1], _MM_PERM_CDAB);
    return (Window){_mm512_mask_mov_epi16(even_low, 0xAAAAAAAA, _mm512_slli_epi32(odd_low, 16)),
                    _mm512_mask_mov_epi16(odd_low, 0x55555555, _mm512_srli_epi32(even_low, 16)),
                    _mm512_mask_mov_epi16(even_high, 0xAAAAAAAA, _mm512_slli_epi32(odd_high, 16)),
                    _mm512_setzero_si512()};
}

/* Under 16 bits. */
INLINE WIDE_CODE void consume(Window *window, Words bits) {
    window->low = _mm512_shrdv_epi16(window->low, window->middle, bits);
    window->middle = _mm512_shrdv_epi16(window->middle, window->high, bits);
    window->high = _mm512_srlv_epi16(window->high, bits);
    window->consumed = _mm512_add_epi16(window->consumed, bits);
}

INLINE WIDE_CODE Words take(Window *window, Words bits) {
    Words value = _mm512_andnot_si512(_mm512_sllv_epi16(all_words(0xFFFF), bits), window->low);
    consume(window, bits);
    return value;
}

/* Under HELD_BITS must have been consumed. The loads do not depend on how many, so they need not wait. */
INLINE WIDE_CODE void close_window(Input *input, const Window *window) {
    UNROLLED
    for (int k = 0; k < PARTS; k++) {
        __m512i ahead = load_bits(input, input->positions[k], HELD_BITS / 8);
        __m512i consumed = _mm512_srli_epi64(window->consumed, 16 * k) & _mm512_set1_epi64(0xFFFF);
        input->held[k] = _mm512_shrdv_epi64(_mm512_slli_epi64(input->held[k], 64 - HELD_BITS), ahead,
                                            consumed + _mm512_set1_epi64(64 - HELD_BITS));
        input->positions[k] += consumed;
    }
}

/* Where the last lane ends, or 0 unless the lanes join up and every load was from where it was meant to be.
 */
INLINE WIDE_CODE uint64_t finish_input(const Input *input, const Stream *stream, const Hint *hint) {
    uint64_t ends[PARTS][8];
    UNROLLED
    for (int k = 0; k < PARTS; k++) _mm512_storeu_si512(ends[k], input->positions[k]);
    for (int lane = 0; lane < MANY_LANES - 1; lane++)
        if (ends[lane % PARTS][lane / PARTS] != hint->starts[lane + 1]) return 0;
    uint64_t end = ends[PARTS - 1][7];
    return (end + HELD_BITS) / 8 + 8 <= stream->in_size ? end : 0;
}

/* Store each lane's word of eight rows. Lanes are `stride` bytes apart. */
INLINE WIDE_CODE void store_rows(uint8_t *out, size_t stride, const Words *rows) {
    __m512i twos[8], fours[8];
    UNROLLED
    for (int n = 0; n < 4; n++) {
        twos[n] = _mm512_unpacklo_epi16(rows[2 * n], rows[2 * n + 1]);
        twos[n + 4] = _mm512_unpackhi_epi16(rows[2 * n], rows[2 * n + 1]);
    }
    UNROLLED
    for (int n = 0; n < 4; n++) {
        fours[n / 2 * 4 + n % 2] = _mm512_unpacklo_epi32(twos[2 * n], twos[2 * n + 1]);
        fours[n / 2 * 4 + n % 2 + 2] = _mm512_unpackhi_epi32(twos[2 * n], twos[2 * n + 1]);
    }
    UNROLLED
    for (int n = 0; n < 8; n++, out += stride) {
        __m512i eights = n % 2 ? _mm512_unpackhi_epi64(fours[n - 1], fours[n])
                               : _mm512_unpacklo_epi64(fours[n], fours[n + 1]);
        _mm_storeu_si128((__m128i *)out, _mm512_castsi512_si128(eights));
        _mm_storeu_si128((__m128i *)(out + 8 * stride), _mm512_extracti32x4_epi32(eights, 1));
        _mm_storeu_si128((__m128i *)(out + 16 * stride), _mm512_extracti32x4_epi32(eights, 2));
        _mm_storeu_si128((__m128i *)(out + 24 * stride), _mm512_extracti32x4_epi32(eights, 3));
    }
}

/* Decoding ----------------------------------------------------------------------------------------------- */

WIDE_CODE uint64_t decode_wide_literals(const Code *litlens, const Stream *stream, const Hint *hint) {
    WideCode code;
    if (!widen_code(&code, litlens, true, LITLEN_BITS)) return 0;
    Input input;
    start_input(&input, stream, hint);
    Words all_places = all_words(0xFFFF); /* Negative as long as all symbols are literals. */
    for (size_t done = 0; done < hint->symbols; done += LANE_STEP) {
        Words rows[8];
        for (int row = 0; row < 8; row += 2) {
            Window window = open_window(&input);
            Words ranks[4];
            UNROLLED
            for (int n = 0; n < 4; n++) {
                Found found = find_codes(&code, window.low, LITLEN_BITS);
                consume(&window, found.length);
                ranks[n] = rank_of(code.literal_offsets, found);
                all_places &= found.place;
            }
            close_window(&input, &window);
            UNROLLED
            for (int n = 0; n < 2; n++)
                rows[row + n] =
                    look_up_bytes(code.literals, ranks[2 * n] | _mm512_slli_epi16(ranks[2 * n + 1], 8));
        }
        store_rows(stream->out + done, hint->symbols, rows);
    }
    return _mm512_movepi16_mask(all_places) == UINT32_MAX ? finish_input(&input, stream, hint) : 0;
}

WIDE_CODE uint64_t decode_wide_tokens(const Code *litlens, const Code *distances, const Stream *stream,
                                      const Hint *hint, Token *tokens) {
    WideCode heads, tails;
    if (!widen_code(&heads, litlens, true, LITLEN_BITS) ||
        !widen_code(&tails, distances, false, DISTANCE_BITS))
        return 0;
    Input input;
    start_input(&input, stream, hint);
    Words least_length = all_words(MAX_MATCH); /* 0 once a lane has met the end of the block. */
    for (size_t done = 0; done < hint->symbols; done += 4) {
        Words rows[8];
        for (int row = 0; row < 8; row += 2) {
            Window window = open_window(&input);
            Found head = find_codes(&heads, window.low, LITLEN_BITS);
            consume(&window, head.length);
            __mmask32 is_match = _mm512_cmpge_epi16_mask(head.place, _mm512_setzero_si512());
            Words rank = rank_of(heads.other_offsets, head);
            Words extra =
                take(&window, _mm512_maskz_mov_epi16(is_match, look_up_words(heads.extra_bits, rank)));
            Words literal =
                look_up_bytes(heads.literals, rank_of(heads.literal_offsets, head)) & all_words(0xFF);
            rows[row] = _mm512_mask_add_epi16(literal, is_match, look_up_words(heads.bases, rank), extra);
            least_length = _mm512_mask_min_epu16(least_length, is_match, least_length, rows[row]);

            Found tail = find_codes(&tails, window.low, DISTANCE_BITS);
            consume(&window, _mm512_maskz_mov_epi16(is_match, tail.length));
            rank = rank_of(tails.other_offsets, tail);
            extra = take(&window, _mm512_maskz_mov_epi16(is_match, look_up_words(tails.extra_bits, rank)));
            rows[row + 1] = _mm512_maskz_add_epi16(is_match, look_up_words(tails.bases, rank), extra);
            close_window(&input, &window);
        }
        store_rows((uint8_t *)(tokens + done), hint->symbols * sizeof(Token), rows);
    }
    return _mm512_testn_epi16_mask(least_length, least_length) ? 0 : finish_input(&input, stream, hint);
}

/* Carrying out tokens ------------------------------------------------------------------------------------ */

enum { GROUP = 16, COPY = 32 };

_Static_assert(sizeof every_byte >= 256 + COPY, "the copy of a literal stays within the table");

/* Row n repeats the first n + 1 bytes, as a match does that overlaps its source. */
static _Alignas(COPY) uint8_t periods[COPY][COPY];

static __attribute__((constructor)) void prepare_periods(void) {
    for (unsigned row = 0; row < COPY; row++)
        for (unsigned n = 0; n < COPY; n++) periods[row][n] = (uint8_t)(n % (row + 1));
}

INLINE WIDE_CODE __m512i running_sums(__m512i values) {
    const __m512i zero = _mm512_setzero_si512();
    values = _mm512_add_epi32(values, _mm512_alignr_epi32(values, zero, 15));
    values = _mm512_add_epi32(values, _mm512_alignr_epi32(values, zero, 14));
    values = _mm512_add_epi32(values, _mm512_alignr_epi32(values, zero, 12));
    return _mm512_add_epi32(values, _mm512_alignr_epi32(values, zero, 8));
}

/* The rest of a match whose first COPY bytes are `first`, and have been stored. */
INLINE WIDE_CODE void finish_match(uint8_t *out, __m256i first, Token token) {
    if (token.distance < COPY) {
        size_t step = COPY - 1u - periods[token.distance - 1][COPY - 1]; /* Whole periods. */
        for (size_t at = step; at < token.value; at += step)
            _mm256_storeu_si256((__m256i *)(out + at), first);
    } else {
        for (size_t at = COPY; at < token.value; at += COPY)
            _mm256_storeu_si256((__m256i *)(out + at),
                                _mm256_loadu_si256((__m256i *)(out + at - token.distance)));
    }
}

/* Vectors check a group of tokens and find their places. Then each is one copy, without a branch unless it is
 * long. */
WIDE_CODE size_t run_wide_tokens(Stream *stream, const Token *tokens, size_t count) {
    const __m512i one = _mm512_set1_epi32(1);
    const uint8_t *begin = stream->begin, *end = stream->end;
    uint8_t *out = stream->out;
    size_t done = 0;
    for (; done + GROUP <= count && end - out >= GROUP * MAX_MATCH + COPY; done += GROUP) {
        __m512i group = _mm512_loadu_si512(tokens + done);
        __m512i values = group & _mm512_set1_epi32(0xFFFF), distances = _mm512_srli_epi32(group, 16);
        __mmask16 is_match = _mm512_test_epi32_mask(distances, distances);
        if (!is_match) {
            _mm_storeu_si128((__m128i *)out, _mm512_cvtepi32_epi8(values));
            out += GROUP;
            continue;
        }
        __m512i lengths = _mm512_mask_mov_epi32(one, is_match, values), ends = running_sums(lengths);
        __m512i starts = _mm512_sub_epi32(ends, lengths), sources = _mm512_sub_epi32(starts, distances);
        if (_mm512_cmplt_epi32_mask(sources, _mm512_set1_epi32(-(int)MIN(out - begin, WINDOW)))) break;
        sources = _mm512_mask_mov_epi32(values, is_match, sources);

        _Alignas(64) const uint8_t *from[GROUP];
        _Alignas(64) uint32_t to[GROUP], period[GROUP];
        UNROLLED
        for (int half = 0; half < 2; half++) {
            __m512i bases = _mm512_mask_set1_epi64(_mm512_set1_epi64((long long)every_byte),
                                                   (__mmask8)(is_match >> 8 * half), (long long)out);
            __m256i offsets = half ? _mm512_extracti64x4_epi64(sources, 1) : _mm512_castsi512_si256(sources);
            _mm512_store_si512(from + 8 * half, bases + _mm512_cvtepi32_epi64(offsets));
        }
        __m512i rows = _mm512_min_epu32(_mm512_sub_epi32(distances, one), _mm512_set1_epi32(COPY - 1));
        _mm512_store_si512(period, _mm512_slli_epi32(rows, __builtin_ctz(COPY)));
        _mm512_store_si512(to, starts);
        unsigned is_long = _mm512_cmpgt_epu32_mask(lengths, _mm512_set1_epi32(COPY));
        __asm__("" : "+m"(from), "+m"(to), "+m"(period)); /* Loading them is cheaper than extracting them. */
        UNROLLED
        for (int n = 0; n < GROUP; n++) {
            __m256i order = _mm256_load_si256((const __m256i *)((const uint8_t *)periods + period[n]));
            __m256i bytes = _mm256_permutexvar_epi8(order, _mm256_loadu_si256((const __m256i *)from[n]));
            _mm256_storeu_si256((__m256i *)(out + to[n]), bytes);
            if (UNLIKELY(is_long >> n & 1)) finish_match(out + to[n], bytes, tokens[done + n]);
        }
        out += (uint32_t)_mm_extract_epi32(_mm512_extracti32x4_epi32(ends, 3), 3);
    }
    stream->out = out;
    return done;
}
#endif
