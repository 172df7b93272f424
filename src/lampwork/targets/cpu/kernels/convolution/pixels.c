/* Moves images and filters between their own layouts and vectors that hold a channel in each lane. */
#include "convolution.h"

static lw_block vectors_at(lw_vf *first, int64_t step) { return lw_row_major((float *)first, step * LW_LANES); }

void lw_read_pixels(const lw_convolution_problem *c, lw_patch patch, lw_vf *pixels, lw_vf *spare) {
    const int64_t *strides = c->input.strides, width = patch.columns.count;
    lw_range rows = lw_clip(patch.rows, c->in_size[LW_Y]), columns = lw_clip(patch.columns, c->in_size[LW_X]);
    if (patch.z < 0 || patch.z >= c->in_size[LW_Z] || columns.count == 0) rows.count = 0;
    int64_t offset = patch.image * strides[0] + patch.channels.first * strides[1] + patch.z * strides[2] +
                     rows.first * strides[3] + columns.first * strides[4];
    lw_matrix from = {lw_advance(c->input.data, c->input.type, offset), c->input.type, strides[4], strides[1]};

    /* Rows that follow each other are transposed as one, since a short row would waste most of a square. */
    bool joined = strides[3] == columns.count * strides[4] && strides[1] != 1;
    if (joined) lw_copy(vectors_at(spare, 1), from, rows.count * columns.count, patch.channels.count);

    lw_vf *unwritten = pixels;
    for (int64_t y = 0; y < rows.count; y++, from.data = lw_advance(from.data, from.type, strides[3])) {
        lw_vf *row = pixels + (rows.first + y - patch.rows.first) * width + columns.first - patch.columns.first;
        while (unwritten < row) *unwritten++ = (lw_vf){0};
        if (joined) __builtin_memcpy(row, spare + y * columns.count, columns.count * sizeof(lw_vf));
        else lw_copy(vectors_at(row, 1), from, columns.count, patch.channels.count);
        unwritten += columns.count;
    }
    while (unwritten < pixels + patch.rows.count * width) *unwritten++ = (lw_vf){0};
}

void lw_deliver_pixels(const lw_convolution_problem *c, lw_patch patch, const lw_vf *pixels, lw_vf *spare) {
    const int64_t count = patch.rows.count * patch.columns.count, width = c->out_size[LW_X];
    const int64_t first = (patch.z * c->out_size[LW_Y] + patch.rows.first) * width + patch.columns.first;
    const int64_t run = patch.columns.count == width ? count : patch.columns.count;
    const lw_block planes = lw_row_major((float *)spare, lw_round_up(count, LW_LANES));
    if (!c->channels_last) lw_copy(planes, lw_transposed(lw_floats((const float *)pixels, LW_LANES)), LW_LANES, count);

    for (int64_t done = 0, position = first; done < count; done += run, position += width) {
        const lw_range channels = patch.channels;
        lw_tile tile = {planes.data + done, planes.row_stride, patch.image, channels.first, channels.count, position, run};
        if (c->channels_last)
            tile = (lw_tile){(const float *)(pixels + done), LW_LANES, 0, patch.image * lw_volume(c->out_size) + position,
                             run, channels.first, channels.count};
        c->epilogue.apply(c->epilogue.context, &tile);
    }
}

void lw_read_filters(const lw_convolution_problem *c, lw_range outputs, lw_range inputs, lw_vf *taps) {
    const int64_t *strides = c->weight.strides, *window = c->window, count = lw_volume(window);
    lw_matrix from = {c->weight.data, c->weight.type, strides[1], strides[0]};
    from = lw_from(from, inputs.first, outputs.first);
    if (lw_filters_are_contiguous(c)) {
        from.row_stride = 1;
        return lw_copy(vectors_at(taps, 1), from, inputs.count * count, outputs.count);
    }
    for (int64_t z = 0; z < window[LW_Z]; z++)
        for (int64_t y = 0; y < window[LW_Y]; y++)
            for (int64_t x = 0; x < window[LW_X]; x++) {
                lw_matrix tap = from;
                tap.data = lw_advance(from.data, from.type, z * strides[2] + y * strides[3] + x * strides[4]);
                lw_copy(vectors_at(taps++, count), tap, inputs.count, outputs.count);
            }
}
