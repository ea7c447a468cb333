// Lists the variants of attention over bfloat16 pages. attention.cuh explains the numbers.
#include "attention.cuh"

ATTEND(attend_decode_64, Bf16Heads, 64, 64, 1, 2, 4)
ATTEND(attend_decode_128, Bf16Heads, 128, 128, 1, 4, 4)
ATTEND(attend_decode_256, Bf16Heads, 256, 256, 1, 4, 2)
ATTEND(attend_decode_512, Bf16Heads, 512, 512, 1, 4, 2)
ATTEND(attend_decode_latent, Bf16Latent, 576, 512, 1, 4, 1)
ATTEND(attend_prefill_64, Bf16Heads, 64, 64, 8, 1, 4)
ATTEND(attend_prefill_128, Bf16Heads, 128, 128, 8, 1, 4)
ATTEND(attend_prefill_256, Bf16Heads, 256, 256, 4, 2, 2)
ATTEND(attend_prefill_512, Bf16Heads, 512, 512, 2, 4, 2)
ATTEND(attend_prefill_latent, Bf16Latent, 576, 512, 2, 4, 2)
