/* Attention's two products on pairs of 16-bit integers, which x86 multiplies up to twice as fast as floats.
 *
 * It is for the attention between quantized layers, whose own errors are much larger than those of this rounding. No
 * sum can overflow, since one factor is scaled by its largest element and the other by the sum of its magnitudes.
 */
#include "attention.h"
#include "vector_integers.h"

#if LW_AVX512 || LW_AVX2

LW_INLINE lw_vf add_product(lw_vf sum, lw_vf a, lw_vf b) {
#if LW_AVX512
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
    lw_vf pairs;
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(pairs) : "x"(a), "x"(b));
#endif
    return sum;
}
#define add_splat_product add_product
#define LW_SUMS_ARE_INTEGERS 1
#include "tile_multiply.h"

enum { TOKENS_AT_ONCE = 16 }; /* the hardware does not prefetch a head that lies among others */

#define LARGEST 32767.0f
#define LARGEST_KEY 16383.0f
#define QUERY_TOTAL 130000.0f /* with what rounding adds, its product with the largest key is below 2^31 */
#define LEAST_STEP 1e-37f

static bool has_quick_integers(void) {
#if LW_AVX512
    return __builtin_cpu_supports("avx512vnni");
#else
    return true;
#endif
}

LW_INLINE lw_vf as_pair(lw_vf first, lw_vf second) {
    return (lw_vf)((lw_nearest(first) & 0xffff) | (lw_vi)((lw_vu)lw_nearest(second) << 16));
}

LW_INLINE lw_vf load_dims(lw_matrix tokens, int64_t token, int64_t first, int64_t end) {
    const float *row = (const float *)tokens.data + token * tokens.row_stride;
    return lw_load_f32(row + first, lw_greater(lw_lesser(end - first, LW_LANES), 0));
}

/* The largest magnitude in each dimension. Returns that of them all, or NaN. */
static float find_largest(lw_vf *largest, lw_matrix tokens, int64_t count, int64_t dim) {
    lw_vf all = {0};
    for (int64_t v = 0; v < lw_vectors(dim); v++) largest[v] = all;
    for (int64_t first = 0; first < count; first += TOKENS_AT_ONCE)
        for (int64_t v = 0; v < lw_vectors(dim); v++) {
            lw_vf some = largest[v];
            for (int64_t t = first; t < lw_lesser(first + TOKENS_AT_ONCE, count); t++) {
                __builtin_prefetch(lw_from(tokens, t + TOKENS_AT_ONCE, v * LW_LANES).data, 0, 2);
                some = lw_maximum(lw_abs(load_dims(tokens, t, v * LW_LANES, dim)), some);
            }
            largest[v] = some;
        }
    for (int64_t v = 0; v < lw_vectors(dim); v++) all = lw_maximum(all, largest[v]);
    return lw_max_lanes(all);
}

/* A dimension of the first half is paired with one of the second, which takes no shuffle. */
static void round_keys(lw_block to, lw_matrix keys, int64_t count, int64_t dim, float inverse) {
    const int64_t half = lw_parts(dim, 2);
    for (int64_t t = 0; t < count; t++)
        for (int64_t d = 0; d < half; d += LW_LANES)
            *lw_at(to, t, d / LW_LANES) =
                as_pair(load_dims(keys, t, d, half) * inverse, load_dims(keys, t, half + d, dim) * inverse);
}

static void round_values(lw_block to, lw_matrix values, int64_t count, int64_t dim, const lw_vf *inverses) {
    for (int64_t t = 0; t < count; t += 2)
        for (int64_t v = 0; v < lw_vectors(dim); v++) {
            const lw_vf second = t + 1 < count ? load_dims(values, t + 1, v * LW_LANES, dim) : (lw_vf){0};
            *lw_at(to, t / 2, v) = as_pair(load_dims(values, t, v * LW_LANES, dim) * inverses[v], second * inverses[v]);
        }
}

