/* One call of a package: checks the inputs, lays them out as the program wants, and allocates the outputs. */
#include "package.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const lw_package *const package = &lw_this_package;
static const lw_signature *const signature = &lw_this_package.description.signature;

#define LARGEST_SIZE (INT64_C(1) << 48)

const lw_description *lw_describe(void) { return &package->description; }
const lw_function_description *lw_describe_function(void) { return &package->function; }

static __attribute__((format(printf, 3, 4))) bool fail(lw_error *error, const char *kind, const char *format, ...) {
    va_list details;
    va_start(details, format);
    snprintf(error->kind, sizeof error->kind, "%s", kind);
    vsnprintf(error->message, sizeof error->message, format, details);
    va_end(details);
    return false;
}

#define REFUSE(format, ...) return fail(error, "ValueError", "input %s " format, port->name, __VA_ARGS__)

/* ---- Checks ---- */

static int64_t element_bytes(lw_dtype dtype) { return dtype & 0xff; }

static const char *dtype_name(lw_dtype dtype, char name[16]) {
    static const char *const KINDS[] = {"bool", "uint", "int", "float", "bfloat", "complex"};
    if ((unsigned)dtype >> 8 >= sizeof KINDS / sizeof *KINDS || !element_bytes(dtype)) return "no known dtype";
    snprintf(name, 16, dtype == LW_DTYPE_BOOL ? "%s" : "%s%d", KINDS[dtype >> 8], 8 * (int)element_bytes(dtype));
    return name;
}

static int64_t count_elements(const lw_tensor *t) {
    int64_t count = 1;
    for (int d = 0; d < t->rank; d++) count *= t->shape[d];
    return count;
}

static bool check_type(const lw_port *port, const lw_tensor *t, lw_error *error) {
    char names[2][16];
    if (t->dtype != port->dtype)
        REFUSE("must be %s, not %s", dtype_name(port->dtype, names[0]), dtype_name(t->dtype, names[1]));
    if (t->rank != port->rank) REFUSE("must have %d dimensions, not %d", port->rank, t->rank);
    double elements = 1;
    for (int d = 0; d < t->rank; d++) {
        if (t->shape[d] < 0 || t->shape[d] > LARGEST_SIZE || (elements *= t->shape[d]) > LARGEST_SIZE)
            REFUSE("has an impossible size, %" PRId64 ", in dimension %d", t->shape[d], d);
    }
    if (!t->data && elements > 0) REFUSE("has %.0f elements and no memory", elements);
    return true;
}

static bool read_symbol(const lw_symbol_source *s, const lw_tensor *inputs, int64_t *symbol, lw_error *error) {
    const lw_port *port = signature->inputs + s->input;
    int64_t size;
    char what[48] = "must be";
    if (s->dimension < 0) memcpy(&size, inputs[s->input].data, sizeof size);
    else size = inputs[s->input].shape[s->dimension];
    if (size >= s->least && size <= s->most && (size - s->offset) % s->factor == 0)
        return *symbol = (size - s->offset) / s->factor, true;

    if (s->dimension >= 0) snprintf(what, sizeof what, "must have in dimension %d a size", s->dimension);
    if (size < s->least) REFUSE("%s of at least %" PRId64 ", not %" PRId64, what, s->least, size);
    if (size > s->most) REFUSE("%s of at most %" PRId64 ", not %" PRId64, what, s->most, size);
    REFUSE("%s of the form %" PRId64 " * n + %" PRId64 ", not %" PRId64, what, s->factor, s->offset, size);
}

bool lw_read_sizes(const lw_tensor *inputs, int64_t *symbols, lw_error *error) {
    for (int i = 0; i < signature->input_count; i++)
        if (!check_type(signature->inputs + i, inputs + i, error)) return false;
    for (int s = 0; s < package->description.symbol_count; s++)
        if (!read_symbol(package->symbols + s, inputs, symbols + s, error)) return false;
    for (int i = 0; i < signature->input_count; i++) {
        const lw_port *port = signature->inputs + i;
        lw_tensor expected;
        package->lay_out(symbols, i, &expected);
        for (int d = 0; d < port->rank; d++)
            if (inputs[i].shape[d] != expected.shape[d])
                REFUSE("must have size %" PRId64 " in dimension %d%s, not %" PRId64, expected.shape[d], d,
                       port->shape[d] < 0 ? ", to match the other sizes" : "", inputs[i].shape[d]);
    }
    const char *relation = package->broken_relation(symbols);
    return relation ? fail(error, "ValueError", "the inputs must satisfy %s", relation) : true;
}

