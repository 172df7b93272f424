/* Runs a package with no Python: prints its signature, calls it on made-up inputs, and prints the start of each output.
 *
 *     unzip model.lwp -d model
 *     cc -O2 -Imodel/source run_package.c model/source/loader.c -ldl -pthread -o run_package
 *     ./run_package model.lwp 8        # every size that may vary is 8
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "lampwork.h"

static void print_port(const char *role, const lw_port *port) {
    printf("%s %s [", role, port->name);
    for (int d = 0; d < port->rank; d++) {
        if (d) printf(", ");
        if (port->shape[d] < 0) printf("any");
        else printf("%" PRId64, port->shape[d]);
    }
    printf("]%s\n", port->is_written ? ", written" : "");
}

/* Floats count up in eighths. All else is zero, which is a valid index. */
static lw_tensor make_input(const lw_port *port, int64_t varying_size) {
    int64_t shape[LW_MOST_DIMENSIONS] = {0}, count = 1;
    for (int d = 0; d < port->rank; d++) count *= shape[d] = port->shape[d] < 0 ? varying_size : port->shape[d];
    void *data = calloc(count, port->dtype & 0xff);
    for (int64_t i = 0; data && port->dtype == LW_DTYPE_FLOAT32 && i < count; i++) ((float *)data)[i] = i % 8 / 8.0f;
    return lw_dense(data, port->dtype, port->rank, shape);
}

/* An output need not be in row-major order, so this goes by its strides. */
static void print_start(const char *name, const lw_tensor *t) {
    int64_t count = 1;
    for (int d = 0; d < t->rank; d++) count *= t->shape[d];
    printf("%s =", name);
    for (int64_t i = 0; i < count && i < 6; i++) {
        int64_t at = 0, rest = i;
        for (int d = t->rank - 1; d >= 0; rest /= t->shape[d--]) at += rest % t->shape[d] * t->strides[d];
        if (t->dtype == LW_DTYPE_FLOAT32) printf(" %.9g", ((float *)t->data)[at]);
        else if (t->dtype == LW_DTYPE_INT64) printf(" %" PRId64, ((int64_t *)t->data)[at]);
        else printf(" ?");
    }
    printf(count > 6 ? " ...\n" : "\n");
}

int main(int argc, char **argv) {
    const int64_t varying_size = argc == 3 ? atoll(argv[2]) : 2;
    if (argc < 2 || argc > 3 || varying_size < 1) {
        fprintf(stderr, "usage: %s model.lwp [size]\n", argv[0]);
        return 2;
    }
    lw_error error;
    lw_model *model = lw_open(argv[1], 0, &error);
    if (!model) {
        fprintf(stderr, "%s: %s\n", error.kind, error.message);
        return 1;
    }

    const lw_signature *signature = lw_signature_of(model);
    const int input_count = signature->input_count, output_count = signature->output_count;
    lw_tensor inputs[input_count + 1], outputs[output_count + 1]; /* an array may not be empty */
    for (int n = 0; n < input_count; n++) {
        print_port("input", &signature->inputs[n]);
        inputs[n] = make_input(&signature->inputs[n], varying_size);
    }
    for (int n = 0; n < output_count; n++) print_port("output", &signature->outputs[n]);

    const bool went_well = lw_call_model(model, inputs, input_count, outputs, output_count, &error);
    if (!went_well) fprintf(stderr, "%s: %s\n", error.kind, error.message);
    for (int n = 0; went_well && n < output_count; n++) {
        print_start(signature->outputs[n].name, &outputs[n]);
        free(outputs[n].data);
    }
    for (int n = 0; n < input_count; n++) free(inputs[n].data);
    lw_close(model);
    return !went_well;
}
