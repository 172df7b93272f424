/* The loop of `generation/` for one sequence, whose pages lie in order. Any source has the pages after those. */
#include "generate.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PAGE = 16, MOST_INPUTS = 16 };

typedef struct {
    const int64_t *items;
    int64_t count;
} list;

typedef struct {
    float weight;
    int32_t token;
} candidate;

struct lw_generator {
    lw_model *model;
    lw_session *session;
    int64_t *settings, vocabulary, max_length, longest_step, longest_source; /* -1 for a waveform */
    list start, forced_first, ends;
    bool recurs;
    int64_t *tokens, length, computed, source_length;
    int64_t *numbers; /* from 0 up, which serve as places, positions and pages */
    float *logits;
    candidate *candidates;
};

static bool refuse(lw_error *error, const char *kind, const char *message) {
    snprintf(error->kind, sizeof error->kind, "%s", kind);
    snprintf(error->message, sizeof error->message, "%s", message);
    return false;
}

static int64_t pages_for(int64_t tokens) { return (tokens + PAGE - 1) / PAGE; }

/* ---- Opening ---- */

/* The lists follow one another, each after its length. */
static list next_list(const int64_t **at) {
    const list found = {*at + 1, **at};
    *at += 1 + found.count;
    return found;
}

static bool prepare(lw_generator *g, lw_error *error) {
    uint64_t bytes;
    const void *stored = lw_read_member(g->model, "generation/settings", &bytes, error);
    if (!stored) return refuse(error, "PackageError", "the package is not a generator's, or is damaged");
    if (!(g->settings = malloc(bytes))) return refuse(error, "MemoryError", "not enough memory");
    const int64_t *at = memcpy(g->settings, stored, bytes);
    g->vocabulary = *at++, g->max_length = *at++, g->longest_step = *at++, g->longest_source = *at++;
    g->start = next_list(&at), g->forced_first = next_list(&at), g->ends = next_list(&at);
    if (g->longest_source < 0) return refuse(error, "PackageError", "the model takes a waveform, and not token ids");
    g->recurs = lw_function_signature(g->model, "decode");

    const int64_t places = (pages_for(g->max_length) + pages_for(g->longest_source)) * PAGE;
    g->tokens = calloc(g->max_length, sizeof *g->tokens), g->numbers = calloc(places + 1, sizeof *g->numbers);
    g->logits = calloc(g->vocabulary, sizeof *g->logits), g->candidates = calloc(g->vocabulary, sizeof *g->candidates);
    if (!(g->tokens && g->numbers && g->logits && g->candidates))
        return refuse(error, "MemoryError", "not enough memory");
    for (int64_t n = 0; n <= places; n++) g->numbers[n] = n;
    return (g->session = lw_new_session(g->model, error));
}

lw_generator *lw_new_generator(lw_model *model, lw_error *error) {
    lw_generator *g = calloc(1, sizeof *g);
    if (!g) return refuse(error, "MemoryError", "not enough memory"), NULL;
    g->model = model;
    return prepare(g, error) ? g : (lw_free_generator(g), NULL);
}

void lw_free_generator(lw_generator *g) {
    if (!g) return;
    lw_free_session(g->session);
    free(g->settings), free(g->tokens), free(g->numbers), free(g->logits), free(g->candidates), free(g);
}

/* ---- Steps ---- */

static lw_tensor input_named(const lw_generator *g, const lw_port *port, int64_t count) {
    const int64_t first = g->computed, end = first + count, source_page = pages_for(g->max_length), *n = g->numbers;
    const struct {
        const char *name;
        list value;
    } inputs[] = {
        {"tokens", {g->tokens + first, count}},
        {"positions", {n + first, count}},
        {"places", {n + first, count}},
        {"ends", {n + count, 1}},
        {"lengths", {n + end, 1}},
        {"table", {n, pages_for(end)}},
        {"wanted", {n + count - 1, 1}},
        {"slots", {n, 1}},
        {"earlier", {n, first}},
        {"source_lengths", {n + g->source_length, 1}},
        {"source_table", {n + source_page, pages_for(g->source_length)}},
        {"source_places", {n + source_page * PAGE, g->source_length}},
    };
    for (size_t i = 0; i < sizeof inputs / sizeof *inputs; i++) {
        const int64_t shape[] = {1, inputs[i].value.count};
        if (!strcmp(inputs[i].name, port->name))
            return lw_dense((void *)inputs[i].value.items, LW_DTYPE_INT64, port->rank, shape + 2 - port->rank);
    }
    return (lw_tensor){0}; /* which the call refuses, by its name */
}

/* Leaves the logits of the last token. */
static bool catch_up(lw_generator *g, lw_error *error) {
    while (g->computed < g->length) {
        const int64_t left = g->length - g->computed, most = g->longest_step ? g->longest_step : 1;
        const int64_t count = left < most ? left : most;
        const char *function = g->recurs && count == 1 ? "decode" : "step";
        const lw_signature *signature = lw_function_signature(g->model, function);
        lw_tensor inputs[MOST_INPUTS], logits = lw_dense(g->logits, LW_DTYPE_FLOAT32, 1, &g->vocabulary);
        for (int i = 0; i < signature->input_count; i++) inputs[i] = input_named(g, signature->inputs + i, count);
        if (!lw_call_function(g->session, function, inputs, signature->input_count, &logits, 1, error)) return false;
        g->computed += count;
    }
    for (int64_t token = 0; token < g->vocabulary; token++)
        if (!(g->logits[token] < INFINITY))
            return refuse(error, "GenerationError", "the model's logits are NaN or infinite");
    return true;
}