bool lw_round_head(const lw_attention_problem *a, const lw_attention_task *task, float *memory, int64_t room,
                   lw_rounded_head *head) {
    const int64_t key_stride = lw_round_up(lw_parts(a->dim, 2), LW_LANES), value_stride = lw_round_up(a->value_dim, LW_LANES);
    if (!has_quick_integers() || a->keys * key_stride + (lw_parts(a->keys, 2) + 1) * value_stride > room) return false;
    const lw_matrix keys = lw_matrix_at(&a->key, task->keys.batch, task->key.head);
    const lw_matrix values = lw_matrix_at(&a->value, task->keys.batch, task->key.head);

    lw_vf largest[LW_MOST_DIMS / LW_LANES], *steps = (lw_vf *)memory;
    const float largest_key = find_largest(largest, keys, a->keys, a->dim);
    if (!(largest_key < LW_INFINITY && find_largest(largest, values, a->keys, a->value_dim) < LW_INFINITY)) return false;
    for (int64_t v = 0; v < lw_vectors(a->value_dim); v++) {
        steps[v] = lw_at_least(largest[v] / LARGEST, lw_splat(LEAST_STEP));
        largest[v] = 1.0f / steps[v];
    }
    head->key_step = largest_key / LARGEST_KEY + LEAST_STEP, head->value_steps = memory;
    head->keys = lw_row_major(memory + value_stride, key_stride);
    head->values = lw_row_major(head->keys.data + a->keys * key_stride, value_stride);
    round_keys(head->keys, keys, a->keys, a->dim, 1 / head->key_step);
    round_values(head->values, values, a->keys, a->value_dim, largest);
    return true;
}

lw_vf lw_round_queries(const lw_rounded_head *head, lw_vf *queries, int64_t dim) {
    lw_vf largest = {0}, total = {0};
    for (int64_t d = 0; d < dim; d++) largest = lw_at_least(largest, lw_abs(queries[d])), total += lw_abs(queries[d]);
    const lw_vf step = lw_at_least(total / QUERY_TOTAL, largest / LARGEST) + LEAST_STEP, inverse = 1.0f / step;
    for (int64_t d = 0, half = lw_parts(dim, 2); d < half; d++)
        queries[d] = as_pair(queries[d] * inverse, half + d < dim ? queries[half + d] * inverse : (lw_vf){0});
    return step * head->key_step;
}

void lw_score_rounded(const lw_rounded_head *head, const lw_meeting *m, int64_t dim, lw_block queries,
                      const lw_vf *steps, lw_block scores) {
    const lw_matrix keys = lw_floats((float *)lw_at(head->keys, m->keys.first, 0), head->keys.row_stride);
    multiply_in_tiles(lw_block_from(scores, 0, m->vectors.first), keys, lw_block_from(queries, 0, m->vectors.first),
                      (lw_step){m->keys.count, m->columns, lw_parts(dim, 2), false}, NULL);
    for (int64_t v = m->vectors.first; v < lw_end(m->vectors); v++) {
        const lw_vf step = steps[v];
        for (lw_vf *score = lw_at(scores, 0, v), *end = score + m->keys.count; score < end; score++) *score *= step;
    }
}

void lw_add_rounded_values(const lw_rounded_head *head, const lw_meeting *m, int64_t dim, lw_block weights,
                           const lw_vf *totals, lw_block values, bool first, float *spare) {
    const int64_t keys = m->keys.count;
    lw_vf steps[LW_QUERY_VECTORS];
    for (int64_t v = m->vectors.first; v < lw_end(m->vectors); v++) {
        const lw_vf inverse = 1.0f / (steps[v] = totals[v] / LARGEST + LEAST_STEP);
        lw_vf *panel = lw_at(weights, 0, v);
        panel[keys] = (lw_vf){0}; /* a panel has a spare row */
        for (int64_t k = 0; k < keys; k += 2) panel[k / 2] = as_pair(panel[k] * inverse, panel[k + 1] * inverse);
    }
    const lw_block sums = lw_panels(spare, dim);
    const lw_matrix pairs = lw_floats((float *)lw_at(head->values, m->keys.first / 2, 0), head->values.row_stride);
    multiply_in_tiles(sums, lw_transposed(pairs), lw_block_from(weights, 0, m->vectors.first),
                      (lw_step){dim, m->columns, lw_parts(keys, 2), false}, NULL);
    for (int64_t v = m->vectors.first; v < lw_end(m->vectors); v++) {
        const lw_vf *from = lw_at(sums, 0, v - m->vectors.first), step = steps[v];
        const float *value_steps = head->value_steps;
        lw_vf *to = lw_at(values, 0, v);
        for (int64_t d = 0; d < dim; d++) to[d] = lw_fma(from[d] * step, lw_splat(value_steps[d]), first ? (lw_vf){0} : to[d]);
    }
}

#endif
