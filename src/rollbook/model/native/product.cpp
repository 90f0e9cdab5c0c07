// The product of a few rows with a weight that is read from memory once.
//
// The weight lies in panels, [panels, depth, 2 * LANES] words, and a word is one fp32 or two bf16
// that are neighbours in the sum. While a panel serves all rows from the cache, the next is fetched
// at an even pace, so that arithmetic and memory overlap. Each output is one fp32 sum, in order.

#include "vectors.h"

// The rows of a tile, whose sums stay in registers, and of a thread's piece of work.
constexpr int TILE = LANES == 16 ? 8 : 6, PIECE = 96;

struct Tile {
    const uint32_t* inputs;
    const Bits* panel;
    const char* ahead;
    char* output;
    int64_t depth, pace, stride;
    bool narrow;
};

template <int ROWS>
static inline void multiply_tile(const Tile& t, int rows) {
    if (rows < ROWS) return multiply_tile<ROWS - 1>(t, rows);
    Floats sums[ROWS][2];
    UNROLLED for (int row = 0; row < ROWS; row++) sums[row][0] = sums[row][1] = Floats{};
    for (int64_t k = 0; k < t.depth; k++) {
        __builtin_prefetch(t.ahead + k * t.pace, 0, 2);
        const Bits left = t.panel[2 * k], right = t.panel[2 * k + 1];
        UNROLLED for (int row = 0; row < ROWS; row++) {
            const Bits input = Bits{} + t.inputs[row * t.depth + k];
            sums[row][0] = add_products(sums[row][0], left, input);
            sums[row][1] = add_products(sums[row][1], right, input);
        }
    }
    UNROLLED for (int row = 0; row < ROWS; row++)
        UNROLLED for (int half = 0; half < 2; half++) {
            const Floats wide = sums[row][half];
            if (t.narrow) narrow(wide, t.output + row * t.stride + half * sizeof(Halves));
            else memcpy(t.output + row * t.stride + half * sizeof wide, &wide, sizeof wide);
        }
}
template <>
inline void multiply_tile<0>(const Tile&, int) {}

extern "C" int panel_width() { return 2 * LANES; }

// `inputs` are [rows, depth] words. `output` is [rows, panels * 2 * LANES], in bf16 if `narrow`.
extern "C" void multiply(
    const uint32_t* inputs, const Bits* weight, char* output,
    int rows, int depth, int panels, int narrow, int threads
) {
    const int64_t pieces = (rows + PIECE - 1) / PIECE, across = 2 * LANES * (narrow ? 2 : 4);
    int64_t taken = threads;
#pragma omp parallel for schedule(static, 1) num_threads(threads)
    for (int64_t start = 0; start < threads; start++)
        for (int64_t item = start, next; item < pieces * panels; item = next) {
            // Cores differ in speed, so each takes its next panel as it goes, in time to fetch it.
            next = __atomic_fetch_add(&taken, 1, __ATOMIC_RELAXED);
            const int64_t piece = item / panels, panel = item % panels;
            const int64_t first = rows * piece / pieces, count = rows * (piece + 1) / pieces - first;
            const int64_t tiles = (count + TILE - 1) / TILE, stride = panels * across;
            const Bits* own = weight + panel * depth * 2;
            const int64_t pace = (2 * sizeof(Bits) + tiles - 1) / tiles;
            for (int64_t tile = 0; tile < tiles; tile++) {
                const int64_t row = first + count * tile / tiles, end = first + count * (tile + 1) / tiles;
                const char* ahead = (const char*)(weight + next % panels * depth * 2) + tile * depth * pace;
                char* to = output + row * stride + panel * across;
                const Tile t = {inputs + row * depth, own, ahead, to, depth, pace, stride, narrow != 0};
                multiply_tile<TILE>(t, end - row);
            }
        }
}
