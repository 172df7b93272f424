/* Launches the kernels of one stage of a program on a GPU. It needs no CUDA headers, and links to no CUDA library.
 *
 * A stage that is called again with nearly the same addresses and sizes is launched as a CUDA graph, in which the
 * kernels that differ are updated. So nothing is copied to fixed addresses, and no memory is held between calls. The
 * graph has only the dependences that the data has, which lets small kernels run side by side.
 */
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define LW_EXPORT __attribute__((visibility("default")))

/* ---- The driver ---- */

typedef struct {
    void *function;
    unsigned grid[3], block[3], shared_bytes;
    void **parameters, **extra, *unused[2];
} node_parameters;

typedef struct {
    int id;
    _Alignas(8) int value[16];
} launch_attribute;

typedef struct {
    unsigned grid[3], block[3], shared_bytes;
    void *stream;
    launch_attribute *attributes;
    unsigned attribute_count;
} launch_config;

typedef struct {
    unsigned char from_port, to_port, type, reserved[5];
} edge_data;

enum { INVALID_VALUE = 1, PROGRAMMATIC = 1, PROGRAMMATIC_SERIALIZATION = 6, BUFFER_POINTER = 1, BUFFER_SIZE = 2 };

#define DRIVER_FUNCTIONS(X)                                                               \
    X(cuCtxGetCurrent, void **)                                                           \
    X(cuCtxPushCurrent_v2, void *)                                                        \
    X(cuCtxPopCurrent_v2, void **)                                                        \
    X(cuLaunchKernelEx, const launch_config *, void *, void **, void **)                  \
    X(cuStreamIsCapturing, void *, int *)                                                 \
    X(cuGraphCreate, void **, unsigned)                                                   \
    X(cuGraphAddKernelNode_v2, void **, void *, void **, size_t, const node_parameters *) \
    X(cuGraphAddDependencies_v2, void *, void **, void **, const edge_data *, size_t)     \
    X(cuGraphInstantiateWithFlags, void **, void *, unsigned long long)                   \
    X(cuGraphExecKernelNodeSetParams_v2, void *, void *, const node_parameters *)         \
    X(cuGraphLaunch, void *, void *)                                                      \
    X(cuGraphExecDestroy, void *)                                                         \
    X(cuGraphDestroy, void *)
#define AS_FIELD(name, ...) int (*name)(__VA_ARGS__);
#define AS_TEXT(name, ...) #name " "

/* The caller looks the functions up by these names. A driver before CUDA 12.3 lacks one, and gets no graphs. */
LW_EXPORT const char *lw_driver_functions = DRIVER_FUNCTIONS(AS_TEXT);
typedef struct {
    DRIVER_FUNCTIONS(AS_FIELD)
} lw_driver;

/* ---- A batch of launches ---- */

typedef struct {
    void *function;
    int64_t threads, shared_bytes;
} lw_kernel;

/* A launch's words: then come its parameters, and the two null pointers that Triton's kernels take after them. */
enum { KERNEL, PROGRAMS, FIRST_PARAMETER, SCRATCH_POINTERS = 2 };

enum {
    MOST_GRAPHS = 128, /* a repeated block needs one for each set of weights */
    FEWEST_LAUNCHES_IN_A_GRAPH = 3,
    SHARE_WORTH_UPDATING = 3, /* an update costs about as much as a launch */
};

typedef struct {
    const int32_t *slots, *after; /* two slots for each word */
    int32_t words, waits, first_word;
} launch;

/* A call that has been seen. It gets a graph when one like it comes. */
typedef struct {
    int64_t *words, last_use;
    void *graph, *executable, **nodes;
} sighting;

typedef struct {
    const lw_driver *driver;
    void *context;
    const lw_kernel *kernels;
    bool starts_early; /* whether its kernels may begin before those that they wait for have ended */
    bool takes_graphs;
    launch *launches;
    int count, word_count;
    int64_t *words, calls;
    sighting seen[MOST_GRAPHS];
    pthread_mutex_t lock;
} lw_batch;

