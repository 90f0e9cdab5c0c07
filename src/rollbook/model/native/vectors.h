// Vectors as wide as the processor's. The build defines BF16, which makes a Number bf16 or fp32.

#include <stdint.h>
#include <string.h>

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

#if BF16 && LANES == 16 && defined(__AVX512BF16__)
#define HAS_BF16 1
#include <immintrin.h>
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef uint16_t Shorts __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));

#if BF16
typedef uint16_t Number;
#else
typedef float Number;
#endif
constexpr int PAIR = 4 / sizeof(Number);  // The numbers in a word.

#define UNROLLED _Pragma("GCC unroll 16")

// The nearest bf16, ties to even, in the low half of each lane.
static inline Bits rounded(Floats x) { return ((Bits)x + 0x7fff + ((Bits)x >> 16 & 1)) >> 16; }

static inline Floats widened(const Number* from) {
    Halves halves;
    Floats wide;
    BF16 ? memcpy(&halves, from, sizeof halves) : memcpy(&wide, from, sizeof wide);
    return BF16 ? (Floats)(__builtin_convertvector(halves, Bits) << 16) : wide;
}

// Stores each lane as a Number.
static inline void narrow(Floats wide, void* to) {
#if HAS_BF16
    const Halves halves = (Halves)_mm512_cvtneps_pbh((__m512)wide);
#else
    const Halves halves = __builtin_convertvector(rounded(wide), Halves);
#endif
    BF16 ? memcpy(to, &halves, sizeof halves) : memcpy(to, &wide, sizeof wide);
}

static inline Ints lanes() {
    Ints found;
    UNROLLED for (int lane = 0; lane < LANES; lane++) found[lane] = lane;
    return found;
}

// Number `from` + i of `a` and of `b` become word i. Numbers of `b` count from `b_from`.
static inline Bits interleaved(Shorts a, Shorts b, int from, int b_from) {
    return (Bits)__builtin_shuffle(a, b, (Shorts)((lanes() + from) | (lanes() + b_from) << 16));
}

// For x <= 0, to one rounding of fp32, or far less than one of bf16.
// Below e^-60 it is 0, so that no product with it is subnormal.
static inline Floats exponential(Floats x) {
    const float shift = 12582912.f + 127;  // Adding it leaves an exponent in the lowest bits.
    const Floats shifted = x * 1.44269504f + shift, whole = shifted - shift;
    Floats r = x - whole * 0.693359375f + whole * 2.12194440e-4f;  // ln 2, in two parts.
    Floats series = 1.f / 24 + r * (1.f / 120 + (BF16 ? Floats{} : r * (1.f / 720 + r * (1.f / 5040))));
    series = 1.f + r * (1.f + r * (0.5f + r * (1.f / 6 + r * series)));
    return x < -60.f ? 0.f : series * (Floats)((Bits)shifted << 23);
}

// A lane of `a` or `b` is a word: one fp32, or two bf16 that are neighbours in the sum.
#if HAS_BF16
static inline Floats add_products(Floats sum, Bits a, Bits b) {
    return (Floats)_mm512_dpbf16_ps((__m512)sum, (__m512bh)a, (__m512bh)b);
}
#elif BF16
static inline Floats add_products(Floats sum, Bits a, Bits b) {
    sum += (Floats)(a & 0xffff0000) * (Floats)(b & 0xffff0000);
    return sum + (Floats)(a << 16) * (Floats)(b << 16);
}
#else
static inline Floats add_products(Floats sum, Bits a, Bits b) { return sum + (Floats)a * (Floats)b; }
#endif
