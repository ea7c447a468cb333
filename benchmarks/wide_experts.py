"""What `--dp-attention` and spare experts give four ranks, on a generated DeepSeek-V3 with 256 experts.

    python benchmarks/wide_experts.py BATON [--memory-mib N]

It counts the tokens that a real group holds in a given memory, and its busiest rank's work under a skewed load.
Nothing is timed. It exits with 1 if either target is missed.
"""

import argparse
import contextlib
import json
import math
import random
import re
import struct
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from processes import MODEL_NAME, START_SECONDS, Json, Server, free_port, spawn

RANKS = 4
SPARES = 2
SLICED: list[object] = []
OWN_SEQUENCES: list[object] = ["--dp-attention", "--spare-experts", SPARES]
LEAST_TOKEN_RATIO = 3.5
MOST_IMBALANCE = 1.2

# The cache and the routing are DeepSeek-V3's own. The rest is narrower, with about its share of weights in experts.
LAYERS, HIDDEN, HEADS, HEAD, QUERY_RANK, LATENT, ROTATED, EXPERTS, VOCAB = 2, 128, 4, 32, 64, 512, 64, 256, 512
CONFIG = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "num_hidden_layers": LAYERS,
    "first_k_dense_replace": 0,
    "vocab_size": VOCAB,
    "max_position_embeddings": 1024,
    "hidden_size": HIDDEN,
    "intermediate_size": HIDDEN,
    "num_attention_heads": HEADS,
    "q_lora_rank": QUERY_RANK,
    "kv_lora_rank": LATENT,
    "qk_nope_head_dim": HEAD,
    "qk_rope_head_dim": ROTATED,
    "v_head_dim": HEAD,
    "rope_theta": 10000,
    "rms_norm_eps": 1e-6,
    "moe_intermediate_size": HIDDEN,
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
}
PAGE_TOKENS = 16
TOKEN_BYTES = 2 * LAYERS * (LATENT + ROTATED)
# A prompt's last token is always computed again, so each of these leaves four pages that a repeat can find.
PROMPT_TOKENS = 4 * PAGE_TOKENS + 1
PROMPTS_IN_A_CALL = 64
SMALL_POOL_TOKENS = 8192
TOPICS, CLIENTS, WARM_UP_REQUESTS, MEASURED_REQUESTS = 2, 32, 200, 300
MIB = 1 << 20


def tensor_shapes() -> Iterator[tuple[str, list[int]]]:
    yield from [("model.embed_tokens", [VOCAB, HIDDEN]), ("model.norm", [HIDDEN]), ("lm_head", [VOCAB, HIDDEN])]
    layer = {
        "input_layernorm": [HIDDEN],
        "self_attn.q_a_proj": [QUERY_RANK, HIDDEN],
        "self_attn.q_a_layernorm": [QUERY_RANK],
        "self_attn.q_b_proj": [HEADS * (HEAD + ROTATED), QUERY_RANK],
        "self_attn.kv_a_proj_with_mqa": [LATENT + ROTATED, HIDDEN],
        "self_attn.kv_a_layernorm": [LATENT],
        "self_attn.kv_b_proj": [2 * HEADS * HEAD, LATENT],
        "self_attn.o_proj": [HIDDEN, HEADS * HEAD],
        "post_attention_layernorm": [HIDDEN],
        "mlp.gate": [EXPERTS, HIDDEN],
    }
    for expert in ["shared_experts", *(f"experts.{number}" for number in range(EXPERTS))]:
        layer |= {f"mlp.{expert}.{part}_proj": [HIDDEN, HIDDEN] for part in ["gate", "up", "down"]}
    yield from ((f"model.layers.{index}.{name}", shape) for index in range(LAYERS) for name, shape in layer.items())


