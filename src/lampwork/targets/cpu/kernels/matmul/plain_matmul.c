/* A task packs a block of each factor into words of the result's size, and passes a register tile over them. A word of
 * int8 holds two steps of the depth, as 16-bit halves. */
#include "plain_matmul.h"

#include "tile.h"
#include "vector_integers.h"

enum {
    ROWS = 6,
    VECTORS = 2,
    PANEL_BYTES = VECTORS * sizeof(lw_vi),
    TASK_ROWS = 32 * ROWS,
    TASK_BYTES = 1024,
    STEPS = 256
};

typedef uint64_t longs __attribute__((vector_size(sizeof(lw_vi))));

typedef struct {
    char left[TASK_ROWS / ROWS][STEPS * ROWS * sizeof(int64_t)];
    lw_vi right[STEPS][VECTORS];
    lw_vi sums[TASK_ROWS][TASK_BYTES / sizeof(lw_vi)];
} workspace;
_Static_assert(sizeof(workspace) <= LW_SCRATCH_BYTES, "the workspace must fit in a thread's scratch");

LW_INLINE int64_t word_bytes(lw_plain_type type) { return type <= LW_PLAIN_INT64 ? 8 : 4; }
LW_INLINE int64_t element_bytes(lw_plain_type type) { return type == LW_PLAIN_INT8 ? 1 : word_bytes(type); }
LW_INLINE int64_t steps_in_word(lw_plain_type type) { return type == LW_PLAIN_INT8 ? 2 : 1; }

/* Packs `count` rows or columns, which are `across` elements apart, as [word of the depth][width]. */
LW_INLINE void pack(lw_plain_type type, char *to, int64_t width, const char *from, int64_t across, int64_t along,
                    int64_t count, int64_t depth) {
    const int64_t bytes = word_bytes(type), words = lw_parts(depth, steps_in_word(type));
    if (count < width) __builtin_memset(to, 0, words * width * bytes);
    for (int64_t k = 0; k < words;
         k++, to += width * bytes, from += along * steps_in_word(type) * element_bytes(type)) {
        const bool has_second = 2 * k + 1 < depth;
        for (int64_t n = 0; n < count; n++) {
            const int8_t *element = (const int8_t *)from + n * across * element_bytes(type);
            if (type == LW_PLAIN_INT8)
                __builtin_memcpy(to + n * bytes, (int16_t[]){*element, has_second ? element[along] : 0}, 4);
            else
                __builtin_memcpy(to + n * bytes, element, bytes);
        }
    }
}

LW_INLINE lw_vi splat(lw_plain_type type, const char *word) {
    if (word_bytes(type) == 4) return lw_splat_bytes(word);
    uint64_t bits;
    __builtin_memcpy(&bits, word, sizeof bits);
    return (lw_vi)((longs){0} + bits);
}

LW_INLINE lw_vi add_product(lw_plain_type type, lw_vi sum, lw_vi a, lw_vi b) {
    if (type == LW_PLAIN_INT8) return lw_add_lanes(sum, lw_add_up_scaled_halves(a, b));
    if (type == LW_PLAIN_INT32) return (lw_vi)((lw_vu)sum + (lw_vu)a * (lw_vu)b);
    if (type == LW_PLAIN_INT64) return (lw_vi)((longs)sum + (longs)a * (longs)b);
#if LW_AVX512 || LW_AVX2
    __asm__("vfmadd231pd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif LW_NEON
    __asm__("fmla %0.2d, %1.2d, %2.2d" : "+w"(sum) : "w"(a), "w"(b));
#else
    sum = (lw_vi)((lw_vd)sum + (lw_vd)a * (lw_vd)b);
#endif
    return sum;
}

LW_INLINE void multiply_tile(lw_plain_type type, workspace *w, int64_t strip, int64_t panel, int64_t words,
                             bool is_first) {
    lw_vi sums[ROWS][VECTORS];
    LW_UNROLL for (int r = 0; r < ROWS; r++)
        LW_UNROLL for (int v = 0; v < VECTORS; v++)
            sums[r][v] = is_first ? (lw_vi){0} : w->sums[strip * ROWS + r][panel * VECTORS + v];
    for (int64_t k = 0; k < words; k++) {
        const lw_vi across[VECTORS] = {w->right[k][0], w->right[k][1]};
        LW_UNROLL for (int r = 0; r < ROWS; r++) {
            const lw_vi factor = splat(type, w->left[strip] + (k * ROWS + r) * word_bytes(type));
            LW_UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] = add_product(type, sums[r][v], factor, across[v]);
        }
    }
    LW_UNROLL for (int r = 0; r < ROWS; r++)
        LW_UNROLL for (int v = 0; v < VECTORS; v++) w->sums[strip * ROWS + r][panel * VECTORS + v] = sums[r][v];
}

