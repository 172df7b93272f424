/* Uses the package of `test_functions.py` through sessions. It aborts at the first surprise. */
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "lampwork.h"

static lw_error error;
static float ones[8] = {1, 1, 1, 1, 1, 1, 1, 1};

static bool call(lw_session *session, const char *function, lw_tensor *output) {
    const lw_tensor input = lw_dense(ones, LW_DTYPE_FLOAT32, 2, (int64_t[]){2, 4});
    return lw_call_function(session, function, &input, 1, output, 1, &error);
}

/* Each step adds 2 to a total that starts at 10. */
static float step(lw_session *session) {
    float room[9] = {[8] = -1};
    lw_tensor output = lw_dense(room, LW_DTYPE_FLOAT32, 1, (int64_t[]){8});
    assert(call(session, "step", &output) && output.data == room && output.rank == 1 && output.shape[0] == 4);
    assert(room[4] == 0 && room[8] == -1);
    return room[0];
}

static void assert_refused(lw_session *session, lw_tensor output, const char *words) {
    assert(!call(session, "step", &output) && !strcmp(error.kind, "ValueError") && strstr(error.message, words));
}

int main(int argc, char **argv) {
    lw_model *model = lw_open(argv[argc - 1], 0, &error);
    assert(model && !lw_signature_of(model) && !lw_function_name(model, 3));
    assert(!strcmp(lw_function_name(model, 1), "step") && lw_function_signature(model, "step")->input_count == 1);

    lw_session *first = lw_new_session(model, &error), *second = lw_new_session(model, &error);
    assert(step(first) == 12 && step(first) == 14 && step(second) == 12);
    lw_session *fork = lw_fork_session(first, &error);
    assert(lw_reset_session(first, &error) && step(first) == 12 && step(fork) == 16);

    lw_tensor allocated = {0};
    assert(call(fork, "peek", &allocated) && *(float *)allocated.data == 17);
    free(allocated.data);

    float room[4];
    assert_refused(fork, lw_dense(room, LW_DTYPE_FLOAT32, 1, (int64_t[]){3}), "too little room");
    assert_refused(fork, lw_dense(room, LW_DTYPE_INT32, 1, (int64_t[]){4}), "dtype");
    assert_refused(fork, lw_dense(ones + 4, LW_DTYPE_FLOAT32, 1, (int64_t[]){4}), "overlaps");
    assert(!call(fork, "absent", &allocated) && strstr(error.message, "no function absent"));
    assert(step(fork) == 18);

    lw_free_session(first), lw_free_session(second), lw_free_session(fork);
    lw_close(model);
}