def write_model(folder: Path) -> None:
    """Writes bfloat16 weights: ones in the norms, and in the matrices random values between 1/32 and 1/8 in size."""
    rng, sign_and_exponent = random.Random(0), bytes(byte & 0x80 | 0x3D for byte in range(256))
    tensors = {}
    for name, shape in tensor_shapes():
        values = bytearray(rng.randbytes(2 * math.prod(shape)))
        values[1::2] = values[1::2].translate(sign_and_exponent)
        tensors[f"{name}.weight"] = shape, values if len(shape) == 2 else b"\x80\x3f" * shape[0]
    for index in range(LAYERS):
        tensors[f"model.layers.{index}.mlp.gate.e_score_correction_bias"] = [EXPERTS], bytes(2 * EXPERTS)
    header, end = {}, 0
    for name, (shape, data) in tensors.items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + len(data)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    parts = [struct.pack("<Q", len(text)), text, *(data for _, data in tensors.values())]
    (folder / "model.safetensors").write_bytes(b"".join(parts))
    (folder / "config.json").write_text(json.dumps(CONFIG))


@dataclass
class Group:
    """A router, and one group of four ranks with its port for metrics."""

    router: Server
    leader: Server

    def generate(self, prompts: list[list[int]], max_tokens: int, worker: str | None = None) -> list[Json]:
        sampling = {"max_new_tokens": max_tokens, "temperature": 0}
        pin = {"X-Baton-Worker": worker} if worker else {}
        with self.router.open("/generate", {"input_ids": prompts, "sampling_params": sampling}, pin) as reply:
            return [answer["meta_info"] for answer in json.load(reply)]

    def workers(self) -> list[Json]:
        return [worker for worker in self.router.call("/v1/cluster")["workers"] if worker["state"] == "ready"]

    def memory_bytes(self) -> int:
        """All that the leader and the ranks hold, but for files that the kernel can read again."""
        rollups = "".join(Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in self.leader.pids())
        return 1024 * sum(map(int, re.findall(r"^Pss_(?:Anon|Shmem): +(\d+)", rollups, re.MULTILINE)))

    def counts(self, metric: str) -> list[float]:
        """Each rank's sum of a counter, once its heartbeats have brought the last step's."""
        last = None
        while True:
            with self.leader.open("/metrics") as reply:
                series = re.findall(
                    rf'^baton_worker_{metric}{{dp_rank="(\d+)".* (\S+)$', reply.read().decode(), re.MULTILINE
                )
            sums = [sum(float(value) for of, value in series if int(of) == rank) for rank in range(RANKS)]
            if sums == last:
                return sums
            last = sums
            time.sleep(1)


@contextlib.contextmanager
def start(baton: Path, model: Path, flags: list[object]) -> Iterator[Group]:
    etcd, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    urls = ["--listen-client-urls", etcd, "--advertise-client-urls", etcd, "--listen-peer-urls", peers]
    port, metrics = free_port(), free_port()
    worker = [baton, "worker", model, "--served-model-name", MODEL_NAME, "--device", "cpu", "--tp", RANKS, *flags]
    router = [baton, "router", "--tokens-only", "--port", port, "--grpc-port", 0]
    with (
        tempfile.TemporaryDirectory() as data,
        spawn(["etcd", "--data-dir", data, *urls]),
        spawn([*router, "--etcd", etcd]) as routing,
        spawn([*worker, "--etcd", etcd, "--metrics-port", metrics]) as leading,
    ):
        group, deadline = Group(Server(routing, port), Server(leading, metrics)), time.monotonic() + START_SECONDS
        while not (group.router.is_listening() and len(group.workers()) == (RANKS if "--dp-attention" in flags else 1)):
            if leading.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError("the group did not start")
            time.sleep(0.1)
        yield group


def fill(group: Group, worker: Json) -> int:
    """Fills a worker's pool with different prompts, and counts the tokens that it then finds of them."""
    rng = random.Random(worker["id"])
    # Each prompt of a call takes one more page while it runs.
    count = (worker["pages"]["total"] - PROMPTS_IN_A_CALL) // (PROMPT_TOKENS // PAGE_TOKENS)
    prompts = [rng.choices(range(VOCAB), k=PROMPT_TOKENS) for _ in range(count)]
    calls = [prompts[first : first + PROMPTS_IN_A_CALL] for first in range(0, count, PROMPTS_IN_A_CALL)]
    for call in calls:
        group.generate(call, 1, worker["id"])
    return sum(answer["cached_tokens"] for call in calls for answer in group.generate(call, 1, worker["id"]))


