// Attention of many new tokens, forward and backward, as in FlashAttention-2 (arXiv:2307.08691).
//
// Key j is seen by the tokens from `firsts[j]` up to `ends[j]`, which describes a prefix tree, or
// sequences laid end to end. A lane holds one query, so softmax never sums across a vector.
//
// The build defines HEADS (of keys), GROUP (queries a key head), SIZE (a multiple of 32) and BF16.

#include "vectors.h"

// A block of so many queries meets so many keys at a time, which keeps their scores in the cache.
constexpr int QUERIES = 64, KEYS = 64;
constexpr int WORDS = SIZE / PAIR, SLOT = 2 * HEADS * SIZE;
constexpr int ACROSS = QUERIES / LANES, ALONG = SIZE / LANES, TILE = 4;

struct Call {
    const Number* queries;  // [tokens, HEADS, GROUP, SIZE], scaled
    const Number* pool;     // [slots, 2, HEADS, SIZE]
    const int32_t *slots, *firsts, *ends;  // [keys]
    Number* output;         // As the queries
    float* log_totals;      // [HEADS, blocks, QUERIES]
    int64_t tokens, keys;
};

// c = a b, or c += a b. Word (row, k) of `a` lies at row * ROW + k * STEP.
template <int WIDTH, int ROW, int STEP, bool ADDS>
static inline void multiply(
    const uint32_t* a, const Bits* b, Floats* c, int rows, int depth, int stride = WIDTH
) {
    constexpr int WIDE = LANES == 16 && WIDTH % 4 == 0 ? 4 : 2;
    for (int row = 0; row < rows; row += TILE)
        for (int column = 0; column < WIDTH; column += WIDE) {
            Floats sums[TILE][WIDE], *to = c + (int64_t)row * stride + column;
            UNROLLED for (int r = 0; r < TILE; r++)
                UNROLLED for (int v = 0; v < WIDE; v++) sums[r][v] = Floats{};
            for (int k = 0; k < depth; k++)
                UNROLLED for (int r = 0; r < TILE; r++) {
                    const Bits word = Bits{} + a[(row + r) * ROW + k * STEP];
                    UNROLLED for (int v = 0; v < WIDE; v++)
                        sums[r][v] = add_products(sums[r][v], b[k * WIDTH + column + v], word);
                }
            UNROLLED for (int r = 0; r < TILE; r++)
                UNROLLED for (int v = 0; v < WIDE; v++)
                    to[r * stride + v] = ADDS ? to[r * stride + v] + sums[r][v] : sums[r][v];
        }
}

// The words of rows[0] and, in bf16, of the row that lies `stride` further.
static inline Bits paired(const Floats* rows, int stride) {
#if HAS_BF16
    const Shorts both = (Shorts)_mm512_cvtne2ps_pbh((__m512)rows[stride], (__m512)rows[0]);
    return interleaved(both, both, 0, LANES);
#endif
    return BF16 ? rounded(rows[0]) | rounded(rows[stride]) << 16 : (Bits)rows[0];
}

// Heads of one kind, side by side.
template <int COUNT>
struct Rows {
    alignas(64) Number numbers[COUNT][SIZE];
    Bits pairs[COUNT / PAIR][ALONG];

    const uint32_t* words() const { return (const uint32_t*)numbers; }

    void set(int row, const Number* from) {
        from ? memcpy(numbers[row], from, sizeof *numbers) : memset(numbers[row], 0, sizeof *numbers);
    }

    // As a product needs them that sums over the rows: [count / PAIR, SIZE] words.
    const Bits* in_pairs(int count) {
        if (!BF16) return (const Bits*)numbers;
        for (int row = 0; row < count; row += 2)
            UNROLLED for (int v = 0; v < ALONG; v++) {
                const Shorts *a = (const Shorts*)numbers[row], *b = (const Shorts*)numbers[row + 1];
                pairs[row / 2][v] = interleaved(a[v / 2], b[v / 2], v % 2 * LANES, (2 + v % 2) * LANES);
            }
        return *pairs;
    }
};

// Some queries of one key head, and the chunk of keys that they have come to.
struct Block {
    const Call& call;
    const int64_t head, first, count;
    Ints tokens[ACROSS];
    int64_t start = 0, length = 0;
    Rows<KEYS> keys, values;