LW_INLINE const char *element_at(lw_plain_type type, const lw_plain_operand *x, int64_t batch, int64_t row,
                                 int64_t column) {
    return (const char *)x->data +
           (batch * x->strides[0] + row * x->strides[1] + column * x->strides[2]) * element_bytes(type);
}

LW_INLINE void multiply_block(lw_plain_type type, const lw_plain_matmul_problem *p, workspace *w, int64_t batch,
                              lw_range rows, lw_range columns) {
    const int64_t width = PANEL_BYTES / word_bytes(type), cut = STEPS * steps_in_word(type);
    const int64_t strips = lw_parts(rows.count, ROWS), *left = p->left.strides, *right = p->right.strides;
    for (int64_t first = 0; first < p->depth || first == 0; first += cut) {
        const int64_t depth = lw_lesser(p->depth - first, cut);
        for (int64_t s = 0; s < strips; s++)
            pack(type, w->left[s], ROWS, element_at(type, &p->left, batch, rows.first + s * ROWS, first), left[1],
                 left[2], lw_lesser(rows.count - s * ROWS, ROWS), depth);
        for (int64_t n = 0; n * width < columns.count; n++) {
            pack(type, (char *)w->right, width, element_at(type, &p->right, batch, first, columns.first + n * width),
                 right[2], right[1], lw_lesser(columns.count - n * width, width), depth);
            for (int64_t s = 0; s < strips; s++)
                multiply_tile(type, w, s, n, lw_parts(depth, steps_in_word(type)), first == 0);
        }
    }
    for (int64_t r = 0; r < rows.count; r++) {
        const int64_t place = (batch * p->rows + rows.first + r) * p->columns + columns.first;
        __builtin_memcpy((char *)p->result + place * word_bytes(type), w->sums[r], columns.count * word_bytes(type));
    }
}

void lw_plain_matmul(lw_thread *thread, const lw_plain_matmul_problem *p) {
    const int64_t width = PANEL_BYTES / word_bytes(p->type), row_blocks = lw_parts(p->rows, TASK_ROWS);
    int64_t column_blocks = lw_parts(p->columns, TASK_BYTES / word_bytes(p->type));
    while (p->batch * row_blocks * column_blocks % thread->count && column_blocks < p->columns / width) column_blocks++;
    LW_FOR_TASKS(task, thread, p->batch * row_blocks * column_blocks) {
        int64_t batch = task;
        const lw_range columns = lw_share(p->columns, width, lw_take_digit(&batch, column_blocks), column_blocks);
        const lw_range rows = lw_share(p->rows, ROWS, lw_take_digit(&batch, row_blocks), row_blocks);
        switch (p->type) {
        case LW_PLAIN_FLOAT64: multiply_block(LW_PLAIN_FLOAT64, p, thread->scratch, batch, rows, columns); break;
        case LW_PLAIN_INT64: multiply_block(LW_PLAIN_INT64, p, thread->scratch, batch, rows, columns); break;
        case LW_PLAIN_INT32: multiply_block(LW_PLAIN_INT32, p, thread->scratch, batch, rows, columns); break;
        case LW_PLAIN_INT8: multiply_block(LW_PLAIN_INT8, p, thread->scratch, batch, rows, columns); break;
        }
    }
}