/* ---- Layouts ---- */

static bool is_laid_out_as(const lw_tensor *t, const lw_tensor *expected) {
    for (int d = 0; d < t->rank; d++)
        if (t->shape[d] > 1 && t->strides[d] != expected->strides[d]) return false;
    return (uintptr_t)t->data % element_bytes(t->dtype) == 0;
}

static void copy_from(int d, const lw_tensor *to, char *target, const lw_tensor *from, const char *source) {
    const int64_t bytes = element_bytes(from->dtype);
    if (d == from->rank) memcpy(target, source, bytes);
    else if (d == from->rank - 1 && to->strides[d] == 1 && from->strides[d] == 1)
        memcpy(target, source, bytes * from->shape[d]);
    else
        for (int64_t i = 0; i < from->shape[d]; i++)
            copy_from(d + 1, to, target + i * to->strides[d] * bytes, from, source + i * from->strides[d] * bytes);
}

static void copy(const lw_tensor *to, const lw_tensor *from) { copy_from(0, to, to->data, from, from->data); }

static bool overlap(const lw_tensor *a, const lw_tensor *b) {
    intptr_t first[2], end[2];
    for (int n = 0; n < 2; n++) {
        const lw_tensor *t = n ? b : a;
        first[n] = (intptr_t)t->data, end[n] = first[n] + element_bytes(t->dtype);
        for (int d = 0; d < t->rank; d++)
            (t->strides[d] < 0 ? first : end)[n] += (t->shape[d] - 1) * t->strides[d] * element_bytes(t->dtype);
    }
    return count_elements(a) && count_elements(b) && first[0] < end[1] && first[1] < end[0];
}

static bool check_written(const lw_tensor *inputs, int written, lw_error *error) {
    const lw_port *port = signature->inputs + written;
    for (int d = 0; d < port->rank; d++)
        if (inputs[written].shape[d] > 1 && inputs[written].strides[d] == 0)
            REFUSE("is written, so it must not be broadcast, as its dimension %d is", d);
    for (int i = 0; i < signature->input_count; i++)
        if (i != written && overlap(inputs + written, inputs + i))
            REFUSE("is written, so it must not overlap input %s", signature->inputs[i].name);
    return true;
}

/* ---- The call ---- */

typedef struct {
    const lw_invocation *invocation;
    lw_slot *slots;
} call;

static int allocate_outputs(void *context, int32_t request) {
    const call *c = context;
    for (int i = 0; i < signature->output_count; i++) {
        const lw_output_plan *plan = package->outputs + i;
        if (plan->request != request) continue;
        lw_tensor layout = {.dtype = signature->outputs[i].dtype, .rank = signature->outputs[i].rank};
        for (int d = 0; d < layout.rank; d++) {
            layout.shape[d] = plan->shape[d] < 0 ? c->slots[~plan->shape[d]].size : plan->shape[d];
            layout.strides[d] = plan->strides[d] < 0 ? c->slots[~plan->strides[d]].size : plan->strides[d];
        }
        c->slots[plan->slot].pointer = c->invocation->allocate(c->invocation->context, i, &layout);
        if (!c->slots[plan->slot].pointer && count_elements(&layout)) return 1;
    }
    c->slots[LW_STATUS_SLOT].size = LW_DONE;
    return 0;
}

