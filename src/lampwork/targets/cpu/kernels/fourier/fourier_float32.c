typedef float number;
#include "fourier_passes.h"

void lw_fourier_float32(lw_thread *thread, const lw_fourier_problem *problem) { run(thread, problem); }
