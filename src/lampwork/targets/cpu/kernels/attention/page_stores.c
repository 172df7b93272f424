/* Writes new keys and values to their pages. */
#include "pages.h"
#include "tile.h"

enum { TOKENS_OF_A_TASK = 16 };

/* Turns a row into whole numbers within 127, and returns the step between those. A NaN reaches the step. */
static float round_to_bytes(lw_vf *row, int64_t vectors) {
    lw_vf largest = {0};
    for (int64_t v = 0; v < vectors; v++) largest = lw_maximum(largest, lw_abs(row[v]));
    const float step = lw_any(largest != largest) ? __builtin_nanf("") : lw_max_lanes(largest) / 127;
    for (int64_t v = 0; v < vectors; v++) {
        const lw_vf whole = lw_round(row[v] / step);
        row[v] = lw_select(lw_abs(whole) <= 127.0f, whole, (lw_vf){0});
    }
    return step;
}

LW_INLINE void write_row(lw_type type, void *to, int64_t stride, const lw_vf *row, int64_t dim) {
    for (int64_t d = 0; d < dim; d += LW_LANES, row++) {
        const int64_t n = lw_lesser(dim - d, LW_LANES);
        void *at = (void *)lw_advance(to, type, d * stride);
        if (type == LW_INT8) {
            for (int64_t i = 0; i < n; i++) ((int8_t *)at)[i * stride] = (int8_t)(*row)[i];
        } else if (type == LW_FLOAT32) {
            stride == 1 ? lw_write_32(at, *row, n) : lw_scatter_32(at, stride, *row, n);
        } else {
            const lw_vh bits = type == LW_FLOAT16 ? lw_narrow_f16(*row) : lw_narrow_bf16(*row);
            stride == 1 ? lw_write_16(at, bits, n) : lw_scatter_16(at, stride, bits, n);
        }
    }
}

static void read_row(lw_vf *row, const lw_operand *from, int64_t token, int64_t head, int64_t dim) {
    const void *data = lw_advance(from->data, from->type, token * from->strides[0] + head * from->strides[1]);
    lw_copy(lw_row_major((float *)row, 0), (lw_matrix){data, from->type, 0, from->strides[2]}, 1, dim);
}

LW_INLINE void store(lw_type type, const lw_store_pages_problem *p, int64_t token, int64_t head, lw_vf *row) {
    const int64_t elements = LW_PAGE * (p->dim + p->value_dim), place = p->places[token] % LW_PAGE;
    const int64_t record_length = elements + (type == LW_INT8 ? 2 * LW_PAGE * (int64_t)sizeof(float) : 0);
    const void *record = lw_advance(p->pool, type, (p->places[token] / LW_PAGE * p->heads + head) * record_length);
    float *scales = (float *)lw_advance(record, type, elements) + place;

    read_row(row, &p->value, token, head, p->value_dim);
    if (type == LW_INT8) scales[0] = round_to_bytes(row, lw_vectors(p->value_dim));
    write_row(type, (void *)lw_advance(record, type, place * p->value_dim), 1, row, p->value_dim);

    read_row(row, &p->key, token, head, p->dim);
    if (type == LW_INT8) scales[LW_PAGE] = round_to_bytes(row, lw_vectors(p->dim));
    write_row(type, (void *)lw_advance(record, type, LW_PAGE * p->value_dim + place), LW_PAGE, row, p->dim);
}

void lw_store_pages(lw_thread *thread, const lw_store_pages_problem *p) {
    const int64_t parts = lw_parts(p->tokens, TOKENS_OF_A_TASK);
    LW_FOR_TASKS(task, thread, p->heads * parts) {
        const lw_range tokens = lw_share(p->tokens, TOKENS_OF_A_TASK, task % parts, parts);
        for (int64_t token = tokens.first; token < tokens.first + tokens.count; token++)
            LW_WITH_FACTOR_TYPE(p->type, store, p, token, task / parts, thread->scratch);
    }
}
