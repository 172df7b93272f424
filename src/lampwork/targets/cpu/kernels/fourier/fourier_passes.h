/* Stockham's transform, for the type `number` that the including file defines.
 *
 * Each pass splits the length by one factor and writes to a second buffer, so nothing is ever reordered. Several rows
 * are interleaved, which fills the vectors from the first pass on. A length with a large prime factor becomes a
 * convolution of a power of two, by Bluestein's chirp.
 */
#include <math.h>

#include "fourier.h"
#include "tile.h"

typedef number vector __attribute__((vector_size(4 * LW_LANES), aligned(sizeof(number)), may_alias));

enum { LANES = sizeof(vector) / sizeof(number), LARGEST_RADIX = 61, MOST_LONG_ROWS = 8, ROOTS_AT_ONCE = 256 };

typedef struct {
    number *real, *imaginary;
} numbers;

typedef struct {
    vector real, imaginary;
} vectors;

typedef struct {
    int64_t length; /* of the transforms that are run: the problem's own, or the convolution's */
    numbers roots, chirp, filter;
} plan;

/* A pass may read and write a vector past its end. */
static numbers take(number **memory, int64_t count) {
    const numbers taken = {*memory, *memory + count + LANES};
    *memory += 2 * (count + LANES);
    return taken;
}

LW_INLINE vectors load(numbers x, int64_t at) {
    return (vectors){*(vector *)(x.real + at), *(vector *)(x.imaginary + at)};
}
LW_INLINE void store(numbers x, int64_t at, vectors v) {
    *(vector *)(x.real + at) = v.real, *(vector *)(x.imaginary + at) = v.imaginary;
}
LW_INLINE vectors plus(vectors a, vectors b) { return (vectors){a.real + b.real, a.imaginary + b.imaginary}; }
LW_INLINE vectors minus(vectors a, vectors b) { return (vectors){a.real - b.real, a.imaginary - b.imaginary}; }
LW_INLINE vectors scaled(vectors a, number by) { return (vectors){a.real * by, a.imaginary * by}; }
LW_INLINE vectors times_i(vectors a) { return (vectors){-a.imaginary, a.real}; }
LW_INLINE numbers swapped(numbers x) { return (numbers){x.imaginary, x.real}; }

LW_INLINE vectors times(vectors a, numbers table, int64_t at) {
    return plus(scaled(a, table.real[at]), scaled(times_i(a), table.imaginary[at]));
}

/* ---- Passes ---- */

/* The transform of `radix` values. `unit` is the place among the roots of that length's first. */
LW_INLINE void butterfly(const int radix, vectors *to, const vectors *x, numbers roots, int64_t unit) {
    if (radix == 2) {
        to[0] = plus(x[0], x[1]), to[1] = minus(x[0], x[1]);
    } else if (radix == 4) {
        const vectors even = plus(x[0], x[2]), odd = plus(x[1], x[3]);
        const vectors across = minus(x[0], x[2]), turned = times_i(minus(x[1], x[3]));
        to[0] = plus(even, odd), to[1] = minus(across, turned), to[2] = minus(even, odd), to[3] = plus(across, turned);
    } else { /* opposite values share a cosine and a sine, and so do opposite frequencies */
        to[0] = x[0];
        _Pragma("GCC unroll 2") for (int r = 1; 2 * r < radix; r++) {
            vectors cosines = x[0], sines = {0};
            _Pragma("GCC unroll 2") for (int k = 1, turn = r; 2 * k < radix;
                                         k++, turn += turn + r < radix ? r : r - radix) {
                cosines = plus(cosines, scaled(plus(x[k], x[radix - k]), roots.real[turn * unit]));
                sines = plus(sines, scaled(minus(x[k], x[radix - k]), roots.imaginary[turn * unit]));
            }
            to[0] = plus(to[0], plus(x[r], x[radix - r]));
            to[r] = plus(cosines, times_i(sines)), to[radix - r] = minus(cosines, times_i(sines));
        }
    }
}

