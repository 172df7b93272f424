/* Bernoulli draws from torch's Mersenne Twister, a vector of its state at a time. Torch takes a call for each word. */
#include <string.h>

#include "program.h"
#include "vector.h"

enum { WORDS = 624, FAR_WORD = 397, FRACTION_BITS = 53 };

/* What `torch.get_rng_state` begins with. */
typedef struct {
    uint64_t seed;
    int32_t left, seeded; /* `left` is one more than the words that have not been used */
    uint64_t next, words[WORDS];
} generator;

LW_INLINE lw_vu load(const uint32_t *words) { return (lw_vu)lw_read_32(words, LW_LANES); }

/* Replaces the first WORDS words by their successors, which are worked out in the space after them. */
static void twist(uint32_t *words) {
    for (int i = 0; i < WORDS; i += LW_LANES) {
        lw_vu joined = (load(words + i) & 0x80000000) | (load(words + i + 1) & 0x7fffffff);
        lw_vu next = load(words + i + FAR_WORD) ^ (joined >> 1) ^ (-(joined & 1) & 0x9908b0df);
        lw_write_32(words + WORDS + i, (lw_vf)next, LW_LANES);
    }
    memcpy(words, words + WORDS, WORDS * sizeof *words);
}

static void temper(const uint32_t *words, uint32_t *tempered) {
    for (int i = 0; i < WORDS; i += LW_LANES) {
        lw_vu y = load(words + i);
        y ^= y >> 11;
        y ^= (y << 7) & 0x9d2c5680;
        y ^= (y << 15) & 0xefc60000;
        lw_write_32(tempered + i, (lw_vf)(y ^ (y >> 18)), LW_LANES);
    }
}

#define ODD_LANE(i) (LW_EVEN_LANE(i) + 1)

LW_INLINE lw_vi are_below(const uint32_t *pairs, uint64_t limit) {
    const lw_vu first = load(pairs), second = load(pairs + LW_LANES);
    const lw_vu high = LW_SHUFFLE(first, second, LW_EVEN_LANE) & ((1u << (FRACTION_BITS - 32)) - 1);
    const lw_vu low = LW_SHUFFLE(first, second, ODD_LANE);
    return (lw_vi)((high < (uint32_t)(limit >> 32)) | ((high == (uint32_t)(limit >> 32)) & (low < (uint32_t)limit)));
}

/* Each draw takes two words, and is true if their low 53 bits are less than the limit. */
LW_EXPORT void lw_bernoulli(generator *state, uint8_t *mask, int64_t count, uint64_t limit) {
    uint32_t words[2 * WORDS], space[1 + WORDS], *tempered = space + 1;
    for (int i = 0; i < WORDS; i++) words[i] = (uint32_t)state->words[i];
    temper(words, tempered);

    int next = WORDS + 1 - state->left;
    for (int64_t done = 0; done < count;) {
        if (next + 2 > WORDS) {
            tempered[-1] = tempered[WORDS - 1]; /* a draw may begin with the last word of the block before */
            twist(words);
            temper(words, tempered);
            next -= WORDS;
        }
        for (; done + LW_LANES <= count && next + 2 * LW_LANES <= WORDS; done += LW_LANES, next += 2 * LW_LANES)
            lw_store_bool(mask + done, are_below(tempered + next, limit), LW_LANES);
        for (; done < count && next + 2 <= WORDS; done++, next += 2) {
            uint64_t bits = (uint64_t)tempered[next] << 32 | tempered[next + 1];
            mask[done] = (bits & ((UINT64_C(1) << FRACTION_BITS) - 1)) < limit;
        }
    }

    for (int i = 0; i < WORDS; i++) state->words[i] = words[i];
    state->next = (uint64_t)next;
    state->left = WORDS + 1 - next;
}
