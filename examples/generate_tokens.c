/* Generates token ids with no Python. Each line of its input is a prompt of ids, and gets a line of new ones.
 *
 *     unzip chat.lwp 'source/[a-z]*'
 *     cc -O2 -Isource generate_tokens.c source/loader.c source/generate.c -ldl -pthread -lm -o generate_tokens
 *     echo 1 4093 198 | ./generate_tokens chat.lwp 32 0.7      # at most 32 tokens, at a temperature of 0.7
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "generate.h"

static bool print_token(void *output, int64_t token) {
    return fprintf(output, "%" PRId64 " ", token) > 0 && fflush(output) == 0;
}

static bool answer(lw_generator *generator, char *line, size_t length, const lw_sampling *sampling, lw_error *error) {
    int64_t *prompt = calloc(length + 1, sizeof *prompt), count = 0;
    if (!prompt) abort();
    for (char *end; prompt[count] = strtoll(line, &end, 10), end != line; line = end) count++;
    const bool went_well = lw_generate(generator, prompt, count, sampling, print_token, stdout, error);
    free(prompt);
    return went_well && puts("") >= 0;
}

int main(int argc, char **argv) {
    if (argc < 2) {
        fprintf(stderr, "usage: %s chat.lwp [new tokens [temperature [top_k]]]\n", argv[0]);
        return 2;
    }
    const lw_sampling sampling = {
        .max_new_tokens = argc > 2 ? atoll(argv[2]) : 32,
        .temperature = argc > 3 ? (float)atof(argv[3]) : 0,
        .top_k = argc > 4 ? atoi(argv[4]) : 0,
    };
    lw_error error = {"OSError", "cannot write"};
    lw_model *model = lw_open(argv[1], 0, &error);
    lw_generator *generator = model ? lw_new_generator(model, &error) : NULL;

    bool went_well = generator;
    char *line = NULL;
    size_t room = 0;
    while (went_well && getline(&line, &room, stdin) > 0) went_well = answer(generator, line, room, &sampling, &error);
    if (!went_well) fprintf(stderr, "%s: %s\n", error.kind, error.message);
    free(line);
    lw_free_generator(generator);
    lw_close(model);
    return !went_well;
}
