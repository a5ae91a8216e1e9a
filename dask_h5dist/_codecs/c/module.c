/* The module `_kernel`, against Python's stable ABI. `_kernel.pyi` describes its functions.
 *
 * Every size and position is checked here, so that no argument can lead the loops outside a buffer.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <errno.h>

#include "batch.h"
#include "deflate.h"
#include "inflate.h"

static const int64_t MAX_POSITION = INT64_MAX / 4; /* So that sums of a few cannot overflow. */
static const size_t MAX_CHUNK_BYTES = INT32_MAX;

/* Arguments ---------------------------------------------------------------------------------------------- */

/* The buffers that a call has borrowed. */
typedef struct {
    Py_buffer views[2 * MAX_AXES + 8];
    int count;
} Borrowed;

static bool require(bool condition, const char *message) {
    if (!condition && !PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, message);
    return condition;
}

static Py_buffer *borrow(Borrowed *borrowed, PyObject *object, int flags) {
    Py_buffer *view = &borrowed->views[borrowed->count];
    if (PyObject_GetBuffer(object, view, flags) < 0) return NULL;
    borrowed->count++;
    return view;
}

/* It passes on the result of the call. */
static PyObject *give_back(Borrowed *borrowed, PyObject *result) {
    while (borrowed->count) PyBuffer_Release(&borrowed->views[--borrowed->count]);
    return result;
}

static int64_t *borrow_integers(Borrowed *borrowed, PyObject *object, int flags, int64_t *count) {
    Py_buffer *view = borrow(borrowed, object, flags | PyBUF_C_CONTIGUOUS);
    if (!view || !require(view->itemsize == 8 && (uintptr_t)view->buf % 8 == 0, "expected an array of int64"))
        return NULL;
    *count = view->len / 8;
    return view->buf;
}

/* `scratch(size)` gives a buffer. */
static uint8_t *borrow_memory(Borrowed *borrowed, PyObject *scratch, size_t size) {
    PyObject *buffer = PyObject_CallFunction(scratch, "n", (Py_ssize_t)size);
    if (!buffer) return NULL;
    Py_buffer *view = borrow(borrowed, buffer, PyBUF_WRITABLE);
    Py_DECREF(buffer);
    bool fits = view && (size_t)view->len >= size && (uintptr_t)view->buf % 8 == 0;
    return require(fits, "the scratch memory is too small or not aligned") ? view->buf : NULL;
}

static int64_t integer_attribute(PyObject *object, const char *name) {
    PyObject *value = PyErr_Occurred() ? NULL : PyObject_GetAttrString(object, name);
    int64_t number = value ? PyLong_AsLongLong(value) : -1;
    Py_XDECREF(value);
    return number;
}

/* A range or an array, all of whose positions must be below `limit`. */
static bool parse_positions(Borrowed *borrowed, PyObject *object, int64_t limit, Positions *positions,
                            int64_t *count) {
    *positions = (Positions){NULL, 0, 1};
    if (PyObject_TypeCheck(object, &PyRange_Type)) {
        *count = PyObject_Length(object);
        if (*count > 0) positions->start = integer_attribute(object, "start");
        if (*count > 1) positions->step = integer_attribute(object, "step");
        if (PyErr_Occurred()) return false;
        int64_t start = positions->start, last;
        bool overflows = __builtin_mul_overflow(*count - 1, positions->step, &last) ||
                         __builtin_add_overflow(start, last, &last);
        return require(!*count || (!overflows && MIN(start, last) >= 0 && MAX(start, last) < limit),
                       "a position is out of range");
    }
    if (!(positions->listed = borrow_integers(borrowed, object, 0, count))) return false;
    bool is_inside = true;
    for (int64_t n = 0; n < *count; n++) is_inside &= (uint64_t)positions->listed[n] < (uint64_t)limit;
    return require(is_inside, "a position is out of range");
}

