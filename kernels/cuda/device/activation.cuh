// Defines the activation functions, which both `activate` and a product's gate apply.
#pragma once
#include "common.cuh"

struct Activation {
    enum Kind : u32 {
        SILU, GELU, GELU_TANH, QUICK_GELU, SIGMOID, SOFT_CAP, RELU_SQUARED, CLAMPED_SWIGLU, CLAMP, CLAMPED_SILU
    } kind;
    // `CLAMP` keeps its lower bound in `slope`.
    float cap, slope;

    DEVICE float operator()(float x) const {
        switch (kind) {
            case SILU: return x * sigmoid(x);
            case GELU: return 0.5f * x * (1.f + erff(x * 0.70710678f));
            case GELU_TANH: return 0.5f * x * (1.f + tanhf(0.79788456f * (x + 0.044715f * x * x * x)));
            case QUICK_GELU: return x * sigmoid(1.702f * x);
            case SIGMOID: return sigmoid(x);
            case RELU_SQUARED: return x < 0.f ? 0.f : x * x;
            case CLAMPED_SILU:
            case CLAMPED_SWIGLU: return capped(x) * sigmoid(slope * capped(x));
            case CLAMP: return x < slope ? slope : capped(x);
            default: return cap * tanhf(x / cap);
        }
    }

    DEVICE float gate(float x, float up) const {
        if (kind == CLAMPED_SWIGLU || kind == CLAMPED_SILU) up = up < -cap ? -cap : capped(up);
        if (kind == CLAMPED_SWIGLU) up += 1.f;
        return (*this)(x) * up;
    }

    // Unlike `fminf`, this keeps a NaN.
    DEVICE float capped(float x) const { return x > cap ? cap : x; }
};
