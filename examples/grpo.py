"""Trains a model with TRL's GRPO on the CPU. Baton samples the answers, and takes the new weights after each step.

The model learns to follow "The capital of Spain is" with the name at once, instead of with "the largest city".

baton serve HuggingFaceTB/SmolLM2-135M-Instruct --disaggregate always --weights-dir /tmp/grpo
pip install trl requests && python examples/grpo.py /tmp/grpo
"""

import os
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

import requests
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

MODEL = os.environ.get("BATON_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
URL = os.environ.get("BATON_URL", "http://localhost:8000")
HEADERS = {"Authorization": f"Bearer {os.environ.get('BATON_API_KEY', 'none')}"}
WEIGHTS = Path(sys.argv[1]).resolve() / "policy"
STEPS, TEMPERATURE, ANSWER_TOKENS = 10, 0.9, 3
CAPITALS = {
    "France": "Paris",
    "Spain": "Madrid",
    "Italy": "Rome",
    "Germany": "Berlin",
    "Japan": "Tokyo",
    "Egypt": "Cairo",
    "Greece": "Athens",
    "Russia": "Moscow",
}

rewards: list[float] = []
differences: list[float] = []


def post(path: str, **body: Any) -> Any:
    reply = requests.post(URL + path, json=body, headers=HEADERS, timeout=600)
    if not reply.ok:
        sys.exit(f"{path}: {reply.text}")
    return reply.json()


def rollout(prompts: list[str], trainer: GRPOTrainer) -> dict[str, Any]:
    """Samples one answer for each prompt. TRL has already repeated each prompt for its group."""
    step = trainer.state.global_step
    prompt_ids = trainer.processing_class(prompts)["input_ids"]
    params = {"temperature": TEMPERATURE, "top_p": 1.0, "top_k": -1, "max_new_tokens": ANSWER_TOKENS}
    seeded = [params | {"sampling_seed": step * len(prompts) + index} for index in range(len(prompts))]
    replies = post("/generate", input_ids=prompt_ids, sampling_params=seeded, return_logprob=True)
    assert all(reply["meta_info"]["weight_version"] == f"step-{step}" for reply in replies)
    return {
        "prompt_ids": prompt_ids,
        "completion_ids": [reply["output_ids"] for reply in replies],
        "logprobs": [[entry[0] for entry in reply["meta_info"]["output_token_logprobs"]] for reply in replies],
    }


def names_the_capital(completions: list[str], capital: list[str], **_: Any) -> list[float]:
    scores = [float(text.lstrip().startswith(name)) for text, name in zip(completions, capital, strict=True)]
    rewards.append(fmean(scores))
    return scores


class ComparingTrainer(GRPOTrainer):
    """Also measures how far Baton's logprobs are from the trainer's. TRL does that only for vLLM."""

    def _get_per_token_logps_and_entropies(self, *arguments: Any, **options: Any) -> Any:
        computed = super()._get_per_token_logps_and_entropies(*arguments, **options)
        self.own_logprobs = computed[0].detach()
        return computed

    def compute_loss(self, model: Any, inputs: dict[str, Any], *arguments: Any, **options: Any) -> Any:
        loss = super().compute_loss(model, inputs, *arguments, **options)
        apart = (self.own_logprobs - inputs["sampling_per_token_logps"]).abs()
        differences.append(apart[inputs["completion_mask"].bool()].mean().item())
        print(f"step {self.state.global_step:2}: reward {rewards[-1]:.2f}, logprobs differ by {differences[-1]:.4f}")
        return loss


class UpdateCluster(TrainerCallback):
    """Sends the weights to Baton before the first step and after each one.

    Baton holds weights in bfloat16, so the trainer computes with the same rounded values. Its optimizer works on exact
    copies, since rounding would lose the small steps.
    """

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        self.exact = [weight.data for weight in model.parameters()]
        rounded = {name: weight.data.bfloat16() for name, weight in model.named_parameters()}
        for name, weight in model.named_parameters():
            weight.data = rounded[name].float()
        model.save_pretrained(WEIGHTS, state_dict=rounded)
        post("/update_weights_from_disk", model_path=str(WEIGHTS), weight_version=f"step-{state.global_step}")

    on_train_begin = on_step_end

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        for weight, exact in zip(model.parameters(), self.exact, strict=True):
            weight.data = exact


tasks = [{"prompt": f"The capital of {country} is", "capital": capital} for country, capital in CAPITALS.items()]
config = GRPOConfig(
    output_dir=str(WEIGHTS.parent),
    max_steps=STEPS,
    per_device_train_batch_size=32,
    num_generations=4,
    temperature=TEMPERATURE,
    max_completion_length=ANSWER_TOKENS,
    learning_rate=1e-4,
    lr_scheduler_type="constant",
    use_cpu=True,
    bf16=False,
    activation_checkpointing=False,
    save_strategy="no",
    disable_tqdm=True,
    report_to="none",
)
trainer = ComparingTrainer(
    model=AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
    args=config,
    train_dataset=Dataset.from_list(tasks),
    reward_funcs=names_the_capital,
    rollout_func=rollout,
    callbacks=[UpdateCluster()],
)
trainer.remove_callback(PrinterCallback)
trainer.train()

first, last, difference = fmean(rewards[:3]), fmean(rewards[-3:]), fmean(differences)
print(f"The reward went from {first:.2f} to {last:.2f}, and logprobs differed by {difference:.4f} on average.")
sys.exit(0 if last > first and difference < 0.02 else 1)
