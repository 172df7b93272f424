/* Intel's AMX: eight tiles of 16 rows by 64 bytes. Tiles 0 to 3 are sums, 4 and 5 left factors, and 6 and 7 right ones.
 *
 * A test may include a model of the instructions first, which defines LW_AMX_MODEL and these same names.
 */
#ifndef LW_AMX_H
#define LW_AMX_H

#include "vector.h"

#if LW_AMX_MODEL
#define LW_MAY_HAVE_AMX 1
#elif LW_AVX512 && defined(__linux__)
#define LW_MAY_HAVE_AMX 1

#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Linux lets a process use the tiles only once it has asked. */
static inline bool lw_has_amx(void) {
    enum { BFLOAT16 = 1 << 22, TILES = 1 << 24, INT8 = 1 << 25, ALL = BFLOAT16 | TILES | INT8 };
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & ALL) == ALL &&
           syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}

#define LW_AMX_CONFIGURE(shapes) __asm__ volatile("ldtilecfg %0" : : "m"(*(shapes)))
#define LW_AMX_RELEASE() __asm__ volatile("tilerelease")
#define LW_AMX_ZERO(tile) __asm__ volatile("tilezero %%tmm" #tile : :)
#define LW_AMX_LOAD(tile, from, stride) \
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #tile : : "r"(from), "r"((int64_t)(stride)) : "memory")
#define LW_AMX_STORE(tile, to, stride) \
    __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,1)" : : "r"(to), "r"((int64_t)(stride)) : "memory")
#define LW_AMX_MULTIPLY(instruction, sums, left, right) \
    __asm__ volatile(#instruction " %%tmm" #right ", %%tmm" #left ", %%tmm" #sums : :)
#endif

#if LW_MAY_HAVE_AMX

enum { LW_AMX_ROWS = 16, LW_AMX_BYTES = 64 };

typedef struct {
    uint8_t palette, first_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} lw_amx_shapes;

/* Shapes the tiles for products of `rows` rows, at most 32, that take `depth_bytes` of each row at a step. */
static inline void lw_amx_begin(int rows, int depth_bytes) {
    const int upper = rows < LW_AMX_ROWS ? rows : LW_AMX_ROWS, lower = rows - upper, steps = depth_bytes / 4;
    const int lower_bytes = lower ? LW_AMX_BYTES : 0;
    const lw_amx_shapes shapes = {
        .palette = 1,
        .row_bytes = {LW_AMX_BYTES, LW_AMX_BYTES, lower_bytes, lower_bytes, depth_bytes, lower ? depth_bytes : 0,
                      LW_AMX_BYTES, LW_AMX_BYTES},
        .rows = {upper, upper, lower, lower, upper, lower, steps, steps},
    };
    LW_AMX_CONFIGURE(&shapes);
}

/* One step of the depth for a square of 32 sums, or for its upper half. */
#define LW_AMX_STEP(instruction, has_lower, left, left_stride, right, second_right) \
    do {                                                                            \
        LW_AMX_LOAD(4, left, left_stride);                                          \
        LW_AMX_LOAD(6, right, LW_AMX_BYTES);                                        \
        LW_AMX_MULTIPLY(instruction, 0, 4, 6);                                      \
        LW_AMX_LOAD(7, second_right, LW_AMX_BYTES);                                 \
        LW_AMX_MULTIPLY(instruction, 1, 4, 7);                                      \
        if (has_lower) {                                                            \
            LW_AMX_LOAD(5, (const char *)(left) + LW_AMX_ROWS * (left_stride), left_stride); \
            LW_AMX_MULTIPLY(instruction, 2, 5, 6);                                  \
            LW_AMX_MULTIPLY(instruction, 3, 5, 7);                                  \
        }                                                                           \
    } while (0)

typedef lw_vi lw_amx_square[2 * LW_AMX_ROWS][2];

LW_INLINE void lw_amx_clear(bool has_lower) {
    LW_AMX_ZERO(0);
    LW_AMX_ZERO(1);
    if (has_lower) {
        LW_AMX_ZERO(2);
        LW_AMX_ZERO(3);
    }
}

LW_INLINE void lw_amx_take(lw_amx_square square, bool has_lower) {
    LW_AMX_STORE(0, &square[0][0], sizeof square[0]);
    LW_AMX_STORE(1, &square[0][1], sizeof square[0]);
    if (has_lower) {
        LW_AMX_STORE(2, &square[LW_AMX_ROWS][0], sizeof square[0]);
        LW_AMX_STORE(3, &square[LW_AMX_ROWS][1], sizeof square[0]);
    }
}

#endif

#endif