/* `run` interleaved transforms of the length `radix * rest` become `run * radix` of the length `rest`. A run that is
 * shorter than a vector writes over what comes later; a longer one ends with a vector that overlaps the one before. */
LW_INLINE void split(const int radix, const plan *p, numbers to, numbers from, int64_t rest, int64_t run) {
    const int64_t unit = p->length / radix, step = unit / rest;
    for (int64_t j = 0; j < rest; j++) {
        for (int64_t next = 0; next < run; next += LANES) {
            const int64_t q = lw_greater(lw_lesser(next, run - LANES), 0);
            vectors x[LARGEST_RADIX], y[LARGEST_RADIX];
            _Pragma("GCC unroll 5") for (int k = 0; k < radix; k++) x[k] = load(from, q + run * (j + k * rest));
            butterfly(radix, y, x, p->roots, unit);
            _Pragma("GCC unroll 5") for (int r = 0; r < radix; r++)
                store(to, q + run * (radix * j + r), r && j ? times(y[r], p->roots, j * r * step) : y[r]);
        }
    }
}

/* It is past LARGEST_RADIX if the length has no factor up to that. */
static int first_factor(int64_t length) {
    int radix = length % 4 ? 2 : 4;
    while (length % radix && radix <= LARGEST_RADIX) radix++;
    return radix;
}

/* Leaves the result in `x`, which may have traded places with `other`. */
static void transform(const plan *p, numbers *x, numbers *other, int64_t rows) {
    for (int64_t rest = p->length, run = rows; rest > 1;) {
        const int radix = first_factor(rest);
        const numbers from = *x, to = *other;
        rest /= radix;
        if (radix == 4) split(4, p, to, from, rest, run);
        else if (radix == 2) split(2, p, to, from, rest, run);
        else if (radix == 3) split(3, p, to, from, rest, run);
        else if (radix == 5) split(5, p, to, from, rest, run);
        else split(radix, p, to, from, rest, run);
        *x = to, *other = from, run *= radix;
    }
}

/* ---- Bluestein's convolution ---- */

static void multiply(numbers x, numbers by, int64_t length, int64_t rows) {
    for (int64_t k = 0; k < length; k++) {
        for (int64_t at = k * rows; at < (k + 1) * rows; at++) {
            const number a = x.real[at], b = x.imaginary[at];
            x.real[at] = a * by.real[k] - b * by.imaginary[k], x.imaginary[at] = a * by.imaginary[k] + b * by.real[k];
        }
    }
}

static void convolve(const plan *p, int64_t length, numbers *x, numbers *other, int64_t rows) {
    multiply(*x, p->chirp, length, rows);
    for (int64_t at = length * rows; at < p->length * rows; at++) x->real[at] = x->imaginary[at] = 0;
    transform(p, x, other, rows);
    multiply(*x, p->filter, p->length, rows);
    *x = swapped(*x); /* with its parts swapped before and after, a transform is the inverse */
    transform(p, x, other, rows);
    *x = swapped(*x);
    multiply(*x, p->chirp, length, rows);
}

static void make_filter(const plan *p, int64_t length, numbers other) {
    numbers x = p->filter;
    for (int64_t k = 0; k < p->length; k++) {
        const int64_t apart = lw_lesser(k, p->length - k);
        x.real[k] = apart < length ? p->chirp.real[apart] / p->length : 0;
        x.imaginary[k] = apart < length ? -p->chirp.imaginary[apart] / p->length : 0;
    }
    transform(p, &x, &other, 1);
    for (int64_t k = 0; k < p->length; k++) p->filter.real[k] = x.real[k], p->filter.imaginary[k] = x.imaginary[k];
}

/* ---- The problem ---- */