    Block(const Call& call, int64_t head, int64_t number)
        : call(call), head(head), first(number * QUERIES),
          count(call.tokens * GROUP - first < QUERIES ? call.tokens * GROUP - first : QUERIES) {
        for (int v = 0; v < ACROSS; v++) tokens[v] = (lanes() + (int)first + v * LANES) / GROUP;
    }

    int64_t place(int query) const {
        return (((first + query) / GROUP * HEADS + head) * GROUP + (first + query) % GROUP) * SIZE;
    }

    // Copies the block's part of a tensor, also as [WORDS, QUERIES] words.
    void read(const Number* from, Rows<QUERIES>& rows, Bits* turned) const {
        for (int query = 0; query < QUERIES; query++)
            rows.set(query, query < count ? from + place(query) : nullptr);
        for (int word = 0; word < WORDS; word++)
            for (int query = 0; query < QUERIES; query++)
                ((uint32_t*)turned)[word * QUERIES + query] = rows.words()[query * WORDS + word];
    }

    void write(const Floats (*turned)[ACROSS], Number* to) const {
        Bits words[WORDS][ACROSS];
        for (int word = 0; word < WORDS; word++)
            for (int v = 0; v < ACROSS; v++) words[word][v] = paired(&turned[word * PAIR][v], ACROSS);
        for (int query = 0; query < count; query++) {
            uint32_t* row = (uint32_t*)(to + place(query));
            for (int word = 0; word < WORDS; word++) row[word] = ((uint32_t*)words[word])[query];
        }
    }

    bool any_sees(int64_t key) const {
        return key < call.keys && call.firsts[key] <= (first + count - 1) / GROUP
            && call.ends[key] > first / GROUP;
    }

    // Moves on to the next keys that any query sees, filled up to whole tiles.
    bool next() {
        for (start += length; start < call.keys && !any_sees(start);) start++;
        for (length = 0; length < KEYS && any_sees(start + length);) length += TILE;
        for (int j = 0; j < length; j++) {
            const bool exists = start + j < call.keys;
            const Number* key = call.pool + (int64_t)call.slots[start + j * exists] * SLOT + head * SIZE;
            keys.set(j, exists ? key : nullptr), values.set(j, exists ? key + HEADS * SIZE : nullptr);
        }
        return length > 0;
    }

    void score(const Bits* queries, Floats (*scores)[ACROSS]) const {
        multiply<ACROSS, WORDS, 1, false>(keys.words(), queries, *scores, length, WORDS);
        for (int j = 0; j < length; j++) {
            const bool exists = start + j < call.keys;
            const int from = exists ? call.firsts[start + j] : 0, to = exists ? call.ends[start + j] : 0;
            if (from <= first / GROUP && to > (first + QUERIES - 1) / GROUP) continue;
            for (int v = 0; v < ACROSS; v++) {
                scores[j][v] = tokens[v] >= from ? scores[j][v] : -__builtin_inff();
                scores[j][v] = tokens[v] < to ? scores[j][v] : -__builtin_inff();
            }
        }
    }
};

static int64_t blocks_of(const Call& call) { return (call.tokens * GROUP + QUERIES - 1) / QUERIES; }

static void forward_block(const Call& call, int64_t head, int64_t number) {
    Block block(call, head, number);
    Rows<QUERIES> rows;
    Bits queries[WORDS * ACROSS], weights[KEYS / PAIR][ACROSS];
    Floats scores[KEYS][ACROSS], mixed[SIZE][ACROSS] = {}, peak[ACROSS], total[ACROSS] = {};
    block.read(call.queries, rows, queries);
    for (int v = 0; v < ACROSS; v++) peak[v] = Floats{} - 1e30f;
    while (block.next()) {
        const int length = block.length;
        block.score(queries, scores);
        Floats most[ACROSS], fading[ACROSS];
        UNROLLED for (int v = 0; v < ACROSS; v++) most[v] = peak[v];
        for (int j = 0; j < length; j++)
            UNROLLED for (int v = 0; v < ACROSS; v++) most[v] = scores[j][v] > most[v] ? scores[j][v] : most[v];
        UNROLLED for (int v = 0; v < ACROSS; v++)
            fading[v] = exponential(peak[v] - most[v]), peak[v] = most[v], total[v] *= fading[v];
        for (int d = 0; d < SIZE; d++)
            UNROLLED for (int v = 0; v < ACROSS; v++) mixed[d][v] *= fading[v];
        for (int j = 0; j < length; j += PAIR)
            UNROLLED for (int v = 0; v < ACROSS; v++) {
                Floats odds[PAIR];
                UNROLLED for (int p = 0; p < PAIR; p++)
                    total[v] += odds[p] = exponential(scores[j + p][v] - most[v]);
                weights[j / PAIR][v] = paired(odds, 1);
            }
        const uint32_t* values = (const uint32_t*)block.values.in_pairs(length);
        multiply<ACROSS, 1, SIZE, true>(values, *weights, *mixed, SIZE, length / PAIR);
    }
    for (int v = 0; v < ACROSS; v++) {
        const Floats share = 1.f / total[v];
        for (int d = 0; d < SIZE; d++) mixed[d][v] *= share;
    }
    block.write(mixed, call.output);
    float* logs = call.log_totals + (head * blocks_of(call) + number) * QUERIES;
    for (int query = 0; query < QUERIES; query++)
        logs[query] = query < block.count ? ((float*)peak)[query] + __builtin_logf(((float*)total)[query]) : 0;
}