static bool report(int status, const lw_slot *slots, lw_error *error) {
    if (status == LW_INTERRUPTED) return fail(error, "InterruptedError", "a signal stopped the call");
    if (status < 0) return fail(error, "MemoryError", "not enough memory for a call of the package");
    const lw_failure *failure = package->failures + status - 1;
    fail(error, failure->kind, "%s", failure->message);
    for (int n = 0; n < failure->details; n++) {
        const lw_error before = *error;
        const char *gap = strstr(before.message, "{}");
        if (gap)
            fail(error, before.kind, "%.*s%" PRId64 "%s", (int)(gap - before.message), before.message,
                 slots[LW_FIRST_DETAIL_SLOT + n].size, gap + 2);
    }
    return false;
}

/* Returns the next slot. */
static lw_slot *pass_tensors(const lw_invocation *v, const lw_tensor *inputs, lw_slot *slots) {
    lw_slot *next = slots + LW_FIRST_ARGUMENT_SLOT;
    for (const int32_t *a = package->arguments; a < package->arguments + package->argument_count; a++)
        next++->pointer = *a < 0 ? v->weights[~*a] : inputs ? inputs[*a].data : NULL;
    for (int64_t n = 0; n < package->constant_count; n++)
        next++->pointer = (char *)v->weights[package->description.weight_count] + package->constant_offsets[n];
    return next;
}

void *lw_given_output(void *context, int32_t output, const lw_tensor *layout) { return ((void **)context)[output]; }

int64_t lw_zero_bytes(void) { return package->zero_bytes; }

int64_t lw_constant_bytes(void) { return package->constant_bytes; }

bool lw_freeze(const lw_invocation *v, lw_error *error) {
    if (package->description.needs_torch) return true;
    lw_slot *slots = calloc(package->slot_count + 1, sizeof *slots);
    if (!slots) return report(LW_OUT_OF_MEMORY, NULL, error);
    pass_tensors(v, NULL, slots);
    const int status = lw_prepare(v->host, NULL, slots, (int)v->threads);
    const bool went_well = status == LW_DONE || report(status, slots, error);
    free(slots);
    return went_well;
}

/* `used` are the inputs as the program takes them. One that does not have the data of its input has a copy. */
static bool run(const lw_invocation *v, lw_tensor *used, int64_t *symbols, lw_slot *slots, lw_error *error) {
    if (!lw_read_sizes(v->inputs, symbols, error)) return false;
    for (int i = 0; i < signature->input_count; i++) {
        if (signature->inputs[i].is_written && !check_written(v->inputs, i, error)) return false;
        used[i] = v->inputs[i];
        package->lay_out(symbols, i, used + i);
        if (count_elements(used + i) == 0 || is_laid_out_as(v->inputs + i, used + i)) continue;
        if (!(used[i].data = malloc(count_elements(used + i) * element_bytes(used[i].dtype))))
            return report(LW_OUT_OF_MEMORY, slots, error);
        copy(used + i, v->inputs + i);
    }

    lw_slot *next = pass_tensors(v, used, slots);
    for (int s = 0; s < package->description.symbol_count; s++) next++->size = symbols[s];

    lw_host host = *v->host;
    host.serve = allocate_outputs;
    call c = {v, slots};
    const int status = allocate_outputs(&c, -1) ? LW_HOST_FAILED : lw_run(&host, &c, slots, (int)v->threads);
    for (int i = 0; i < signature->input_count; i++)
        if (signature->inputs[i].is_written && used[i].data != v->inputs[i].data) copy(v->inputs + i, used + i);
    return status == LW_DONE || report(status, slots, error);
}

bool lw_invoke(const lw_invocation *v, lw_error *error) {
    if (package->description.needs_torch) return fail(error, "PackageError", "this package runs operators in torch");
    const size_t inputs = signature->input_count, words = package->slot_count + package->description.symbol_count;
    lw_tensor *used = calloc(1, inputs * sizeof(lw_tensor) + words * sizeof(lw_slot));
    if (!used) return report(LW_OUT_OF_MEMORY, NULL, error);
    lw_slot *slots = (lw_slot *)(used + inputs);
    const bool went_well = run(v, used, &slots[package->slot_count].size, slots, error);
    for (size_t i = 0; i < inputs; i++)
        if (used[i].data != v->inputs[i].data) free(used[i].data);
    free(used);
    return went_well;
}
