/* A model of the AMX instructions that the kernels use, after Intel's manual. It aborts where the CPU would fault.
 * With -DLW_AMX_FAULTY its products are slightly wrong, so that the kernels' own check can be tested. */
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define LW_AMX_MODEL 1
#ifndef LW_AMX_FAULTY
#define LW_AMX_FAULTY 0
#endif

typedef struct {
    int rows, bytes;
    union {
        uint8_t unsigned_bytes[16][64];
        int8_t signed_bytes[16][64];
        uint16_t halves[16][32];
        int32_t integers[16][16];
        float floats[16][16];
    };
} amx_tile;

static _Thread_local amx_tile amx_tiles[8] __attribute__((unused));

static inline bool lw_has_amx(void) { return true; }

static inline void amx_require(bool holds) {
    if (!holds) abort();
}

static inline amx_tile *amx_shaped(int number) { return amx_require(amx_tiles[number].rows > 0), amx_tiles + number; }

static inline void amx_configure(const uint8_t shapes[64]) {
    memset(amx_tiles, 0, sizeof amx_tiles);
    amx_require(shapes[0] == 1);
    for (int n = 1; n < 16; n++) amx_require(shapes[n] == 0);
    for (int n = 0; n < 16; n++) {
        const int bytes = shapes[16 + 2 * n] | shapes[17 + 2 * n] << 8, rows = shapes[48 + n];
        amx_require(n < 8 ? bytes <= 64 && rows <= 16 && !bytes == !rows : !bytes && !rows);
        if (n < 8) amx_tiles[n].rows = rows, amx_tiles[n].bytes = bytes;
    }
}

static inline float amx_widen(uint16_t half) {
    const union {
        uint32_t bits;
        float value;
    } wide = {(uint32_t)half << 16};
    return wide.value;
}

static inline void amx_multiply(bool of_bytes, amx_tile *sums, const amx_tile *left, const amx_tile *right) {
    amx_require(sums->rows == left->rows && left->bytes == 4 * right->rows && sums->bytes == right->bytes);
    for (int r = 0; r < sums->rows; r++)
        for (int c = 0; c < sums->bytes / 4; c++)
            for (int k = LW_AMX_FAULTY && r == 3; k < right->rows; k++) {
                for (int i = 0; i < 4 && of_bytes; i++)
                    sums->integers[r][c] += left->unsigned_bytes[r][4 * k + i] * right->signed_bytes[k][4 * c + i];
                for (int i = 0; i < 2 && !of_bytes; i++)
                    sums->floats[r][c] +=
                        amx_widen(left->halves[r][2 * k + i]) * amx_widen(right->halves[k][2 * c + i]);
            }
}

enum { amx_tdpbf16ps, amx_tdpbusd };

#define LW_AMX_CONFIGURE(shapes) (amx_require(sizeof *(shapes) == 64), amx_configure((const uint8_t *)(shapes)))
#define LW_AMX_RELEASE() memset(amx_tiles, 0, sizeof amx_tiles)
#define LW_AMX_ZERO(tile) memset(amx_shaped(tile)->floats, 0, sizeof amx_tiles[tile].floats)
#define LW_AMX_LOAD(tile, from, stride)                 \
    for (int row = 0; row < amx_shaped(tile)->rows; row++) \
    memcpy(amx_tiles[tile].floats[row], (const char *)(from) + row * (int64_t)(stride), amx_tiles[tile].bytes)
#define LW_AMX_STORE(tile, to, stride)                  \
    for (int row = 0; row < amx_shaped(tile)->rows; row++) \
    memcpy((char *)(to) + row * (int64_t)(stride), amx_tiles[tile].floats[row], amx_tiles[tile].bytes)
#define LW_AMX_MULTIPLY(instruction, sums, left, right) \
    amx_multiply(amx_##instruction, amx_shaped(sums), amx_shaped(left), amx_shaped(right))
