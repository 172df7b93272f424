/* Turns some output channels of a quantized weight back into floats, such as the rows of an embedding. */
#include "blocks.h"

enum { STEP = 4, TASKS_PER_THREAD = 4, LEAST_TASK_WORK = 4096 };

/* `block` points to the column's lane. */
static void read_block(float *to, const lw_layout *l, const char *block) {
    const uint8_t *line = (const uint8_t *)block + lw_block_header_bytes(l->bits, l->block);
    const float scale = lw_block_scales(lw_splat_bytes(block))[0];
    for (int64_t k = 0; k < l->block && l->bits == 8; k += STEP, line += LW_LINE)
        LW_UNROLL for (int i = 0; i < STEP; i++) to[k + i] = (int8_t)line[i] * scale;
    for (int64_t chunk = 0; chunk < l->block / LW_CHUNK && l->bits == 4; chunk++) {
        const lw_grid grid = lw_grid_in(lw_splat_bytes(block + lw_grid_line(chunk)), chunk);
        for (int step = 0; step < LW_CHUNK / STEP; line += step++ % 2 * LW_LINE) {
            const int32_t bytes = lw_widened(lw_nibbles(lw_splat_bytes(line), step % 2), grid)[0];
            LW_UNROLL for (int i = 0; i < STEP; i++) *to++ = (int8_t)(bytes >> 8 * i) * scale;
        }
    }
}

static void read_column(const lw_dequantize_problem *p, int64_t output, float *to) {
    const lw_layout *l = &p->layout;
    const int64_t group = output / l->columns, pitch = lw_tap_pitch(l);
    const char *block = (const char *)p->packed + lw_column_offset(l, group, output % l->columns) + LW_LINE;
    lw_vf vectors[LW_LONGEST_BLOCK / LW_LANES];
    float *const values = (float *)vectors;
    for (int64_t b = lw_block_count(l), tap = 0, channel = 0; b > 0; b--, block += lw_block_bytes(l->bits, l->block)) {
        read_block(values, l, block);
        if (lw_is_rotated(l)) lw_rotate_block(vectors, values, NULL, l->block, l->block);
        for (int64_t k = 0, count; k < l->block && tap < l->taps; k += count) {
            count = lw_lesser(l->block - k, pitch - channel);
            const int64_t real = lw_lesser(count, l->channels - channel);
            for (int64_t i = 0; p->scaling && i < real; i++)
                values[k + i] *= p->scaling[group * l->channels + channel + i];
            if (l->taps == 1) __builtin_memcpy(to + channel, values + k, real * sizeof(float));
            else for (int64_t i = 0; i < real; i++) to[(channel + i) * l->taps + tap] = values[k + i];
            if ((channel += count) == pitch) channel = 0, tap++;
        }
    }
}

void lw_dequantize(lw_thread *thread, const lw_dequantize_problem *p) {
    const int64_t depth = (int64_t)p->layout.channels * p->layout.taps;
    const int64_t tasks = lw_lesser(lw_parts(p->count * depth, LEAST_TASK_WORK), TASKS_PER_THREAD * thread->count);
    LW_FOR_TASKS(task, thread, tasks) {
        const lw_range rows = lw_share(p->count, 1, task, tasks);
        for (int64_t r = rows.first; r < rows.first + rows.count; r++)
            read_column(p, p->wanted ? p->wanted[r] : r, p->floats + r * depth);
    }
}
