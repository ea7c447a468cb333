"""Stores matrices as AWQ, GPTQ, Marlin and block-FP8 checkpoints do.

Each function returns the stored tensors by suffix, and the weights that they stand for.
"""

import torch
from torch import Tensor

Stored = tuple[dict[str, Tensor], Tensor]
GROUP = 32


def _round_to_nibbles(weight: Tensor, groups: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Codes [inputs, outputs], zeros and scales [groups, outputs], and the weights that result."""
    by_input = weight.T.float()
    members = [by_input[groups == group] for group in range(int(groups.max()) + 1)]
    low, high = torch.stack([m.amin(0) for m in members]), torch.stack([m.amax(0) for m in members])
    scales = ((high - low) / 15).half()
    zeros = (-low / scales).round().clamp(1, 15)
    codes = (by_input / scales[groups] + zeros[groups]).round().clamp(0, 15)
    return codes.long(), zeros.long(), scales, ((codes - zeros[groups]) * scales[groups].float()).T


def _pack_rows(nibbles: Tensor, order: tuple[int, ...] = tuple(range(8))) -> Tensor:
    """Eight neighbours of each row to a word, lowest nibble first."""
    eights = nibbles.reshape(len(nibbles), -1, 8)[..., list(order)]
    return (eights << torch.arange(0, 32, 4)).sum(-1).to(torch.int32)


def awq(weight: Tensor) -> Stored:
    codes, zeros, scales, rounded = _round_to_nibbles(weight, torch.arange(weight.shape[1]) // GROUP)
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    return {"qweight": _pack_rows(codes, order), "qzeros": _pack_rows(zeros, order), "scales": scales}, rounded


def gptq(weight: Tensor, act_order: bool) -> Stored:
    inputs = weight.shape[1]
    groups = (torch.randperm(inputs) if act_order else torch.arange(inputs)) // GROUP
    codes, zeros, scales, rounded = _round_to_nibbles(weight, groups)
    stored = {"qweight": _pack_rows(codes.T).T, "qzeros": _pack_rows(zeros - 1), "scales": scales}
    return stored | {"g_idx": groups.int()}, rounded


def symmetric_gptq(weight: Tensor, group: int) -> Stored:
    groups = weight.T.float().unflatten(0, (-1, group))
    scales = (groups.abs().amax(1) / 7.5).half()
    levels = (groups / scales[:, None]).round().clamp(-8, 7)
    codes, zeros = levels.flatten(0, 1).long() + 8, torch.full(scales.shape, 8)
    stored = {"qweight": _pack_rows(codes.T).T, "qzeros": _pack_rows(zeros - 1), "scales": scales}
    return stored, (levels * scales[:, None]).flatten(0, 1).T


def marlin(qweight: Tensor, scales: Tensor) -> dict[str, Tensor]:
    """Rearranges the tensors of symmetric GPTQ, and so returns no weights."""
    groups, outputs = scales.shape
    codes = (qweight[:, None].long() >> torch.arange(0, 32, 4)[:, None] & 15).flatten(0, 1)
    # An input is 16 band + 8 high + 2 pair + odd, and an output is 64 tile + 16 quarter + 8 side + column.
    digits = codes.reshape(-1, 2, 4, 2, outputs // 64, 4, 2, 8)
    nibbles = torch.einsum("bhpotqsc->btcpqosh", digits).reshape(len(digits), -1)
    scales = scales.reshape(-1, 8, 8) if groups > 1 else scales.reshape(-1, 4, 4, 2)
    return {"B": _pack_rows(nibbles), "s": scales.transpose(1, 2).reshape(groups, outputs)}


def fp8(weight: Tensor, block: int) -> Stored:
    # Blocks differ in size by up to four times, so that a scale from the wrong block shows.
    bands = weight.float().split(block)
    scales = torch.stack([torch.stack([b.abs().max() for b in band.split(block, 1)]) for band in bands]) / 448
    scales *= 1 + 3 * torch.rand_like(scales)
    spread = scales.repeat_interleave(block, 0).repeat_interleave(block, 1)[: weight.shape[0], : weight.shape[1]]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * spread
