// Lists the variants of attention over FP8 pages. attention.cuh explains the numbers.
#include "attention.cuh"

ATTEND(attend_fp8_decode_64, Fp8Heads, 64, 64, 1, 2, 4)
ATTEND(attend_fp8_decode_128, Fp8Heads, 128, 128, 1, 4, 4)
ATTEND(attend_fp8_decode_256, Fp8Heads, 256, 256, 1, 4, 2)
ATTEND(attend_fp8_decode_512, Fp8Heads, 512, 512, 1, 4, 2)
ATTEND(attend_fp8_decode_latent, Fp8Latent, 576, 512, 1, 4, 1)
ATTEND(attend_fp8_prefill_64, Fp8Heads, 64, 64, 8, 1, 4)
ATTEND(attend_fp8_prefill_128, Fp8Heads, 128, 128, 8, 1, 4)
ATTEND(attend_fp8_prefill_256, Fp8Heads, 256, 256, 4, 2, 2)
ATTEND(attend_fp8_prefill_512, Fp8Heads, 512, 512, 2, 4, 2)
ATTEND(attend_fp8_prefill_latent, Fp8Latent, 576, 512, 2, 4, 2)
