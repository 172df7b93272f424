/* What a package's library has beside its program: the checks on a call, and a way to make one without Python. */
#ifndef LW_PACKAGE_H
#define LW_PACKAGE_H

#include "lampwork.h"
#include "program.h"

/* ---- What a loader sees. It is part of the package format ---- */

typedef struct {
    lw_signature signature;
    int32_t symbol_count, weight_count;
    const int64_t *weight_offsets; /* in the member that holds them. A negative one is ~(its offset in the zeros) */
    int64_t weights_bytes;
    bool writes_weights, needs_torch;
} lw_description;

/* Gives the memory of one output, whose layout is filled in; or NULL if it cannot, or there are no elements. */
typedef void *lw_allocate_output(void *context, int32_t output, const lw_tensor *layout);

typedef struct {
    const lw_host *host;
    void *const *weights;
    const lw_tensor *inputs;
    lw_allocate_output *allocate;
    void *context;
    int64_t threads;
} lw_invocation;

LW_EXPORT const lw_description *lw_describe(void);

typedef struct {
    int64_t offset, bytes; /* the offset is as in `weight_offsets` */
} lw_span;

typedef struct {
    const char *name;
    const lw_span *state; /* the weights that any of the package's functions writes to */
    int64_t state_count;
} lw_function_description;

/* An older library lacks it. */
LW_EXPORT const lw_function_description *lw_describe_function(void);

/* Checks the inputs' types and sizes, and gives each symbol its value. */
LW_EXPORT bool lw_read_sizes(const lw_tensor *inputs, int64_t *symbols, lw_error *error);

/* The weights that the file leaves out lie in this many zeros, which the loader maps. Format 1 lacks the function. */
LW_EXPORT int64_t lw_zero_bytes(void);

/* A frozen package has constants, which `lw_freeze` works out from an invocation's weights. Their memory is the
 * loader's: aligned to a page, with its address after those of the weights. A library may lack both functions. */
LW_EXPORT int64_t lw_constant_bytes(void);
LW_EXPORT bool lw_freeze(const lw_invocation *invocation, lw_error *error);

LW_EXPORT bool lw_invoke(const lw_invocation *invocation, lw_error *error);

/* An `lw_allocate_output` whose context is an array with the address of each output. An older library lacks it. */
LW_EXPORT void *lw_given_output(void *context, int32_t output, const lw_tensor *layout);

/* ---- What generated code defines ---- */

/* A size of an input is `factor * symbol + offset`. A dimension of -1 stands for the number that the input holds. */
typedef struct {
    int32_t input, dimension;
    int64_t factor, offset, least, most;
} lw_symbol_source;

/* A size that is negative is the complement of the slot that holds it. */
typedef struct {
    int32_t slot, request; /* the request is -1 for an output that is allocated first of all */
    int64_t shape[LW_MOST_DIMENSIONS], strides[LW_MOST_DIMENSIONS];
} lw_output_plan;

typedef struct {
    const char *kind, *message; /* each {} in the message takes one of the check's numbers */
    int32_t details;
} lw_failure;

typedef struct {
    lw_description description;
    const lw_symbol_source *symbols;
    void (*lay_out)(const int64_t *symbols, int32_t input, lw_tensor *expected);
    const char *(*broken_relation)(const int64_t *symbols); /* its text, or NULL */
    const int32_t *arguments; /* for each of the program's tensors, an input or the complement of a weight */
    int32_t argument_count, slot_count;
    const lw_output_plan *outputs;
    const lw_failure *failures;
    const int64_t *constant_offsets;
    int64_t constant_count, constant_bytes, zero_bytes;
    lw_function_description function;
} lw_package;

extern const lw_package lw_this_package;

#endif
