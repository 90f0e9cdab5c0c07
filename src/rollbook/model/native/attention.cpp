// Attention of one new token a row, on a CPU. It reads keys and values where they lie in the pool,
// once for all the queries of a key head. Sums are fp32, in an order that no thread count changes.
//
// The build defines HEADS (of keys), GROUP (queries a key head), SIZE (a multiple of 32) and BF16.

#include "vectors.h"

// Numbers are read two vectors at a time. In bf16 those are the even and the odd ones.
#if BF16
static inline void load(const Number* from, Floats* to) {
    Bits both;
    memcpy(&both, from, sizeof both);
    to[0] = (Floats)(both << 16), to[1] = (Floats)(both & 0xffff0000);
}
static inline void store(Floats even, Floats odd, Number* to) {
    Bits both = rounded(even) | rounded(odd) << 16;
    memcpy(to, &both, sizeof both);
}
#else
static inline void load(const Number* from, Floats* to) {
    memcpy(to, from, sizeof *to), memcpy(to + 1, from + LANES, sizeof *to);
}
static inline void store(Floats first, Floats second, Number* to) {
    memcpy(to, &first, sizeof first), memcpy(to + LANES, &second, sizeof second);
}
#endif

constexpr int VECTORS = SIZE / LANES, SLOT = 2 * HEADS * SIZE, BLOCK = 64;
// So many vectors of each query's output are summed at once, which fills the registers.
constexpr int TILE = GROUP <= (LANES == 16 ? 6 : 2) && VECTORS % 4 == 0 ? 4 : 2;

// Lane i of the result is the sum over parts[i].
template <int COUNT>
static inline Floats sums(const Floats* parts) {
    Floats a = sums<COUNT / 2>(parts), b = sums<COUNT / 2>(parts + COUNT / 2);
    return __builtin_shuffle(a, b, 2 * lanes()) + __builtin_shuffle(a, b, 2 * lanes() + 1);
}
template <>
inline Floats sums<1>(const Floats* parts) { return *parts; }

static inline void prefetch(const Number* head) {
    UNROLLED for (int at = 0; at < SIZE; at += 64 / sizeof(Number)) __builtin_prefetch(head + at);
}

// Softmax runs block by block, as in "Online normalizer calculation for softmax" (arXiv:1805.02867).
static void attend_head(
    const Number* queries, const Number* keys, const int32_t* slots, int length, Number* output
) {
    const Number* values = keys + HEADS * SIZE;
    auto place = [&](int token) { return (int64_t)slots[token < length ? token : length - 1] * SLOT; };
    Bits query[GROUP][VECTORS / PAIR];
    memcpy(query, queries, sizeof query);
    Floats mixed[GROUP][VECTORS] = {}, total[GROUP] = {};
    float peak[GROUP];
    for (int g = 0; g < GROUP; g++) peak[g] = -__builtin_inff();
    for (int start = 0; start < length; start += BLOCK) {
        const int count = length - start < BLOCK ? length - start : BLOCK;
        const int filled = (count + LANES - 1) / LANES;
        Floats weights[GROUP][BLOCK / LANES];
        for (int b = 0; b < filled; b++) {
            // Past the end the last key is repeated, which moves no peak.
            Floats parts[GROUP][LANES];
            for (int lane = 0; lane < LANES; lane++) {
                const int token = start + b * LANES + lane;
                const Number* key = keys + place(token);
                prefetch(values + place(token)), prefetch(keys + place(token + 16));
                Floats dots[GROUP] = {};
                UNROLLED for (int v = 0; v < VECTORS / PAIR; v++) {
                    Bits words;
                    memcpy(&words, key + v * LANES * PAIR, sizeof words);
                    UNROLLED for (int g = 0; g < GROUP; g++) dots[g] = add_products(dots[g], words, query[g][v]);
                }
                UNROLLED for (int g = 0; g < GROUP; g++) parts[g][lane] = dots[g];
            }
            for (int g = 0; g < GROUP; g++) weights[g][b] = sums<LANES>(parts[g]);
        }
        for (int g = 0; g < GROUP; g++) {
            Floats most = weights[g][0];
            for (int b = 1; b < filled; b++) most = weights[g][b] > most ? weights[g][b] : most;
            const float before = peak[g];
            for (int lane = 0; lane < LANES; lane++)
                peak[g] = most[lane] > peak[g] ? most[lane] : peak[g];
            const Floats fading = exponential(Floats{} + (before - peak[g]));
            total[g] *= fading;
            for (int v = 0; v < VECTORS; v++) mixed[g][v] *= fading;
            for (int b = 0; b < filled; b++) {
                weights[g][b] = exponential(weights[g][b] - peak[g]);
                total[g] += lanes() + b * LANES < count ? weights[g][b] : 0.f;
            }
        }
        for (int first = 0; first < VECTORS; first += TILE) {
            Floats sum[GROUP][TILE] = {}, value[TILE];
            for (int token = 0; token < count; token++) {
                const Number* from = values + (int64_t)slots[start + token] * SLOT + first * LANES;
                UNROLLED for (int v = 0; v < TILE; v += 2) load(from + v * LANES, value + v);
                UNROLLED for (int g = 0; g < GROUP; g++)
                    UNROLLED for (int v = 0; v < TILE; v++)
                        sum[g][v] += ((const float*)weights[g])[token] * value[v];
            }
            UNROLLED for (int g = 0; g < GROUP; g++)
                UNROLLED for (int v = 0; v < TILE; v++) mixed[g][first + v] += sum[g][v];
        }
    }
    for (int g = 0; g < GROUP; g++) {
        float all = 0;
        for (int lane = 0; lane < LANES; lane++) all += total[g][lane];
        for (int v = 0; v < VECTORS; v += 2)
            store(mixed[g][v] / all, mixed[g][v + 1] / all, output + g * SIZE + v * LANES);
    }
}

// Each row's `states` go into the last of its slots, and then its queries attend to them all.
extern "C" void attend(
    const Number* queries,     // [rows, HEADS, GROUP, SIZE], scaled
    const Number* states,      // [rows, 2, HEADS, SIZE]
    Number* pool,              // [slots, 2, HEADS, SIZE]
    const int32_t* table,      // [rows, width]
    const int64_t* positions,  // [rows]
    Number* output,            // As the queries
    int rows, int width, int threads
) {
#pragma omp parallel num_threads(threads)
    {
#pragma omp for
        for (int64_t row = 0; row < rows; row++) {
            const int64_t slot = table[row * width + positions[row]];
            memcpy(pool + slot * SLOT, states + row * SLOT, SLOT * sizeof(Number));
        }
#pragma omp for schedule(dynamic, rows < 2 * threads ? 1 : HEADS)
        for (int64_t item = 0; item < rows * HEADS; item++) {
            const int64_t row = item / HEADS, own = item * GROUP * SIZE;
            const Number* keys = pool + item % HEADS * SIZE;
            attend_head(queries + own, keys, table + row * width, positions[row] + 1, output + own);
        }
    }
}
