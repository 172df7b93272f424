/* Runs a Lampwork package from C, with no Python and no torch. Compile loader.c, which lies beside this file:
 *
 *     cc -O2 main.c loader.c -ldl -pthread
 *
 * A package holds native code, so open only what you would trust as a program.
 */
#ifndef LAMPWORK_H
#define LAMPWORK_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { LW_PACKAGE_FORMAT = 3, LW_MOST_DIMENSIONS = 12 };

/* The low byte is the size of an element. */
typedef enum {
    LW_DTYPE_BOOL = 0x001,
    LW_DTYPE_UINT8 = 0x101, LW_DTYPE_UINT16 = 0x102, LW_DTYPE_UINT32 = 0x104, LW_DTYPE_UINT64 = 0x108,
    LW_DTYPE_INT8 = 0x201, LW_DTYPE_INT16 = 0x202, LW_DTYPE_INT32 = 0x204, LW_DTYPE_INT64 = 0x208,
    LW_DTYPE_FLOAT16 = 0x302, LW_DTYPE_FLOAT32 = 0x304, LW_DTYPE_FLOAT64 = 0x308,
    LW_DTYPE_BFLOAT16 = 0x402,
    LW_DTYPE_COMPLEX64 = 0x508, LW_DTYPE_COMPLEX128 = 0x510,
} lw_dtype;

/* Strides count elements, and an input may have any. A number is a tensor of rank 0. */
typedef struct {
    void *data;
    lw_dtype dtype;
    int32_t rank;
    int64_t shape[LW_MOST_DIMENSIONS], strides[LW_MOST_DIMENSIONS];
} lw_tensor;

typedef struct {
    char kind[32]; /* the name of the exception that Python would raise, such as "ValueError" */
    char message[480];
} lw_error;

/* An input or an output. Nested ones are flattened, and named as in `batch['ids'][0]`. */
typedef struct {
    const char *name;
    lw_dtype dtype;
    int32_t rank;
    bool is_written;
    int64_t shape[LW_MOST_DIMENSIONS]; /* -1 where it varies */
} lw_port;

typedef struct {
    int32_t input_count, output_count;
    const lw_port *inputs, *outputs;
} lw_signature;

typedef struct lw_model lw_model;

/* Returns NULL and fills in `error` if it fails. A call takes `threads` threads, but no more than there are cores. With
 * 0 it takes one for each core, within the container's CPU quota. */
lw_model *lw_open(const char *path, int threads, lw_error *error);
void lw_close(lw_model *model);

/* Of the function `forward`, which is the only one of most packages. It is NULL if there is none. */
const lw_signature *lw_signature_of(const lw_model *model);

/* Calls `forward` in the model's own session. Returns false and fills in `error` if it fails. Otherwise each output's
 * data is the caller's, to `free`. Any number of threads may call one model. */
bool lw_call_model(lw_model *model, const lw_tensor *inputs, int input_count, lw_tensor *outputs, int output_count,
                   lw_error *error);

/* The name of a function, or NULL past the last. */
const char *lw_function_name(const lw_model *model, int number);
const lw_signature *lw_function_signature(const lw_model *model, const char *function); /* or NULL */

/* A session shares its model's weights, and has its own copy of each buffer that a function writes to. Calls of one
 * session take turns, if there is any such buffer. Free each session before closing its model. */
typedef struct lw_session lw_session;

lw_session *lw_new_session(lw_model *model, lw_error *error);      /* its buffers start as they were exported */
lw_session *lw_fork_session(lw_session *session, lw_error *error); /* its buffers start as copies of those */
bool lw_reset_session(lw_session *session, lw_error *error);
void lw_free_session(lw_session *session);

/* As `lw_call_model`, but an output that comes with data is written there. Such an output must have the right dtype, a
 * shape of at least as many elements as the result has, and memory apart from the inputs and the other outputs. Its
 * shape and strides become the result's. Set the data of the others to NULL. */
bool lw_call_function(lw_session *session, const char *function, const lw_tensor *inputs, int input_count,
                      lw_tensor *outputs, int output_count, lw_error *error);

/* A member of the package, such as "generation/tokenizer.json", which lasts until it is closed; or NULL. */
const void *lw_read_member(const lw_model *model, const char *name, uint64_t *bytes, lw_error *error);

/* A tensor in row-major order. The rank is at most LW_MOST_DIMENSIONS. */
lw_tensor lw_dense(void *data, lw_dtype dtype, int rank, const int64_t *shape);

#ifdef __cplusplus
}
#endif

#endif