def hold(baton: Path, model: Path, flags: list[object], pool_tokens: int) -> tuple[int, int]:
    """Returns the tokens that a full group holds, and the bytes that it takes."""
    with start(baton, model, [*flags, "--kv-tokens", pool_tokens]) as group, ThreadPoolExecutor(RANKS) as threads:
        return sum(threads.map(lambda worker: fill(group, worker), group.workers())), group.memory_bytes()


def measure_capacity(baton: Path, model: Path, memory: int) -> bool:
    tokens = []
    for name, flags in [("--tp 4", SLICED), (f"--tp 4 --dp-attention --spare-experts {SPARES}", OWN_SEQUENCES)]:
        # In either shape every rank has a pool of whole pages. A small one shows what the rest takes.
        rest = hold(baton, model, flags, SMALL_POOL_TOKENS)[1] - RANKS * SMALL_POOL_TOKENS * TOKEN_BYTES
        if memory < 2 * rest:
            sys.exit(f"the group takes {rest / MIB:.0f} MiB without its KV; give it at least twice that")
        held, used = hold(baton, model, flags, (memory - rest) // (RANKS * TOKEN_BYTES))
        print(f"{name}: {held:,} tokens in {used / MIB:.0f} MiB, of which {rest / MIB:.0f} are not KV", flush=True)
        # The pool's books grow with it, so a group ends up a little over its memory, and pays for that in tokens.
        tokens.append(held * min(1, (memory - rest) / (used - rest)))
    print(f"tokens in {memory / MIB:.0f} MiB: {tokens[1] / tokens[0]:.2f} times as many", flush=True)
    return tokens[1] >= LEAST_TOKEN_RATIO * tokens[0]


def send_skewed(group: Group, topic: int, requests: int) -> None:
    """A few tokens make up most of a topic's text, a few openings most of its prompts, and a few prompts are long."""
    rng = random.Random(topic)
    words, zipf = rng.sample(range(VOCAB), VOCAB), [1 / place**2 for place in range(1, VOCAB + 1)]
    openings = [rng.choices(words, zipf, k=2 * PAGE_TOKENS) for _ in range(VOCAB)]
    rng.seed(f"{topic} {requests}")
    lengths = [min(int(32 * rng.paretovariate(1.5)), 512) for _ in range(requests)]
    prompts = [rng.choices(openings, zipf)[0] + rng.choices(words, zipf, k=length) for length in lengths]
    with ThreadPoolExecutor(CLIENTS) as threads:
        list(threads.map(lambda prompt: group.generate([prompt], 4), prompts))


def measure_balance(baton: Path, model: Path, spares: int) -> float:
    """Returns the worst imbalance, in experts or in own tokens. The hot experts change with the topic."""
    worst = 0.0
    with start(baton, model, ["--dp-attention", "--spare-experts", spares]) as group:
        for topic in range(TOPICS):
            metrics = ["expert_busiest_slots_total", "expert_slots_total", "tokens_total"]
            send_skewed(group, topic, WARM_UP_REQUESTS)
            before = [group.counts(metric) for metric in metrics]
            send_skewed(group, topic, MEASURED_REQUESTS)
            busiest, slots, tokens = (
                [after - first for after, first in zip(group.counts(metric), earlier, strict=True)]
                for metric, earlier in zip(metrics, before, strict=True)
            )
            in_experts, in_attention = (RANKS * max(busiest) / sum(slots), RANKS * max(tokens) / sum(tokens))
            print(
                f"--spare-experts {spares}, topic {topic}: the busiest rank does {in_experts:.2f} times the mean in "
                f"experts, layer by layer, and {in_attention:.2f} in its own tokens",
                flush=True,
            )
            worst = max(worst, in_experts, in_attention)
    return worst


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("baton", type=Path)
    parser.add_argument("--memory-mib", type=int, default=1024, help="what the whole group may take")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder)
        write_model(model)
        has_room = measure_capacity(args.baton, model, args.memory_mib * MIB)
        measure_balance(args.baton, model, 0)
        is_level = measure_balance(args.baton, model, SPARES) <= MOST_IMBALANCE
    missed = [name for name, is_met in [("tokens", has_room), ("balance", is_level)] if not is_met]
    print(f"missed a target: {', '.join(missed)}" if missed else "both targets are met")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