static void backward_block(
    const Call& call, int64_t head, int64_t number, const Number* grad, Number* query_grads, float* state_grads
) {
    Block block(call, head, number);
    Rows<QUERIES> asked, incoming;
    Bits queries[WORDS * ACROSS], grads[WORDS * ACROSS], by_keys[KEYS / PAIR][ACROSS];
    Floats scores[KEYS][ACROSS], slopes[KEYS][ACROSS], sums[SIZE][ACROSS] = {}, logs[ACROSS], mean[ACROSS] = {};
    alignas(64) Number by_queries[2][KEYS][QUERIES];
    memcpy(logs, call.log_totals + (head * blocks_of(call) + number) * QUERIES, sizeof logs);
    block.read(grad, incoming, grads);
    block.read(call.output, asked, queries);
    for (int word = 0; word < WORDS; word++)
        for (int v = 0; v < ACROSS; v++)
            mean[v] = add_products(mean[v], grads[word * ACROSS + v], queries[word * ACROSS + v]);
    block.read(call.queries, asked, queries);
    const Bits* factors[2] = {asked.in_pairs(QUERIES), incoming.in_pairs(QUERIES)};
    while (block.next()) {
        const int length = block.length;
        block.score(queries, scores);
        multiply<ACROSS, WORDS, 1, false>(block.values.words(), grads, *slopes, length, WORDS);
        for (int j = 0; j < length; j += PAIR)
            UNROLLED for (int v = 0; v < ACROSS; v++) {
                Floats found[PAIR];
                UNROLLED for (int p = 0; p < PAIR; p++) {
                    const Floats weight = exponential(scores[j + p][v] - logs[v]);
                    found[p] = weight * (slopes[j + p][v] - mean[v]);
                    narrow(found[p], by_queries[0][j + p] + v * LANES);
                    narrow(weight, by_queries[1][j + p] + v * LANES);
                }
                by_keys[j / PAIR][v] = paired(found, 1);
            }
        const uint32_t* keys = (const uint32_t*)block.keys.in_pairs(length);
        multiply<ACROSS, 1, SIZE, true>(keys, *by_keys, *sums, SIZE, length / PAIR);
        for (int kind = 0; kind < 2; kind++) {
            Floats* to = (Floats*)(state_grads + ((kind * HEADS + head) * (call.keys + TILE) + block.start) * SIZE);
            multiply<ALONG, QUERIES / PAIR, 1, true>(
                (const uint32_t*)by_queries[kind], factors[kind], to, length, QUERIES / PAIR
            );
        }
    }
    block.write(sums, query_grads);
}

extern "C" void forward(const Call* call, int threads) {
    const int64_t blocks = blocks_of(*call);
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int64_t item = 0; item < HEADS * blocks; item++) forward_block(*call, item / blocks, item % blocks);
}

// Blocks are dealt to `parts` sums, [parts, 2, HEADS, keys + TILE, SIZE], so no two threads share one.
extern "C" void backward(
    const Call* call, const Number* grad, Number* query_grads, float* state_grads, int parts, int threads
) {
    const int64_t each = (call->keys + TILE) * SIZE;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int item = 0; item < HEADS * parts; item++) {
        const int64_t head = item / parts, part = item % parts;
        float* own = state_grads + part * 2 * HEADS * each;
        for (int kind = 0; kind < 2; kind++) memset(own + (kind * HEADS + head) * each, 0, each * sizeof(float));
        for (int64_t number = part; number < blocks_of(*call); number += parts)
            backward_block(*call, head, number, grad, query_grads, own);
    }
}
