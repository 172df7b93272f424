/* The register tile, on float32. */
#define add_product lw_accumulate
#define add_splat_product lw_accumulate_splat
#include "tile_multiply.h"

void lw_multiply(lw_block sums, lw_matrix left, lw_block right, lw_step step, lw_lookahead *ahead) {
    multiply_in_tiles(sums, left, right, step, ahead);
}
