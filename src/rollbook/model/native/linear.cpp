// A linear layer's three products over many rows, each read from plain matrices.
//
// A thread copies one panel, of WIDTH columns, into the order of the arithmetic, and uses it from
// the cache. Each output is one fp32 sum, in order, so the number of threads changes nothing.
//
// The build defines BF16, and DEPTH, the most terms of a sum.

#include "vectors.h"

constexpr int WIDTH = 2 * LANES, TILE = LANES == 16 ? 8 : 6;

struct Matrix {
    char* first;
    int64_t rows, columns, stride, is_fp32;

    char* at(int64_t row, int64_t column) const { return first + (row * stride + column) * (is_fp32 ? 4 : 2); }
};

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t pieces(int64_t whole, int64_t piece) { return (whole + piece - 1) / piece; }

// Reads so many vectors of a row, with zeros beyond the matrix.
template <int COUNT>
static inline void read(const Matrix& m, int64_t row, int64_t column, Bits* to) {
    if (row < m.rows && column + COUNT * LANES * PAIR <= m.columns) {
        UNROLLED for (int v = 0; v < COUNT; v++) memcpy(to + v, m.at(row, column) + v * sizeof *to, sizeof *to);
        return;
    }
    Bits edge[COUNT] = {};
    if (row < m.rows) memcpy(edge, m.at(row, column), (m.columns - column) * sizeof(Number));
    memcpy(to, edge, sizeof edge);
}

// The panel of a matrix whose rows are summed over.
static void pack_columns(const Matrix m, int64_t column, Bits* panel) {
    for (int64_t row = 0; row < m.rows; row += PAIR, panel += 2) {
        if (!BF16) { read<2>(m, row, column, panel); continue; }
        Bits a, b;
        read<1>(m, row, column, &a), read<1>(m, row + 1, column, &b);
        panel[0] = interleaved((Shorts)a, (Shorts)b, 0, 2 * LANES);
        panel[1] = interleaved((Shorts)a, (Shorts)b, LANES, 3 * LANES);
    }
}

// The panel of a matrix whose columns are summed over. Squares of words are transposed.
static void pack_rows(const Matrix m, int64_t row, Bits* panel) {
    const Ints low = lanes() / 2 + lanes() % 2 * LANES;
    for (int half = 0; half < 2; half++)
        for (int64_t word = 0; word * PAIR < m.columns; word += LANES) {
            Bits square[LANES], next[LANES];
            UNROLLED for (int i = 0; i < LANES; i++) read<1>(m, row + half * LANES + i, word * PAIR, square + i);
            UNROLLED for (int round = 0; round < __builtin_ctz(LANES); round++) {
                UNROLLED for (int i = 0; i < LANES; i++)
                    next[i] = __builtin_shuffle(square[i / 2], square[i / 2 + LANES / 2], low + i % 2 * LANES / 2);
                UNROLLED for (int i = 0; i < LANES; i++) square[i] = next[i];
            }
            UNROLLED for (int i = 0; i < LANES; i++) panel[2 * (word + i) + half] = square[i];
        }
}

struct Tile {
    const uint32_t* words;  // Word (row, k) lies at row * stride + k * STEP.
    int64_t stride;
    const Bits* panel;
    int64_t depth, row, column;
    bool adds;
};

template <int ROWS, int STEP>
static inline void multiply(const Tile& t, const Matrix& out, int rows) {
    if constexpr (ROWS > 1)
        if (rows < ROWS) return multiply<ROWS - 1, STEP>(t, out, rows);
    Floats sums[ROWS][2];
    UNROLLED for (int r = 0; r < ROWS; r++) {
        sums[r][0] = sums[r][1] = Floats{};
        UNROLLED for (int half = 0; half < 2; half++) __builtin_prefetch(out.at(t.row + r, t.column + half * LANES), 1);
    }
    for (int64_t k = 0; k < t.depth; k++) {
        const Bits left = t.panel[2 * k], right = t.panel[2 * k + 1];
        UNROLLED for (int r = 0; r < ROWS; r++) {
            const Bits word = Bits{} + t.words[r * t.stride + k * STEP];
            sums[r][0] = add_products(sums[r][0], left, word);
            sums[r][1] = add_products(sums[r][1], right, word);
        }
    }
    const int64_t size = out.is_fp32 ? 4 : 2, bytes = least(WIDTH, out.columns - t.column) * size;
    UNROLLED for (int r = 0; r < ROWS; r++) {
        Floats edge[2];
        char *place = out.at(t.row + r, t.column), *to = bytes == WIDTH * size ? place : (char*)edge;
        if (to != place) memcpy(edge, place, bytes);
        UNROLLED for (int half = 0; half < 2; half++) {
            Floats sum = {};
            if (t.adds) memcpy(&sum, to + half * sizeof sum, sizeof sum);
            sum += sums[r][half];
            if (out.is_fp32) memcpy(to + half * sizeof sum, &sum, sizeof sum);
            else narrow(sum, to + half * sizeof(Halves));
        }
        if (to != place) memcpy(place, edge, bytes);
    }
}