static void drop_graph(const lw_driver *driver, sighting *seen) {
    if (seen->executable) driver->cuGraphExecDestroy(seen->executable);
    if (seen->graph) driver->cuGraphDestroy(seen->graph);
    free(seen->nodes);
    seen->graph = seen->executable = seen->nodes = NULL;
}

LW_EXPORT void lw_free_batch(lw_batch *batch) {
    for (int i = 0; i < MOST_GRAPHS; i++) {
        drop_graph(batch->driver, batch->seen + i);
        free(batch->seen[i].words);
    }
    free(batch->launches);
    free(batch->words);
    free(batch);
}

/* It borrows the arrays. `runtime/gpu/stages.py` writes the table. */
LW_EXPORT lw_batch *lw_new_batch(const lw_driver *driver, void *context, const lw_kernel *kernels, const int32_t *table,
                                 int length, int starts_early) {
    lw_batch *batch = malloc(sizeof *batch);
    if (!batch) return NULL;
    *batch = (lw_batch){driver, context, kernels, starts_early, .lock = PTHREAD_MUTEX_INITIALIZER};
    batch->launches = calloc(length / (2 + 2 * FIRST_PARAMETER), sizeof(launch));
    batch->words = calloc(length, sizeof(int64_t));
    if (!batch->launches || !batch->words) return lw_free_batch(batch), NULL;
    for (const int32_t *row = table; row < table + length; row += 2 + 2 * row[0] + row[1]) {
        batch->launches[batch->count++] = (launch){row + 2, row + 2 + 2 * row[0], row[0], row[1], batch->word_count};
        batch->word_count += row[0] + SCRATCH_POINTERS;
    }
    batch->takes_graphs = driver->cuGraphAddDependencies_v2 && batch->count >= FEWEST_LAUNCHES_IN_A_GRAPH;
    return batch;
}

/* The parameters go as one buffer, so that the driver compares its size with what the kernel takes. */
typedef struct {
    size_t bytes;
    void *extra[5];
    node_parameters node;
} description;

static const node_parameters *describe(const lw_batch *batch, int number, description *out) {
    const launch *launch = batch->launches + number;
    int64_t *words = batch->words + launch->first_word;
    const lw_kernel *kernel = batch->kernels + words[KERNEL];
    *out = (description){
        (launch->words - FIRST_PARAMETER + SCRATCH_POINTERS) * sizeof(int64_t),
        {(void *)BUFFER_POINTER, words + FIRST_PARAMETER, (void *)BUFFER_SIZE, &out->bytes},
        {kernel->function, {words[PROGRAMS], 1, 1}, {kernel->threads, 1, 1}, kernel->shared_bytes, NULL, out->extra},
    };
    return &out->node;
}

static int launch_one_by_one(const lw_batch *batch, void *stream) {
    launch_attribute early = {PROGRAMMATIC_SERIALIZATION, {true}};
    bool follows_ours = false;
    for (int i = 0; i < batch->count; i++) {
        description described;
        const node_parameters *node = describe(batch, i, &described);
        if (!node->grid[0]) continue;
        const launch_config config = {
            {node->grid[0], 1, 1}, {node->block[0], 1, 1}, node->shared_bytes, stream, &early, follows_ours,
        };
        const int status = batch->driver->cuLaunchKernelEx(&config, node->function, NULL, node->extra);
        if (status) return status;
        follows_ours = batch->starts_early;
    }
    return 0;
}

/* ---- Graphs ---- */

static bool differs(const lw_batch *batch, const sighting *seen, int number) {
    const launch *launch = batch->launches + number;
    return memcmp(seen->words + launch->first_word, batch->words + launch->first_word, launch->words * sizeof(int64_t));
}

/* How many launches would need an update. It stops counting at `limit`, which it also gives for another kernel. */
static int distance(const lw_batch *batch, const sighting *seen, int limit) {
    int count = 0;
    for (int i = 0; i < batch->count && count < limit; i++) {
        const int kernel = batch->launches[i].first_word + KERNEL;
        count = seen->words[kernel] != batch->words[kernel] ? limit : count + differs(batch, seen, i);
    }
    return count;
}

