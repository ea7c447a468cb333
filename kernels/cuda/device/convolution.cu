// Computes a gated causal convolution from each sequence's recurrent state, and saves the states that a step asks for.
#include "common.cuh"

// One layer's states in a pool of pages. A state has `pages` pages.
struct States {
    Layer slot;
    u32 offset, pages, head_channels, padding;

    // A head's state has a row of channels for each earlier token, the oldest first.
    DEVICE float& at(const u32* state, u32 row, u32 channel) const {
        u32 index = offset + row * head_channels + channel % head_channels, cell_floats = slot.head_stride / 4;
        char* cell = slot.head(state[index / cell_floats], channel / head_channels);
        return reinterpret_cast<float*>(cell)[index % cell_floats];
    }
};

struct Convolution {
    Rows input_gate, output_gate, values, weight, bias, output;
    u32 taps, padding;
};

// One channel of what a chunk convolves: the rows of the state that it starts from, and then its own tokens.
struct Signal {
    const Convolution& convolution;
    const States& states;
    // This is null at position 0.
    const u32* from;
    u32 first_row, channel;

    DEVICE float operator[](u32 index) const {
        u32 kept = convolution.taps - 1, row = first_row + index - kept;
        if (index < kept) return from ? states.at(from, index, channel) : 0.f;
        return convolution.input_gate.get(row, channel) * convolution.values.get(row, channel);
    }
};

// `plan` has two words for each row: its token's index in its chunk, and where the chunk's record lies. A record has
// the chunk's tokens, its number of saves, and the pages of its state (or NONE); then each save's tokens and pages.
//
// The thread of a chunk's first token computes all the tokens that see the old state, and then saves the new ones. No
// other thread touches that channel of a state, so a save may replace the old one. Grid: (rows, blocks of channels).
KERNEL(convolve, 256, Convolution convolution, States states, const u32* plan) {
    u32 channel = blockIdx.y * blockDim.x + threadIdx.x, token = plan[2 * blockIdx.x], kept = convolution.taps - 1;
    if (channel >= convolution.output.columns || (token > 0 && token < kept)) return;
    const u32* record = plan + plan[2 * blockIdx.x + 1];
    Signal signal{convolution, states, record[2] == NONE ? nullptr : record + 2, blockIdx.x - token, channel};

    u32 end = token > 0 ? token + 1 : record[0] < kept ? record[0] : kept;
    for (u32 index = token; index < end; index++) {
        float sum = convolution.bias.data ? convolution.bias.get(0, channel) : 0.f;
        for (u32 tap = 0; tap <= kept; tap++) {
            sum = fmaf(convolution.weight.get(tap, channel), signal[index + tap], sum);
        }
        u32 row = signal.first_row + index;
        convolution.output.set(row, channel, sum * convolution.output_gate.get(row, channel));
    }
    if (token > 0) return;
    // Every save reads only rows of the old state that lie after the one being written.
    for (u32 row = 0; row < kept; row++) {
        for (u32 index = 0; index < record[1]; index++) {
            const u32* save = record + 2 + states.pages + index * (1 + states.pages);
            states.at(save + 1, row, channel) = signal[save[0] + row];
        }
    }
}