static bool is_ascending(Positions positions, int64_t count) {
    bool result = positions.step > 0;
    for (int64_t n = 1; positions.listed && n < count; n++)
        result &= positions.listed[n - 1] <= positions.listed[n];
    return result;
}

static bool parse_mapping(Borrowed *borrowed, PyObject *array, int flags, PyObject *axes, Mapping *mapping) {
    Py_buffer *view = borrow(borrowed, array, flags | PyBUF_STRIDES);
    if (!view) return false;
    if (!require(view->ndim == PyTuple_Size(axes) && view->ndim <= MAX_AXES,
                 "expected an entry for each axis") ||
        !require(view->itemsize > 0 && (size_t)view->itemsize <= MAX_CHUNK_BYTES,
                 "the item size is impossible"))
        return false;
    mapping->array = view->buf;
    mapping->itemsize = (size_t)view->itemsize;
    mapping->rank = view->ndim;
    mapping->chunk_items = 1;
    for (int n = 0; n < view->ndim; n++) {
        Axis *axis = &mapping->axes[n];
        long long length, chunk_length;
        PyObject *in_dataset, *in_array;
        int64_t array_count;
        if (!PyArg_ParseTuple(PyTuple_GetItem(axes, n), "LLOO", &length, &chunk_length, &in_dataset,
                              &in_array))
            return false;
        int64_t longest = (int64_t)(MAX_CHUNK_BYTES / mapping->itemsize / mapping->chunk_items);
        if (!require(length > 0 && length <= MAX_POSITION, "the length of an axis is impossible") ||
            !require(chunk_length > 0 && chunk_length <= longest, "the chunk is empty or too large") ||
            !parse_positions(borrowed, in_dataset, length, &axis->in_dataset, &axis->count) ||
            !parse_positions(borrowed, in_array, view->shape[n], &axis->in_array, &array_count) ||
            !require(array_count == axis->count, "the positions differ in number") ||
            !require(is_ascending(axis->in_dataset, axis->count),
                     "the positions in the dataset do not ascend"))
            return false;
        axis->chunk_length = chunk_length;
        axis->chunk_count = (length + chunk_length - 1) / chunk_length;
        axis->stride = view->strides[n];
        mapping->chunk_items *= (size_t)chunk_length;
    }
    return true;
}

static bool parse_stored(Borrowed *borrowed, PyObject **columns, StoredChunks *chunks, size_t *largest) {
    const int64_t **fields[] = {&chunks->numbers, &chunks->offsets, &chunks->sizes, &chunks->masks};
    for (int n = 0; n < 4; n++) {
        int64_t count;
        if (!(*fields[n] = borrow_integers(borrowed, columns[n], 0, &count))) return false;
        if (!require(!n || count == chunks->count, "the columns differ in length")) return false;
        chunks->count = count;
    }
    *largest = 0;
    for (int64_t n = 0; n < chunks->count; n++) {
        int64_t offset = chunks->offsets[n], size = chunks->sizes[n];
        bool is_possible = chunks->numbers[n] >= 0 && offset >= 0 && offset <= MAX_POSITION && size > 0 &&
                           (uint64_t)size <= MIN(UINT32_MAX, SIZE_MAX / 4);
        if (!require(is_possible, "its index lists a chunk of an impossible size or place")) return false;
        *largest = MAX(*largest, (size_t)size);
    }
    return true;
}

static bool parse_file(Borrowed *borrowed, PyObject *source, File *file) {
    *file = (File){-1, NULL, 0};
    if (PyLong_Check(source)) return PyArg_Parse(source, "i", &file->descriptor);
    Py_buffer *view = borrow(borrowed, source, PyBUF_SIMPLE);
    if (view) *file = (File){-1, view->buf, view->len};
    return view != NULL;
}

/* Functions ---------------------------------------------------------------------------------------------- */

