#define _FILE_OFFSET_BITS 64
#include "batch.h"

#include <errno.h>
#include <unistd.h>

#include "deflate.h"
#include "inflate.h"

enum {
    READ_BYTES = 256 << 10, /* Neighbours are read together up to this size, which stays in the cache. */
    MAX_GAP = 32 << 10,
    CACHE_LINE = 64,
};

static uint8_t *next_line(uint8_t *address) { return address + -(uintptr_t)address % CACHE_LINE; }

size_t reading_memory(size_t chunk_bytes, size_t largest_stored) {
    return INFLATER_BYTES + CACHE_LINE + chunk_bytes + INFLATE_SLACK + MAX(largest_stored, READ_BYTES);
}

size_t coding_memory(size_t chunk_bytes) { return DEFLATER_BYTES + CACHE_LINE + chunk_bytes; }

/* It returns the bytes read, which are fewer only at the end of the file; or -1. */
static int64_t read_fully(int file, uint8_t *out, int64_t size, int64_t offset) {
    int64_t done = 0;
    while (done < size) {
        ssize_t count = pread(file, out + done, (size_t)(size - done), (off_t)(offset + done));
        if (count < 0 && errno != EINTR) return -1;
        if (!count) break;
        done += MAX(count, 0);
    }
    return done;
}

/* One past the last chunk that is read together with `first`. */
static int64_t end_of_neighbours(StoredChunks chunks, int64_t first) {
    int64_t next = first + 1;
    for (; next < chunks.count; next++) {
        int64_t gap = chunks.offsets[next] - (chunks.offsets[next - 1] + chunks.sizes[next - 1]);
        int64_t span = chunks.offsets[next] + chunks.sizes[next] - chunks.offsets[first];
        if (gap < 0 || gap > MAX_GAP || span > READ_BYTES) break;
    }
    return next;
}

typedef struct {
    const Mapping *mapping;
    bool has_shuffle;
    Inflater *inflater;
    uint8_t *decoded;
} Reader;

/* It returns what is wrong with the chunk, or NULL. */
static const char *decode_chunk(Reader reader, int64_t number, const uint8_t *data, size_t size,
                                int64_t mask) {
    const Mapping *mapping = reader.mapping;
    size_t chunk_bytes = mapping->chunk_items * mapping->itemsize;
    bool is_shuffled = reader.has_shuffle && !(mask & 1) && mapping->itemsize > 1;
    bool is_deflated = !(mask & (reader.has_shuffle ? 2 : 1));
    uint8_t *in_place = NULL;
    if (is_deflated) {
        /* A small chunk gains more from the slack of our own buffer than it loses by a copy. */
        if (!is_shuffled && chunk_bytes > READ_BYTES) in_place = chunk_in_array(mapping, number);
        Inflated found = in_place ? inflate_stream(reader.inflater, data, size, in_place, chunk_bytes)
                                  : inflate_stream(reader.inflater, data, size, reader.decoded,
                                                   chunk_bytes + INFLATE_SLACK);
        if (found.error) return found.error;
        data = reader.decoded;
        size = found.size;
    }
    if (size != chunk_bytes) return "it decodes to the wrong number of bytes";
    if (!in_place) scatter(mapping, number, data, is_shuffled);
    return NULL;
}

Outcome read_chunks(File file, StoredChunks chunks, const Mapping *mapping, bool has_shuffle,
                    uint8_t *memory) {
    Reader reader = {mapping, has_shuffle, (Inflater *)memory, next_line(memory + INFLATER_BYTES)};
    uint8_t *stored = reader.decoded + mapping->chunk_items * mapping->itemsize + INFLATE_SLACK;
    for (int64_t n = 0; n < chunks.count;) {
        int64_t stop = end_of_neighbours(chunks, n), start = chunks.offsets[n];
        int64_t wanted = chunks.offsets[stop - 1] + chunks.sizes[stop - 1] - start;
        int64_t found =
            file.bytes ? MAX(file.size - start, 0) : read_fully(file.descriptor, stored, wanted, start);
        if (found < 0) return (Outcome){.done = n, .error_number = errno};
        for (; n < stop; n++) {
            int64_t at = chunks.offsets[n] - start;
            if (at + chunks.sizes[n] > found)
                return (Outcome){.done = n, .problem = "the file ends within the data"};
            const uint8_t *data = file.bytes ? file.bytes + chunks.offsets[n] : stored + at;
            const char *problem =
                decode_chunk(reader, chunks.numbers[n], data, (size_t)chunks.sizes[n], chunks.masks[n]);
            if (problem) return (Outcome){.done = n, .problem = problem};
        }
    }
    return (Outcome){.done = chunks.count};
}

int64_t code_chunks(const Mapping *mapping, bool has_shuffle, int64_t first, int64_t count, CodedChunk *coded,
                    uint8_t *out, size_t capacity, uint8_t *memory) {
    size_t chunk_bytes = mapping->chunk_items * mapping->itemsize,
           planes = has_shuffle ? mapping->itemsize : 1;
    uint8_t *gathered = next_line(memory + DEFLATER_BYTES);
    int64_t done = 0;
    for (; done < count && capacity >= deflate_room(chunk_bytes); done++) {
        /* Always a copy, so that a thread that changes the array meanwhile cannot mislead the coder. */
        gather(mapping, first + done, gathered, planes > 1);
        size_t size = deflate_stream((Deflater *)memory, gathered, chunk_bytes, planes, out);
        coded[done] = (CodedChunk){(int64_t)size, update_crc32(0, out, size)};
        out += size;
        capacity -= size;
    }
    return done;
}
