// Computes a causal convolution from each sequence's recurrent state, and saves the states that a step asks for.
#include "states.cuh"

// Without gates, SiLU follows the convolution.
struct Convolution {
    Rows input_gate, output_gate, values, weight, bias, output;
    u32 taps, head_channels;
};

// One channel of what a chunk convolves: the rows of the state that it starts from, and then its own tokens.
struct Signal {
    const Convolution& convolution;
    const States& states;
    // This is null at position 0.
    const u32* from;
    u32 first_row, channel;

    // A head's state has a row of channels for each earlier token, the oldest first.
    DEVICE float& stored(const u32* state, u32 row) const {
        u32 width = convolution.head_channels;
        return *states.at(state, channel / width, row * width + channel % width);
    }

    DEVICE float operator[](u32 index) const {
        u32 kept = convolution.taps - 1, row = first_row + index - kept;
        if (index < kept) return from ? stored(from, index) : 0.f;
        float value = convolution.values.get(row, channel);
        return convolution.input_gate.data ? convolution.input_gate.get(row, channel) * value : value;
    }
};

// The thread of a chunk's first token computes all the tokens that see the old state, and then saves the new ones. No
// other thread touches that channel of a state, so a save may replace the old one. Grid: (rows, blocks of channels).
KERNEL(convolve, 256, Convolution convolution, States states, const u32* plan) {
    u32 channel = blockIdx.y * blockDim.x + threadIdx.x, token = plan[2 * blockIdx.x], kept = convolution.taps - 1;
    if (channel >= convolution.output.columns || (token > 0 && token < kept)) return;
    ChunkRecord record(plan, blockIdx.x, states);
    Signal signal{convolution, states, record.from(), blockIdx.x - token, channel};

    u32 end = token > 0 ? token + 1 : record.tokens() < kept ? record.tokens() : kept;
    for (u32 index = token; index < end; index++) {
        float sum = convolution.bias.data ? convolution.bias.get(0, channel) : 0.f;
        for (u32 tap = 0; tap <= kept; tap++) {
            sum = fmaf(convolution.weight.get(tap, channel), signal[index + tap], sum);
        }
        u32 row = signal.first_row + index;
        float gate = convolution.output_gate.data ? convolution.output_gate.get(row, channel) : sigmoid(sum);
        convolution.output.set(row, channel, sum * gate);
    }
    if (token > 0) return;
    // Every save reads only rows of the old state that lie after the one being written.
    for (u32 row = 0; row < kept; row++) {
        for (u32 save = 0; save < record.saves(); save++) {
            signal.stored(record.save_pages(save), row) = signal[record.save_tokens(save) + row];
        }
    }
}