/* In float32, each root but the first of a run is the last one turned by a step, which float64 does closely enough. */
static void fill_roots(numbers roots, int64_t length, int64_t first) {
    const double step = -2 * M_PI / length, step_cosine = cos(step), step_sine = sin(step);
    double cosine = 0, sine = 0;
    for (int64_t k = first; k < lw_lesser(first + ROOTS_AT_ONCE, length); k++) {
        if (k == first || sizeof(number) == sizeof(double)) cosine = cos(step * k), sine = sin(step * k);
        roots.real[k] = cosine, roots.imaginary[k] = sine;
        const double turned = cosine * step_cosine - sine * step_sine;
        sine = cosine * step_sine + sine * step_cosine, cosine = turned;
    }
}

static plan make_plan(lw_thread *thread, int64_t length, number **spare) {
    int64_t rest = length;
    while (rest > 1 && first_factor(rest) <= LARGEST_RADIX) rest /= first_factor(rest);
    plan p = {.length = rest == 1 ? length : 1};
    while (rest > 1 && p.length < 2 * length - 1) p.length *= 2;
    p.roots = take(spare, p.length);
    if (rest > 1) p.chirp = take(spare, length), p.filter = take(spare, p.length);

    LW_FOR_TASKS(task, thread, lw_parts(p.length, ROOTS_AT_ONCE)) {
        fill_roots(p.roots, p.length, task * ROOTS_AT_ONCE);
        for (int64_t k = task * ROOTS_AT_ONCE; rest > 1 && k < lw_lesser((task + 1) * ROOTS_AT_ONCE, length); k++) {
            const double angle = -M_PI * (k * k % (2 * length)) / length;
            p.chirp.real[k] = cos(angle), p.chirp.imaginary[k] = sin(angle);
        }
    }
    lw_barrier(thread);
    if (rest > 1) {
        const numbers other = take(spare, p.length);
        LW_FOR_TASKS(task, thread, 1) make_filter(&p, length, other);
        lw_barrier(thread);
    }
    return p;
}

static void transform_rows(const lw_fourier_problem *f, const plan *p, lw_range rows, number *memory) {
    numbers x = take(&memory, p->length * rows.count), other = take(&memory, p->length * rows.count);
    for (int64_t r = 0; r < rows.count; r++) {
        for (int64_t k = 0, from = (rows.first + r) * f->length; k < f->length; k++, from++) {
            x.real[k * rows.count + r] = ((const number *)f->real)[from];
            x.imaginary[k * rows.count + r] = f->imaginary ? ((const number *)f->imaginary)[from] : 0;
        }
    }
    if (f->inverse) x = swapped(x);
    if (p->chirp.real) convolve(p, f->length, &x, &other, rows.count);
    else transform(p, &x, &other, rows.count);
    if (f->inverse) x = swapped(x);
    for (int64_t r = 0; r < rows.count; r++) {
        for (int64_t k = 0, to = (rows.first + r) * f->kept; k < f->kept; k++, to++) {
            ((number *)f->real_result)[to] = x.real[k * rows.count + r];
            ((number *)f->imaginary_result)[to] = x.imaginary[k * rows.count + r];
        }
    }
}

static void run(lw_thread *thread, const lw_fourier_problem *f) {
    if (f->rows == 0 || f->length == 0) return;
    number *spare = f->spare;
    const plan p = make_plan(thread, f->length, &spare);
    const int64_t of_a_row = 4 * (p.length + LANES), fitting = LW_SCRATCH_BYTES / sizeof(number) / of_a_row;
    const int64_t together = lw_greater(lw_lesser(fitting, lw_lesser(lw_parts(f->rows, thread->count), LANES)), 1);
    const int64_t groups = lw_parts(f->rows, together), tasks = fitting ? groups : lw_lesser(groups, MOST_LONG_ROWS);
    LW_FOR_TASKS(task, thread, tasks) {
        for (int64_t first = task * together; first < f->rows; first += tasks * together)
            transform_rows(f, &p, (lw_range){first, lw_lesser(f->rows - first, together)},
                           fitting ? thread->scratch : spare + task * of_a_row);
    }
}
