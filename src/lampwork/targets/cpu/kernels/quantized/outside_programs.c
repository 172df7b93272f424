/* How `lw.quantize`, eager code and a package's `load_weights` reach the kernels for weights. */
#include "program.h"
#include "quantized.h"

static void quantize(lw_thread *thread, const lw_call *call) {
    lw_quantize(thread, call->slots[LW_FIRST_ARGUMENT_SLOT].pointer);
}
static void dequantize(lw_thread *thread, const lw_call *call) {
    lw_dequantize(thread, call->slots[LW_FIRST_ARGUMENT_SLOT].pointer);
}

/* These two are part of the package format. Each returns what `lw_run` would. */
LW_EXPORT int lw_quantize_now(const lw_host *host, lw_quantize_problem *problem, int threads) {
    return lw_run_kernel(host, quantize, problem, threads);
}

LW_EXPORT int lw_dequantize_now(const lw_host *host, lw_dequantize_problem *problem, int threads) {
    return lw_run_kernel(host, dequantize, problem, threads);
}
