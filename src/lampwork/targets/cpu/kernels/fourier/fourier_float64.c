typedef double number;
#include "fourier_passes.h"

void lw_fourier_float64(lw_thread *thread, const lw_fourier_problem *problem) { run(thread, problem); }
