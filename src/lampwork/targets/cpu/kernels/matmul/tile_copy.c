/* Reads matrices of any type and strides into blocks. */
#include "tile.h"

lw_vf lw_load_any(const void *p, lw_type type, int64_t stride, int64_t n) {
    if (stride == 1) return lw_load(p, type, n);
    if (type == LW_FLOAT32) return lw_gather_32(p, stride, n);
    if (lw_bytes(type) == 1) {
        lw_vb bytes = lw_gather_8(p, stride, n);
        return type == LW_INT8 ? lw_widen_int8(bytes) : lw_load(&bytes, LW_BOOL, n);
    }
    lw_vh bits = lw_gather_16(p, stride, n);
    return lw_load(&bits, type, LW_LANES);
}

LW_INLINE void copy_whole_vectors(lw_type type, lw_block to, lw_matrix from, int64_t rows, int64_t vectors) {
    for (int64_t r = 0; r < rows; r++) {
        const void *row = lw_advance(from.data, type, r * from.row_stride);
        for (int64_t v = 0; v < vectors; v++)
            *lw_at(to, r, v) = lw_load(lw_advance(row, type, v * LW_LANES), type, LW_LANES);
    }
}

static void copy_by_rows(lw_block to, lw_matrix from, int64_t rows, int64_t columns) {
    int64_t whole = from.column_stride == 1 ? columns / LW_LANES : 0;
    if (from.type == LW_BOOL) copy_whole_vectors(LW_BOOL, to, from, rows, whole);
    else LW_WITH_FACTOR_TYPE(from.type, copy_whole_vectors, to, from, rows, whole);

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
        int64_t width = lw_lesser(columns - c, LW_LANES);
        bool whole = from.type == LW_FLOAT32 && rows >= LW_LANES && width == LW_LANES;
        for (int64_t first = 0; first < rows; first += LW_LANES) {
            int64_t r = lw_greater(lw_lesser(first, rows - LW_LANES), 0); /* the last square overlaps the one before */
            lw_block corner = lw_block_from(to, r, c / LW_LANES);
            const float *square = (const float *)from.data + r + c * from.column_stride;
            if (whole) transpose_square(corner.data, to.row_stride, square, from.column_stride);
            else transpose_staged(corner, lw_from(from, r, c), lw_lesser(rows, LW_LANES), width);
        }
    }
}

void lw_copy(lw_block to, lw_matrix from, int64_t rows, int64_t columns) {
    if (columns == 1) from.column_stride = 1;
    if (from.column_stride != 1 && from.row_stride == 1 && rows > 1) copy_by_columns(to, from, rows, columns);
    else copy_by_rows(to, from, rows, columns);
}

void lw_deliver_turned(const lw_epilogue *epilogue, lw_tile sums, float *spare) {
    lw_tile tile = lw_turn(sums);
    tile.data = spare, tile.stride = lw_round_up(tile.columns, LW_LANES);
    const int64_t most = (LW_SPARE_FLOATS - LW_LANES) / tile.stride / LW_LANES * LW_LANES;
    for (int64_t r = 0; r < sums.columns; r += most) {
        tile.row = sums.column + r;
        tile.rows = lw_lesser(sums.columns - r, most);
        lw_copy(lw_row_major(spare, tile.stride), lw_transposed(lw_floats(sums.data + r, sums.stride)), tile.rows,
                tile.columns);
        epilogue->apply(epilogue->context, &tile);
    }
}