static bool begin(lw_generator *g, const int64_t *prompt, int64_t count, lw_error *error) {
    if (g->longest_source) {
        g->source_length = count, g->computed = 0;
        const lw_port *ports = lw_function_signature(g->model, "encode")->inputs;
        const lw_tensor inputs[] = {lw_dense((void *)prompt, LW_DTYPE_INT64, 1, &count), input_named(g, ports + 1, 0)};
        if (!lw_call_function(g->session, "encode", inputs, 2, NULL, 0, error)) return false;
        prompt = g->start.items, count = g->start.count;
    }
    int64_t common = 0;
    while (common < g->computed && common < count - 1 && g->tokens[common] == prompt[common]) common++;
    if (g->recurs && (common < g->computed || !common)) { /* a state cannot go back */
        if (!lw_reset_session(g->session, error)) return false;
        common = 0;
    }
    memcpy(g->tokens, prompt, count * sizeof *prompt);
    g->length = count, g->computed = common;
    return true;
}

/* ---- Choosing ---- */

/* SplitMix64, as a number from 0 up to 1. */
static double next_random(uint64_t *state) {
    uint64_t z = *state += UINT64_C(0x9e3779b97f4a7c15);
    z = (z ^ z >> 30) * UINT64_C(0xbf58476d1ce4e5b9), z = (z ^ z >> 27) * UINT64_C(0x94d049bb133111eb);
    return (double)((z ^ z >> 31) >> 11) / (double)(UINT64_C(1) << 53);
}

static int heavier_first(const void *first, const void *second) {
    const candidate *a = first, *b = second;
    return a->weight != b->weight ? (a->weight < b->weight) - (a->weight > b->weight) : a->token - b->token;
}

static double total_of(const candidate *candidates, int64_t count) {
    double total = 0;
    for (int64_t n = 0; n < count; n++) total += candidates[n].weight;
    return total;
}

static int64_t choose(lw_generator *g, const lw_sampling *s, uint64_t *random) {
    int64_t best = 0, count = 0, n = 0;
    for (int64_t token = 1; token < g->vocabulary; token++) best = g->logits[token] > g->logits[best] ? token : best;
    if (!(s->temperature > 0) || g->logits[best] == -INFINITY) return best;

    candidate *c = g->candidates;
    for (int32_t token = 0; token < g->vocabulary; token++) {
        const float weight = expf((g->logits[token] - g->logits[best]) / s->temperature);
        if (weight > 1e-9f) c[count++] = (candidate){weight, token}; /* the rest would take most of the sorting */
    }
    if (s->top_k || s->top_p > 0 || s->min_p > 0) qsort(c, count, sizeof *c, heavier_first);
    if (s->top_k && s->top_k < count) count = s->top_k;
    const double wanted = s->top_p > 0 ? s->top_p * total_of(c, count) : INFINITY;
    for (double sum = 0; n < count && sum < wanted && c[n].weight >= s->min_p;) sum += c[n++].weight;
    double left = next_random(random) * total_of(c, count = n);
    for (n = 0; n < count - 1 && (left -= c[n].weight) >= 0;) n++;
    return c[n].token;
}

static bool contains(list tokens, int64_t token) {
    for (int64_t n = 0; n < tokens.count; n++)
        if (tokens.items[n] == token) return true;
    return false;
}

static bool check(const lw_generator *g, const int64_t *prompt, int64_t count, const lw_sampling *s, lw_error *error) {
    if (count < 1 || count > (g->longest_source ? g->longest_source : g->max_length))
        return refuse(error, "ValueError", "the prompt is empty, or has more tokens than the model takes");
    for (int64_t n = 0; n < count; n++)
        if (prompt[n] < 0 || prompt[n] >= g->vocabulary)
            return refuse(error, "ValueError", "the prompt has a token that is not in the vocabulary");
    const bool are_shares = s->top_p >= 0 && s->top_p <= 1 && s->min_p >= 0 && s->min_p <= 1;
    return (are_shares && s->max_new_tokens >= 0 && s->temperature >= 0 && s->temperature < INFINITY &&
            s->top_k >= 0) ||
           refuse(error, "ValueError", "no setting may be negative, and top_p and min_p are at most 1");
}

bool lw_generate(lw_generator *g, const int64_t *prompt, int64_t count, const lw_sampling *sampling,
                 lw_token_listener *listener, void *context, lw_error *error) {
    uint64_t random = sampling->seed;
    if (!check(g, prompt, count, sampling, error) || !begin(g, prompt, count, error)) return false;
    for (int64_t made = 0; made < sampling->max_new_tokens && g->length < g->max_length; made++) {
        if (!catch_up(g, error)) return g->computed = 0, false;
        const bool is_forced = g->length == 1 && g->forced_first.count;
        const int64_t token = is_forced ? g->forced_first.items[0] : choose(g, sampling, &random);
        g->tokens[g->length++] = token;
        if (!listener(context, token) || contains(g->ends, token)) break;
    }
    return true;
}
