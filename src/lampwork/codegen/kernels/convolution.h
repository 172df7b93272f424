/* What the forms of convolution share. */
#ifndef LW_CONVOLUTION_H
#define LW_CONVOLUTION_H

#include "tile.h"

enum { LW_Z, LW_Y, LW_X };

LW_INLINE int64_t lw_volume(const int64_t size[3]) { return size[LW_Z] * size[LW_Y] * size[LW_X]; }

/* Each form but the last takes the problems that suit it, and says whether it did. */
bool lw_try_depthwise(lw_thread *thread, const lw_convolution_problem *problem);
bool lw_try_winograd(lw_thread *thread, const lw_convolution_problem *problem);
void lw_convolve_patches(lw_thread *thread, const lw_convolution_problem *problem);

#endif
