/* Generates token ids from the package of a generator. Compile generate.c too, which lies beside this file:
 *
 *     cc -O2 main.c loader.c generate.c -ldl -pthread -lm
 *
 * The tokenizer is the member "generation/tokenizer.json", for the library `tokenizers` or any that reads its format.
 */
#ifndef LAMPWORK_GENERATE_H
#define LAMPWORK_GENERATE_H

#include "lampwork.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A zero leaves each of the last five out. Of the model's generation config, only its first and last tokens apply. */
typedef struct {
    int64_t max_new_tokens;
    float temperature; /* without one, each token is the likeliest */
    int32_t top_k;
    float top_p, min_p;
    uint64_t seed;
} lw_sampling;

/* One conversation, for one thread at a time. It has a session of its own, so a model may have any number of them. */
typedef struct lw_generator lw_generator;

lw_generator *lw_new_generator(lw_model *model, lw_error *error);
void lw_free_generator(lw_generator *generator); /* before the model is closed */

/* Gets each new token, also the one that ends the reply. It returns whether to go on. */
typedef bool lw_token_listener(void *context, int64_t token);

/* Returns false and fills in `error` if it fails. What a prompt has in common with the last one and its reply is not
 * computed again. A model with an encoder takes the prompt as its source. */
bool lw_generate(lw_generator *generator, const int64_t *prompt, int64_t count, const lw_sampling *sampling,
                 lw_token_listener *listener, void *context, lw_error *error);

#ifdef __cplusplus
}
#endif

#endif
