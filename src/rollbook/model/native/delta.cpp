// The gated delta rule over a chunk of tokens, forward and backward, token by token in fp32.
//
// A strip of a head's matrix stays in the cache for the whole chunk. The backward pass keeps no
// matrices: with the updates known, it runs the recurrence again, transposed.
//
// The build defines HEADS, KEYS and VALUES (a head's sizes, multiples of 32), CHUNK and BF16.

#include "vectors.h"

constexpr int WIDE = LANES == 16 && KEYS % 64 == 0 && VALUES % 64 == 0 ? 4 : 2, STRIP = WIDE * LANES;
static const float SCALE = 1 / __builtin_sqrtf(KEYS);

struct Call {
    const Number *queries, *keys, *values, *betas;  // [rows, tokens, HEADS, ...]
    const float* log_decays;                        // [rows, tokens, HEADS]
    const float* before;                            // [rows, HEADS, KEYS, VALUES]
    Number* output;                                 // As the values
    float* after;                                   // As `before`, which it may be
    float* errors;                                  // As the values: each less what its key read
    int64_t rows, tokens;
};

// The gradient of each tensor of a `Call`.
struct Grads {
    Number *queries, *keys, *values, *betas;
    float *log_decays, *before;
    const Number* output;
    const float* after;
};

// A head's vector for each token, and zeros after the last.
template <int SIZE>
struct Vectors {
    alignas(64) float at[CHUNK + 1][SIZE];

    void read(const Number* from, int tokens, float scale = 1) {
        for (int t = 0; t < tokens; t++)
            for (int i = 0; i < SIZE; i += LANES) *(Floats*)&at[t][i] = widened(from + t * HEADS * SIZE + i) * scale;
        memset(at[tokens], 0, sizeof *at);
    }

    void write(Number* to, int tokens, float scale = 1) const {
        for (int t = 0; t < tokens; t++)
            for (int i = 0; i < SIZE; i += LANES) narrow(*(const Floats*)&at[t][i] * scale, to + t * HEADS * SIZE + i);
    }
};

struct Outer {
    const float *down, *across;
    float factor;
};
struct Read {
    const float* down;
    float* across;
    float factor;
};

template <int HEIGHT>
struct Strip {
    alignas(64) float at[HEIGHT][STRIP];

    // Decays the strip, adds outer products to it, and then multiplies vectors with it.
    template <int ADDS, int READS>
    void sweep(float decay, const Outer (&adds)[ADDS], const Read (&reads)[READS]) {
        Floats across[ADDS][WIDE], sums[READS][WIDE] = {};
        UNROLLED for (int a = 0; a < ADDS; a++)
            UNROLLED for (int v = 0; v < WIDE; v++) across[a][v] = ((const Floats*)adds[a].across)[v] * adds[a].factor;
        for (int i = 0; i < HEIGHT; i++) {
            Floats row[WIDE];
            UNROLLED for (int v = 0; v < WIDE; v++) {
                row[v] = ((Floats*)at[i])[v] * decay;
                UNROLLED for (int a = 0; a < ADDS; a++) row[v] += adds[a].down[i] * across[a][v];
                UNROLLED for (int r = 0; r < READS; r++) sums[r][v] += reads[r].down[i] * row[v];
            }
            UNROLLED for (int v = 0; v < WIDE; v++) ((Floats*)at[i])[v] = row[v];
        }
        UNROLLED for (int r = 0; r < READS; r++)
            UNROLLED for (int v = 0; v < WIDE; v++) ((Floats*)reads[r].across)[v] = sums[r][v] * reads[r].factor;
    }

    void read(const float* from) {
        for (int i = 0; i < HEIGHT; i++) memcpy(at[i], from + i * VALUES, sizeof *at);
    }
    void read_transposed(const float* from) {
        for (int i = 0; i < HEIGHT; i++)
            for (int j = 0; j < STRIP; j++) at[i][j] = from[j * VALUES + i];
    }
    void write(float* to) const {
        for (int i = 0; i < HEIGHT; i++) memcpy(to + i * VALUES, at[i], sizeof *at);
    }
};

template <int SIZE>
static inline float dot(const float* a, const float* b) {
    Floats sums = {};
    for (int i = 0; i < SIZE / LANES; i++) sums += ((const Floats*)a)[i] * ((const Floats*)b)[i];
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += sums[lane];
    return sum;
}

// What both passes read of one head of one row.
struct Head {
    const int tokens;
    const int64_t first, matrix;
    Vectors<KEYS> q, k;
    float beta[CHUNK + 1] = {}, decay[CHUNK + 1];

    Head(const Call& call, int64_t item)
        : tokens(call.tokens), first(item / HEADS * tokens * HEADS + item % HEADS), matrix(item * KEYS * VALUES) {
        q.read(call.queries + first * KEYS, tokens, SCALE), k.read(call.keys + first * KEYS, tokens);
        for (int t = 0; t < tokens; t++) {
            const float logarithm = call.log_decays[first + t * HEADS];
            decay[t] = logarithm < -40 ? 0 : __builtin_expf(logarithm);
            memcpy((char*)(beta + t + 1) - sizeof(Number), call.betas + first + t * HEADS, sizeof(Number));
        }
        decay[tokens] = 1;
    }
};