static PyObject *py_read_chunks(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int has_shuffle;
    PyObject *source, *columns[4], *array, *axes, *scratch;
    if (!PyArg_ParseTuple(arguments, "O(OOOO)OO!pO", &source, &columns[0], &columns[1], &columns[2],
                          &columns[3], &array, &PyTuple_Type, &axes, &has_shuffle, &scratch))
        return NULL;
    Borrowed borrowed;
    borrowed.count = 0;
    Mapping mapping;
    StoredChunks chunks;
    size_t largest;
    File file;
    if (!parse_file(&borrowed, source, &file) ||
        !parse_mapping(&borrowed, array, PyBUF_WRITABLE, axes, &mapping) ||
        !parse_stored(&borrowed, columns, &chunks, &largest))
        return give_back(&borrowed, NULL);
    uint8_t *memory =
        borrow_memory(&borrowed, scratch, reading_memory(mapping.chunk_items * mapping.itemsize, largest));
    if (!memory) return give_back(&borrowed, NULL);
    PyThreadState *thread = PyEval_SaveThread();
    Outcome outcome = read_chunks(file, chunks, &mapping, has_shuffle, memory);
    PyEval_RestoreThread(thread);
    give_back(&borrowed, NULL);
    errno = outcome.error_number;
    if (outcome.error_number) return PyErr_SetFromErrno(PyExc_OSError);
    return Py_BuildValue("Lz", (long long)outcome.done, outcome.problem);
}

static PyObject *py_code_chunks(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int has_shuffle;
    long long first;
    PyObject *array, *axes, *table, *buffer, *scratch;
    if (!PyArg_ParseTuple(arguments, "OO!pLOOO", &array, &PyTuple_Type, &axes, &has_shuffle, &first, &table,
                          &buffer, &scratch))
        return NULL;
    Borrowed borrowed;
    borrowed.count = 0;
    Mapping mapping;
    int64_t integers;
    if (!require(first >= 0 && first <= MAX_POSITION, "the chunk's number is impossible") ||
        !parse_mapping(&borrowed, array, 0, axes, &mapping))
        return give_back(&borrowed, NULL);
    CodedChunk *coded = (CodedChunk *)borrow_integers(&borrowed, table, PyBUF_WRITABLE, &integers);
    Py_buffer *out = coded ? borrow(&borrowed, buffer, PyBUF_WRITABLE) : NULL;
    uint8_t *memory =
        out ? borrow_memory(&borrowed, scratch, coding_memory(mapping.chunk_items * mapping.itemsize)) : NULL;
    if (!memory) return give_back(&borrowed, NULL);
    PyThreadState *thread = PyEval_SaveThread();
    int64_t done =
        code_chunks(&mapping, has_shuffle, first, integers / 2, coded, out->buf, (size_t)out->len, memory);
    PyEval_RestoreThread(thread);
    return give_back(&borrowed, PyLong_FromLongLong(done));
}

static PyObject *py_room(PyObject *Py_UNUSED(module), PyObject *size) {
    size_t bytes = PyLong_AsSize_t(size);
    return require(bytes <= MAX_CHUNK_BYTES, "the chunk is too large")
               ? PyLong_FromSize_t(deflate_room(bytes))
               : NULL;
}

static PyObject *py_deflate(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *source, *target, *scratch;
    Py_ssize_t planes;
    if (!PyArg_ParseTuple(arguments, "OnOO", &source, &planes, &target, &scratch)) return NULL;
    Borrowed borrowed;
    borrowed.count = 0;
    Py_buffer *in = borrow(&borrowed, source, PyBUF_SIMPLE),
              *out = in ? borrow(&borrowed, target, PyBUF_WRITABLE) : NULL;
    if (!out ||
        !require(planes > 0 && (size_t)in->len <= MAX_CHUNK_BYTES,
                 "the chunk is too large or has no planes") ||
        !require((size_t)out->len >= deflate_room((size_t)in->len), "the output has too little room"))
        return give_back(&borrowed, NULL);
    Deflater *deflater = (Deflater *)borrow_memory(&borrowed, scratch, DEFLATER_BYTES);
    if (!deflater) return give_back(&borrowed, NULL);
    PyThreadState *thread = PyEval_SaveThread();
    size_t size = deflate_stream(deflater, in->buf, (size_t)in->len, (size_t)planes, out->buf);
    PyEval_RestoreThread(thread);
    return give_back(&borrowed, PyLong_FromSize_t(size));
}

