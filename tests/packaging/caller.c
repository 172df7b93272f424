/* Uses lampwork.h as `c_caller.py` tells it to. Commands come on stdin, and each is answered by one line of JSON.
 *
 *     open SLOT THREADS PATH
 *     close SLOT
 *     call SLOT CALLERS REPEATS OUTPUTS INPUTS, and for each input: DTYPE RANK (SIZE STRIDE)... FIRST BYTES HEX
 *
 * An input has exactly BYTES of memory, so that a sanitiser sees any stray access. Its first element is at byte FIRST.
 */
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lampwork.h"

enum { MOST = 8 };

static lw_model *models[MOST];

static int64_t read_number(void) {
    int64_t number;
    if (scanf("%" SCNd64, &number) != 1) abort();
    return number;
}

static void print_bytes(const void *data, int64_t count) {
    putchar('"');
    for (int64_t i = 0; i < count; i++) printf("%02x", ((const unsigned char *)data)[i]);
    putchar('"');
}

static void print_error(const lw_error *error) {
    printf("{\"kind\": \"%s\", \"message\": ", error->kind);
    print_bytes(error->message, strlen(error->message));
    printf("}");
}

static int64_t bytes_of(const lw_tensor *t) {
    int64_t bytes = t->dtype & 0xff;
    for (int d = 0; d < t->rank; d++) bytes *= t->shape[d];
    return bytes;
}

static void print_tensor(const lw_tensor *t) {
    printf("[%d, [", (int)t->dtype);
    for (int d = 0; d < t->rank; d++) printf("%s[%" PRId64 ", %" PRId64 "]", d ? ", " : "", t->shape[d], t->strides[d]);
    printf("], ");
    print_bytes(t->data, bytes_of(t));
    printf("]");
}

typedef struct {
    lw_model *model;
    int repeats, input_count, output_count;
    lw_tensor inputs[MOST], outputs[MOST];
    lw_error error;
    bool went_well;
} job;

static void *work(void *argument) {
    job *j = argument;
    for (int repeat = 0; repeat < j->repeats; repeat++) {
        for (int n = 0; j->went_well && n < j->output_count; n++) free(j->outputs[n].data);
        j->went_well = lw_call_model(j->model, j->inputs, j->input_count, j->outputs, j->output_count, &j->error);
        if (!j->went_well) break;
    }
    return NULL;
}

static unsigned char *read_input(lw_tensor *t, int64_t *bytes) {
    t->dtype = (lw_dtype)read_number();
    t->rank = read_number();
    for (int d = 0; d < t->rank; d++) {
        t->shape[d] = read_number();
        t->strides[d] = read_number();
    }
    const int64_t first = read_number();
    unsigned char *memory = (*bytes = read_number()) ? malloc(*bytes) : NULL;
    for (int64_t i = 0; i < *bytes; i++)
        if (scanf("%2hhx", memory + i) != 1) abort();
    t->data = memory ? memory + first : NULL;
    return memory;
}

static void call(lw_model *model) {
    job jobs[MOST], first = {.model = model};
    pthread_t threads[MOST];
    unsigned char *memories[MOST];
    int64_t bytes[MOST];
    const int callers = read_number();
    first.repeats = read_number();
    first.output_count = read_number();
    first.input_count = read_number();
    for (int n = 0; n < first.input_count; n++) memories[n] = read_input(first.inputs + n, bytes + n);

    for (int c = 0; c < callers; c++) {
        jobs[c] = first;
        if (pthread_create(threads + c, NULL, work, jobs + c)) abort();
    }
    printf("{\"callers\": [");
    for (int c = 0; c < callers; c++) {
        pthread_join(threads[c], NULL);
        if (c) printf(", ");
        if (!jobs[c].went_well) {
            print_error(&jobs[c].error);
            continue;
        }
        printf("[");
        for (int n = 0; n < first.output_count; n++) {
            if (n) printf(", ");
            print_tensor(jobs[c].outputs + n);
            free(jobs[c].outputs[n].data);
        }
        printf("]");
    }
    printf("], \"inputs\": [");
    for (int n = 0; n < first.input_count; n++) {
        if (n) printf(", ");
        print_bytes(memories[n], bytes[n]);
        free(memories[n]);
    }
    printf("]}");
}

static void open_model(lw_model **model) {
    char path[4096];
    lw_error error;
    const int threads = read_number();
    if (scanf(" %4095[^\n]", path) != 1) abort();
    if ((*model = lw_open(path, threads, &error))) printf("{}");
    else print_error(&error);
}

int main(void) {
    for (char command[8]; scanf("%7s", command) == 1; putchar('\n'), fflush(stdout)) {
        lw_model **model = models + read_number();
        if (!strcmp(command, "call")) {
            call(*model);
            continue;
        }
        lw_close(*model);
        *model = NULL;
        if (!strcmp(command, "open")) open_model(model);
        else printf("{}");
    }
    for (int n = 0; n < MOST; n++) lw_close(models[n]);
    return 0;
}
