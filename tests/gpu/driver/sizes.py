"""How large each check is, on a GPU and on the stand-in."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shape:
    vocab: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int

    def matrices(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of a layer's products."""
        return {
            "qkv": ((self.heads + 2 * self.kv_heads) * self.head_dim, self.hidden),
            "out": (self.hidden, self.heads * self.head_dim),
            "gate_up": (2 * self.intermediate, self.hidden),
            "down": (self.hidden, self.intermediate),
        }

    def layer_weights(self) -> int:
        return sum(outputs * inputs for outputs, inputs in self.matrices().values())

    def layer_kv_bytes(self, tokens: int) -> int:
        return tokens * 2 * self.kv_heads * self.head_dim * 2

    def prefill_operations(self, tokens: int) -> int:
        attention = 2 * tokens * self.heads * self.head_dim
        return self.layers * tokens * (2 * self.layer_weights() + attention)

    def decode_bytes(self, cached_tokens: int) -> int:
        weights = self.layers * self.layer_weights() + self.vocab * self.hidden
        return 2 * weights + self.layers * self.layer_kv_bytes(cached_tokens)


@dataclass(frozen=True)
class Sizes:
    model: Shape
    # The tokens of the timed prompt, which is also the most that a step holds.
    prefill: int
    # The tokens that a decoding stream attends to.
    context: int
    streams: tuple[int, ...]
    product_rows: tuple[int, ...]
    # Other models' attention: the dimensions of keys, values (0 if latent) and outputs, then query heads a KV head.
    other_heads: tuple[tuple[int, int, int, int], ...]
    # The lengths of the sequences whose answers are compared, and the chunks that they are cut into.
    sequences: tuple[int, ...]
    chunks: tuple[int, ...]
    # Timed work rotates over this much data, so that the L2 cache cannot hold it.
    rotation_bytes: int
    # A time is the median of `samples`, each about this long.
    sample_seconds: float
    samples: int
    # The ceilings come from a copy of this size, and from a product of square matrices with this side.
    copy_bytes: int
    square: int
    # The tokens that each stream is timed over through the server.
    answer: int
    serve_flags: tuple[str, ...]
    # Patterns for the fixtures that run without the self-test, and with it.
    fixtures: tuple[str, ...]
    self_tested_fixtures: tuple[str, ...]
    sanitized_fixtures: tuple[str, ...]


LLAMA_8B = Sizes(
    model=Shape(vocab=128_256, hidden=4096, intermediate=14_336, layers=32, heads=32, kv_heads=8, head_dim=128),
    prefill=4096,
    context=1024,
    streams=(1, 32, 256),
    product_rows=(1, 8, 32, 64, 128, 256, 1024, 4096),
    other_heads=((64, 64, 64, 3), (128, 128, 128, 7), (256, 256, 256, 2), (512, 512, 512, 8), (576, 0, 512, 16)),
    sequences=(1100, 530, 257, 70, 17),
    chunks=(200, 7),
    rotation_bytes=200 << 20,
    sample_seconds=0.015,
    samples=5,
    copy_bytes=4 << 30,
    square=8192,
    answer=64,
    serve_flags=(),
    fixtures=("*",),
    self_tested_fixtures=("llama3", "deepseek_v3_fp8", "gptq_act_order"),
    sanitized_fixtures=("llama3", "gemma2", "deepseek_v3_fp8", "gptq_act_order", "llava"),
)

TINY = Sizes(
    model=Shape(vocab=512, hidden=128, intermediate=128, layers=2, heads=4, kv_heads=2, head_dim=32),
    prefill=48,
    context=32,
    streams=(1, 2, 3),
    product_rows=(1, 48),
    other_heads=((48, 0, 32, 2),),
    sequences=(37, 9),
    chunks=(7,),
    rotation_bytes=40 << 10,
    sample_seconds=0.0,
    samples=1,
    copy_bytes=1 << 20,
    square=64,
    answer=8,
    serve_flags=("--max-running=3", "--max-prefill-tokens=45", "--kv-tokens=1024"),
    fixtures=("gptq_act_order",),
    self_tested_fixtures=("qwen2",),
    sanitized_fixtures=("gemma2",),
)