static PyObject *py_inflate(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *source, *target, *scratch;
    if (!PyArg_ParseTuple(arguments, "OOO", &source, &target, &scratch)) return NULL;
    Borrowed borrowed;
    borrowed.count = 0;
    Py_buffer *in = borrow(&borrowed, source, PyBUF_SIMPLE),
              *out = in ? borrow(&borrowed, target, PyBUF_WRITABLE) : NULL;
    Inflater *inflater = out ? (Inflater *)borrow_memory(&borrowed, scratch, INFLATER_BYTES) : NULL;
    if (!inflater) return give_back(&borrowed, NULL);
    PyThreadState *thread = PyEval_SaveThread();
    Inflated found = inflate_stream(inflater, in->buf, (size_t)in->len, out->buf, (size_t)out->len);
    PyEval_RestoreThread(thread);
    if (!require(!found.error, found.error)) return give_back(&borrowed, NULL);
    return give_back(&borrowed,
                     Py_BuildValue("nn", (Py_ssize_t)found.size, (Py_ssize_t)found.hints_followed));
}

static PyObject *py_transpose(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *source, *target;
    Py_ssize_t itemsize;
    int to_planes;
    if (!PyArg_ParseTuple(arguments, "OnOp", &source, &itemsize, &target, &to_planes)) return NULL;
    Borrowed borrowed;
    borrowed.count = 0;
    Py_buffer *in = borrow(&borrowed, source, PyBUF_SIMPLE),
              *out = in ? borrow(&borrowed, target, PyBUF_WRITABLE) : NULL;
    if (!out ||
        !require(itemsize > 0 && in->len == out->len, "the buffers differ in size, or the items have none"))
        return give_back(&borrowed, NULL);
    PyThreadState *thread = PyEval_SaveThread();
    (to_planes ? shuffle_items : unshuffle_items)(in->buf, out->buf, (size_t)(in->len / itemsize),
                                                  (size_t)itemsize);
    PyEval_RestoreThread(thread);
    return give_back(&borrowed, Py_NewRef(Py_None));
}

static PyObject *py_allow_vectors(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int is_allowed, is_wide_allowed = true;
    if (!PyArg_ParseTuple(arguments, "p|p", &is_allowed, &is_wide_allowed)) return NULL;
    allow_vectors(is_allowed, is_wide_allowed);
    return Py_NewRef(Py_None);
}

static PyObject *py_instructions(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    return PyUnicode_FromString(use_wide_vectors ? "AVX-512" : use_vectors ? "AVX2" : "plain");
}

static PyMethodDef FUNCTIONS[] = {
    {"read_chunks", py_read_chunks, METH_VARARGS, NULL},
    {"code_chunks", py_code_chunks, METH_VARARGS, NULL},
    {"room", py_room, METH_O, NULL},
    {"deflate", py_deflate, METH_VARARGS, NULL},
    {"inflate", py_inflate, METH_VARARGS, NULL},
    {"transpose", py_transpose, METH_VARARGS, NULL},
    {"allow_vectors", py_allow_vectors, METH_VARARGS, NULL},
    {"instructions", py_instructions, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef_Slot SLOTS[] = {
#ifdef Py_GIL_DISABLED
    {Py_mod_gil, Py_MOD_GIL_NOT_USED}, /* Or importing the module would turn the GIL on. */
#endif
    {0, NULL},
};

static PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_methods = FUNCTIONS,
                             .m_slots = SLOTS};

PyMODINIT_FUNC PyInit__kernel(void) {
    allow_vectors(true, true);
    return PyModuleDef_Init(&MODULE);
}
