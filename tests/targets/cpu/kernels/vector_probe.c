/* Applies each function of vector.h and vector_math.h to arrays. */
#include "vector_math.h"

#define EXPORT __attribute__((visibility("default")))

/* Whole vectors take a constant count and the last a variable one, as in generated loops. */
#define FOR_VECTORS(statement)                                          \
    int64_t i = 0;                                                      \
    for (const int64_t n = LW_LANES; i + n <= count; i += n) statement; \
    for (const int64_t n = count - i; i < count; i += n) statement

#define UNARY(name)                                                            \
    EXPORT void probe_##name(const float *x, float *y, int64_t count) {        \
        FOR_VECTORS(lw_store_f32(y + i, lw_##name(lw_load_f32(x + i, n)), n)); \
    }
UNARY(abs) UNARY(sqrt) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(round) UNARY(round_f16) UNARY(round_bf16)
UNARY(exp) UNARY(log) UNARY(erf) UNARY(tanh) UNARY(sigmoid) UNARY(sin) UNARY(cos) UNARY(exp_negative)
UNARY(softmax_weight)

#define BINARY(name)                                                                                  \
    EXPORT void probe_##name(const float *a, const float *b, float *y, int64_t count) {               \
        FOR_VECTORS(lw_store_f32(y + i, lw_##name(lw_load_f32(a + i, n), lw_load_f32(b + i, n)), n)); \
    }
BINARY(maximum) BINARY(minimum)

#define CLAMP(side, name, limit)                                                                \
    EXPORT void probe_##side##_##name(const float *x, float *y, int64_t count) {                \
        FOR_VECTORS(lw_store_f32(y + i, lw_##side(lw_load_f32(x + i, n), lw_splat(limit)), n)); \
    }
CLAMP(at_least, zero, 0) CLAMP(at_least, one, 1) CLAMP(at_least, nan, __builtin_nanf(""))
CLAMP(at_most, zero, 0) CLAMP(at_most, one, 1) CLAMP(at_most, nan, __builtin_nanf(""))

EXPORT void probe_where(const uint8_t *flags, const float *x, float *y, int64_t count) {
    FOR_VECTORS(lw_store_f32(y + i, lw_select(lw_load_bool(flags + i, n), lw_load_f32(x + i, n), lw_splat(0)), n));
}

#define COPY(type, element)                                                                                \
    EXPORT void probe_copy_##type(const element *x, int64_t from, element *y, int64_t to, int64_t count) { \
        FOR_VECTORS({                                                                                      \
            __auto_type v = from == 1   ? lw_load_##type(x + i, n)                                         \
                            : from == 2 ? lw_load_strided_##type(x + 2 * i, 2, n)                          \
                                        : lw_load_strided_##type(x + from * i, from, n);                   \
            if (to == 1) lw_store_##type(y + i, v, n);                                                     \
            else lw_store_strided_##type(y + to * i, to, v, n);                                            \
        });                                                                                                \
    }
COPY(f32, float) COPY(f16, uint16_t) COPY(bf16, uint16_t) COPY(bool, uint8_t)

#define SCALAR_ROUND(type)                                                             \
    EXPORT void probe_scalar_round_##type(const float *x, float *y, int64_t count) {   \
        for (int64_t i = 0; i < count; i++) y[i] = lw_from_##type(lw_to_##type(x[i])); \
    }
SCALAR_ROUND(f16) SCALAR_ROUND(bf16)

/* Gives the sum, maximum and minimum in float32, then the sum and the sum of squares in float64. */
EXPORT void probe_reduce(const float *x, double *results, int64_t count) {
    lw_vf sum = {0}, largest = lw_splat(-LW_INFINITY), smallest = lw_splat(LW_INFINITY);
    lw_wide wide = lw_wide_zero(), squares = lw_wide_zero();
    FOR_VECTORS({
        lw_vf v = lw_load_f32(x + i, n);
        sum += v;
        largest = lw_select(lw_first_lanes(n), lw_maximum(largest, v), largest);
        smallest = lw_select(lw_first_lanes(n), lw_minimum(smallest, v), smallest);
        wide = lw_wide_add(wide, v);
        squares = lw_wide_add_square(squares, v);
    });
    results[0] = lw_sum_lanes(sum);
    results[1] = lw_max_lanes(largest);
    results[2] = lw_min_lanes(smallest);
    results[3] = lw_wide_total(wide);
    results[4] = lw_wide_total(squares);
}