static void forward_head(const Call& call, int64_t item) {
    const Head h(call, item);
    Vectors<VALUES> error, read;
    Strip<KEYS> state;
    alignas(64) float known[STRIP];
    const float* none = h.k.at[h.tokens];
    error.read(call.values + h.first * VALUES, h.tokens);
    for (int c = 0; c < VALUES; c += STRIP) {
        state.read(call.before + h.matrix + c);
        state.sweep(1, {{none, none, 0}}, {{h.k.at[0], known, h.decay[0]}});
        for (int t = 0; t < h.tokens; t++) {
            for (int v = 0; v < WIDE; v++) ((Floats*)(error.at[t] + c))[v] -= ((Floats*)known)[v];
            state.sweep(
                h.decay[t], {{h.k.at[t], error.at[t] + c, h.beta[t]}},
                {{h.q.at[t], read.at[t] + c, 1}, {h.k.at[t + 1], known, h.decay[t + 1]}}
            );
        }
        state.write(call.after + h.matrix + c);
    }
    read.write(call.output + h.first * VALUES, h.tokens);
    for (int t = 0; t < h.tokens; t++) memcpy(call.errors + (h.first + t * HEADS) * VALUES, error.at[t], sizeof *error.at);
}

static void backward_head(const Call& call, const Grads& grads, int64_t item) {
    const Head h(call, item);
    const int tokens = h.tokens;
    // A key gets one gradient as it writes, and one as it reads.
    Vectors<VALUES> error, d_read, d_update;
    Vectors<KEYS> d_query, d_writing, d_reading;
    Strip<KEYS> strip;
    Strip<VALUES> turned;
    const float *none = h.k.at[tokens], *nothing = d_read.at[tokens];
    for (int t = 0; t < tokens; t++) memcpy(error.at[t], call.errors + (h.first + t * HEADS) * VALUES, sizeof *error.at);
    d_read.read(grads.output + h.first * VALUES, tokens);
    memset(d_update.at[tokens], 0, sizeof *d_update.at);
    auto through = [&](int t) { return -h.beta[t] * h.decay[t]; };
    for (int c = 0; c < VALUES; c += STRIP) {
        strip.read(grads.after + h.matrix + c);
        for (int t = tokens - 1; t >= 0; t--)
            strip.sweep(
                h.decay[t + 1], {{h.k.at[t + 1], d_update.at[t + 1] + c, through(t + 1)}, {h.q.at[t], d_read.at[t] + c, 1}},
                {{h.k.at[t], d_update.at[t] + c, 1}}
            );
        strip.sweep(h.decay[0], {{h.k.at[0], d_update.at[0] + c, through(0)}}, {{none, d_query.at[0], 0}});
        strip.write(grads.before + h.matrix + c);
    }
    // These passes leave out what a query reads of its own token. It has no part in a decay's
    // gradient, and would drown that of a head which forgets fast.
    for (int c = 0; c < KEYS; c += STRIP) {
        turned.read_transposed(grads.after + h.matrix + c * VALUES);
        for (int t = tokens; t > 0; t--)
            turned.sweep(
                t < tokens ? h.decay[t + 1] : 1, {{d_update.at[t], h.k.at[t] + c, -h.beta[t]}, {d_read.at[t], h.q.at[t] + c, 1}},
                {{error.at[t - 1], d_writing.at[t - 1] + c, h.beta[t - 1] * h.decay[t]}}
            );
        turned.read_transposed(call.before + h.matrix + c * VALUES);
        for (int t = 0; t < tokens; t++)
            turned.sweep(
                t ? h.decay[t - 1] : 1, {t ? Outer{error.at[t - 1], h.k.at[t - 1] + c, h.beta[t - 1]} : Outer{nothing, none, 0}},
                {{d_read.at[t], d_query.at[t] + c, h.decay[t]}, {d_update.at[t], d_reading.at[t] + c, through(t)}}
            );
    }
    // A log decay's gradient is the matrix times its own gradient, which each token changes so.
    double d_decay = 0;
    for (int i = 0; i < KEYS; i++)
        d_decay += dot<VALUES>(grads.before + h.matrix + i * VALUES, call.before + h.matrix + i * VALUES);
    for (int t = 0; t < tokens; t++) {
        grads.log_decays[h.first + t * HEADS] = h.decay[t] ? d_decay : 0;
        d_decay += dot<KEYS>(h.k.at[t], d_writing.at[t]) - dot<KEYS>(h.k.at[t], d_reading.at[t]);
        d_decay -= dot<KEYS>(h.q.at[t], d_query.at[t]);
        Number d_beta[LANES];
        narrow(Floats{} + dot<VALUES>(d_update.at[t], error.at[t]), d_beta);
        grads.betas[h.first + t * HEADS] = *d_beta;
        const float own = h.beta[t] * dot<VALUES>(error.at[t], d_read.at[t]);
        for (int i = 0; i < KEYS; i++) {
            d_writing.at[t][i] += d_reading.at[t][i] + own * h.q.at[t][i];
            d_query.at[t][i] += own * h.k.at[t][i];
        }
        for (int i = 0; i < VALUES; i++) d_update.at[t][i] *= h.beta[t];
    }
    d_query.write(grads.queries + h.first * KEYS, tokens, SCALE);
    d_writing.write(grads.keys + h.first * KEYS, tokens);
    d_update.write(grads.values + h.first * VALUES, tokens);
}

extern "C" void forward(const Call* call, int threads) {
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int64_t item = 0; item < call->rows * HEADS; item++) forward_head(*call, item);
}

extern "C" void backward(const Call* call, const Grads* grads, int threads) {
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int64_t item = 0; item < call->rows * HEADS; item++) backward_head(*call, *grads, item);
}