/* The nearest call that is near enough. If there is none, this one is remembered in place of the oldest. */
static sighting *recall(lw_batch *batch) {
    sighting *nearest = NULL, *oldest = batch->seen;
    int least = batch->count / SHARE_WORTH_UPDATING + 1;
    for (sighting *seen = batch->seen; seen < batch->seen + MOST_GRAPHS && least; seen++) {
        if (seen->last_use < oldest->last_use) oldest = seen;
        if (!seen->words) break;
        const int found = distance(batch, seen, least);
        if (found < least) nearest = seen, least = found;
    }
    if (!nearest) {
        drop_graph(batch->driver, oldest);
        if (!oldest->words && !(oldest->words = malloc(batch->word_count * sizeof(int64_t)))) return NULL;
        memcpy(oldest->words, batch->words, batch->word_count * sizeof(int64_t));
    }
    (nearest ? nearest : oldest)->last_use = ++batch->calls;
    return nearest;
}

static bool build_graph(const lw_batch *batch, sighting *seen) {
    const lw_driver *driver = batch->driver;
    const edge_data edge = {.from_port = PROGRAMMATIC * batch->starts_early, .type = PROGRAMMATIC * batch->starts_early};
    void **nodes = seen->nodes = calloc(batch->count, sizeof(void *));
    if (!nodes || driver->cuGraphCreate(&seen->graph, 0)) return false;
    for (int i = 0; i < batch->count; i++) {
        description described;
        if (driver->cuGraphAddKernelNode_v2(nodes + i, seen->graph, NULL, 0, describe(batch, i, &described))) return false;
        for (int j = 0; j < batch->launches[i].waits; j++)
            if (driver->cuGraphAddDependencies_v2(seen->graph, nodes + batch->launches[i].after[j], nodes + i, &edge, 1))
                return false;
    }
    return !driver->cuGraphInstantiateWithFlags(&seen->executable, seen->graph, 0);
}

static bool update_graph(const lw_batch *batch, const sighting *seen) {
    for (int i = 0; i < batch->count; i++) {
        description described;
        if (differs(batch, seen, i) && batch->driver->cuGraphExecKernelNodeSetParams_v2(
                                           seen->executable, seen->nodes[i], describe(batch, i, &described)))
            return false;
    }
    return true;
}

static int launch_all(lw_batch *batch, const int64_t *slots, void *stream) {
    bool skips = false;
    for (const launch *launch = batch->launches; launch < batch->launches + batch->count; launch++) {
        int64_t *words = batch->words + launch->first_word;
        for (int i = 0; i < launch->words; i++) words[i] = slots[launch->slots[2 * i]] + slots[launch->slots[2 * i + 1]];
        if (words[PROGRAMS] < 0 || words[PROGRAMS] > INT32_MAX) return INVALID_VALUE;
        skips |= !words[PROGRAMS];
    }
    int is_capturing = true;
    if (batch->takes_graphs && !skips) batch->driver->cuStreamIsCapturing(stream, &is_capturing);
    sighting *seen = is_capturing ? NULL : recall(batch);
    if (!seen) return launch_one_by_one(batch, stream);
    if (!(seen->executable ? update_graph(batch, seen) : build_graph(batch, seen))) {
        drop_graph(batch->driver, seen);
        batch->takes_graphs = false;
        return launch_one_by_one(batch, stream);
    }
    memcpy(seen->words, batch->words, batch->word_count * sizeof(int64_t));
    return batch->driver->cuGraphLaunch(seen->executable, stream);
}

/* Returns the driver's status. The calling thread may have another device's context, or none yet. */
LW_EXPORT int lw_launch(lw_batch *batch, const int64_t *slots, void *stream) {
    void *current;
    int status = batch->driver->cuCtxGetCurrent(&current);
    if (status || (current != batch->context && (status = batch->driver->cuCtxPushCurrent_v2(batch->context))))
        return status;
    pthread_mutex_lock(&batch->lock);
    status = launch_all(batch, slots, stream);
    pthread_mutex_unlock(&batch->lock);
    if (current != batch->context) batch->driver->cuCtxPopCurrent_v2(&current);
    return status;
}