// Fetches share `part` of `parts` of a panel that this thread is likely to pack next.
static inline void prefetch(const Matrix& m, int64_t panel, bool by_rows, int64_t part, int64_t parts) {
    constexpr int LINE = 64 / sizeof(Number);
    const int64_t count = by_rows ? WIDTH : m.rows, width = by_rows ? m.columns : WIDTH;
    if (panel * WIDTH >= (by_rows ? m.rows : m.columns)) return;
    for (int64_t i = count * part / parts; i < count * (part + 1) / parts; i++)
        for (int64_t j = 0; j < width; j += LINE)
            __builtin_prefetch(by_rows ? m.at(panel * WIDTH + i, j) : m.at(i, panel * WIDTH + j), 0, 2);
}

// out = a b, or with `transposed` a bᵀ. With `adds` it is added to an fp32 `out`.
extern "C" void product(const Matrix* matrices, int transposed, int adds, int threads) {
    const Matrix a = matrices[0], b = matrices[1], out = matrices[2];
    const int64_t panels = pieces(out.columns, WIDTH), tiles = pieces(a.rows, TILE);
    const int64_t parts = least(tiles, pieces(8 * threads, panels));
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int64_t item = 0; item < parts * panels; item++) {
        Bits panel[2 * DEPTH / PAIR];
        const int64_t number = item % panels, part = item / panels;
        const int64_t first = tiles * part / parts, last = tiles * (part + 1) / parts;
        transposed ? pack_rows(b, number * WIDTH, panel) : pack_columns(b, number * WIDTH, panel);
        for (int64_t tile = first; tile < last; tile++) {
            prefetch(b, number + threads, transposed, tile - first, last - first);
            const int64_t row = tile * TILE;
            const Tile t = {(uint32_t*)a.at(row, 0), a.stride / PAIR, panel, a.columns / PAIR, row, number * WIDTH, adds != 0};
            multiply<TILE, 1>(t, out, least(TILE, a.rows - row));
        }
    }
}

// out += aᵀ b. `packed` has room for all the panels of b.
extern "C" void add_outer_products(const Matrix* matrices, Bits* packed, int threads) {
    const Matrix a = matrices[0], b = matrices[1], out = matrices[2];
    const int64_t depth = pieces(a.rows, PAIR), bands = pieces(out.rows, WIDTH), panels = pieces(out.columns, WIDTH);
    const int64_t parts = least(panels, pieces(8 * threads, bands));
#pragma omp parallel num_threads(threads)
    {
#pragma omp for
        for (int64_t number = 0; number < panels; number++) pack_columns(b, number * WIDTH, packed + number * 2 * depth);
#pragma omp for schedule(dynamic) nowait
        for (int64_t item = 0; item < parts * bands; item++) {
            Bits band[2 * DEPTH / PAIR];
            const int64_t top = item % bands * WIDTH, height = least(WIDTH, out.rows - top), part = item / bands;
            const int64_t first = panels * part / parts, last = panels * (part + 1) / parts, tiles = pieces(height, TILE);
            pack_columns(a, top, band);
            for (int64_t step = 0; step < (last - first) * tiles; step++) {
                prefetch(a, item % bands + threads, false, step, (last - first) * tiles);
                const int64_t number = first + step / tiles, row = height * (step % tiles) / tiles;
                const Tile t = {(uint32_t*)band + row, 1, packed + number * 2 * depth, depth, top + row, number * WIDTH, true};
                multiply<TILE, WIDTH>(t, out, height * (step % tiles + 1) / tiles - row);
            }
        }
    }
}
