/* Reads matrices of any type and strides into blocks. */
#include "tile.h"

enum { ROWS_AT_ONCE = 8 }; /* as many streams as a cache set has ways */

lw_vf lw_load_any(const void *p, lw_type type, int64_t stride, int64_t n) {
    if (stride == 1) return lw_load(p, type, n);
    if (type == LW_FLOAT32) return lw_gather_32(p, stride, n);
    if (type == LW_BOOL) {
        lw_vb bytes = lw_gather_8(p, stride, n);
        return lw_load(&bytes, type, n);
    }
    lw_vh bits = lw_gather_16(p, stride, n);
    return lw_load(&bits, type, LW_LANES);
}

LW_INLINE void copy_whole_vectors(lw_type type, lw_block to, lw_matrix from, int64_t rows, int64_t vectors) {
    int64_t chunk = to.vector_stride == LW_LANES ? 1 : ROWS_AT_ONCE;
    if (chunk == 1) {
        for (int64_t r = 0; r < rows; r++)
            for (int64_t v = 0; v < vectors; v++)
                lw_at(to, r, 0)[v] = lw_load(lw_advance(from.data, type, r * from.row_stride + v * LW_LANES), type, LW_LANES);
        return;
    }
    for (int64_t first = 0; first < rows; first += chunk)
        for (int64_t v = 0; v < vectors; v++)
            for (int64_t r = first; r < lw_lesser(first + chunk, rows); r++)
                *lw_at(to, r, v) = lw_load(lw_advance(from.data, type, r * from.row_stride + v * LW_LANES), type, LW_LANES);
}

static void copy_by_rows(lw_block to, lw_matrix from, int64_t rows, int64_t columns) {
    int64_t whole = from.column_stride == 1 ? columns / LW_LANES : 0;
    if (from.type == LW_BOOL) copy_whole_vectors(LW_BOOL, to, from, rows, whole);
    else LW_WITH_TYPE(from.type, copy_whole_vectors, to, from, rows, whole);

    for (int64_t v = whole; v < lw_vectors(columns); v++) {
        int64_t n = lw_lesser(columns - v * LW_LANES, LW_LANES);
        for (int64_t r = 0; r < rows; r++)
            *lw_at(to, r, v) = lw_load_any(lw_from(from, r, v * LW_LANES).data, from.type, from.column_stride, n);
    }
}

static void transpose_square(float *to, int64_t to_stride, const float *from, int64_t from_stride) {
    lw_vf square[LW_LANES];
    LW_UNROLL for (int i = 0; i < LW_LANES; i++, from += from_stride) square[i] = lw_load_f32(from, LW_LANES);
    lw_transpose(square);
    LW_UNROLL for (int i = 0; i < LW_LANES; i++, to += to_stride) *(lw_vf *)to = square[i];
}

/* Edges and other types pass through a square on the stack. */
static void transpose_staged(lw_block to, lw_matrix from, int64_t rows, int64_t columns) {
    lw_vf square[LW_LANES];
    float *staged = (float *)square;
    copy_by_rows(lw_row_major(staged, LW_LANES), lw_transposed(from), columns, rows);
    for (int64_t c = columns; c < LW_LANES; c++) square[c] = (lw_vf){0};
    if (rows == LW_LANES) {
        transpose_square(to.data, to.row_stride, staged, LW_LANES);
    } else {
        transpose_square(staged, LW_LANES, staged, LW_LANES);
        for (int64_t r = 0; r < rows; r++) *lw_at(to, r, 0) = square[r];
    }
}

static void copy_by_columns(lw_block to, lw_matrix from, int64_t rows, int64_t columns) {
    for (int64_t c = 0; c < columns; c += LW_LANES) {
        for (int64_t r = 0; r < rows; r += LW_LANES) {
            lw_block corner = lw_block_from(to, r, c / LW_LANES);
            if (from.type == LW_FLOAT32 && r + LW_LANES <= rows && c + LW_LANES <= columns)
                transpose_square(corner.data, to.row_stride, lw_from(from, r, c).data, from.column_stride);
            else
                transpose_staged(corner, lw_from(from, r, c), lw_lesser(rows - r, LW_LANES),
                                 lw_lesser(columns - c, LW_LANES));
        }
    }
}

void lw_copy(lw_block to, lw_matrix from, int64_t rows, int64_t columns) {
    if (columns == 1) from.column_stride = 1;
    if (from.column_stride != 1 && from.row_stride == 1 && rows > 1) copy_by_columns(to, from, rows, columns);
    else copy_by_rows(to, from, rows, columns);
}

lw_lookahead lw_plan_lookahead(lw_matrix m, int64_t rows, int64_t columns, int64_t calls) {
    bool by_rows = m.column_stride == 1;
    if (!m.data || rows <= 0 || columns <= 0 || calls <= 0 || (!by_rows && m.row_stride != 1)) return (lw_lookahead){0};
    int64_t runs = by_rows ? rows : columns, bytes = (by_rows ? columns : rows) * lw_bytes(m.type);
    int64_t stride = (by_rows ? m.row_stride : m.column_stride) * lw_bytes(m.type);
    if (stride == bytes) bytes *= runs, runs = 1;
    const char *first = m.data;
    return (lw_lookahead){first, first + bytes, bytes, stride, runs, lw_parts(runs * lw_parts(bytes, LW_CACHE_LINE), calls)};
}
