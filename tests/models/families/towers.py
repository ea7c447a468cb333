"""LLaVA-NeXT, Yi-VL and Qwen3-ASR."""

import json
import re
import wave
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from fixture import HEAD, TEXT, TOWER, Fixture, Json, byte_tokenizer
from PIL import Image
from safetensors.torch import load_file, save_file

CLIP: Json = TOWER | {"num_hidden_layers": 2, "image_size": 24, "patch_size": 6}
TILE: Json = {"size": {"shortest_edge": 24}, "crop_size": {"height": 24, "width": 24}}
CANVASES = [[24, 48], [48, 24], [48, 48], [72, 24], [24, 72]]


def write_json(path: Path, values: Json) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n")


def any_resolution(tokenizer: Any, template: str) -> Any:
    images = transformers.LlavaNextImageProcessorPil(image_grid_pinpoints=CANVASES, **TILE)
    return transformers.LlavaNextProcessor(images, tokenizer, 6, "default", template, num_additional_image_tokens=1)


class YiVl(transformers.LlavaForConditionalGeneration):
    """transformers has no Yi-VL, so this is its LLaVA with the projector that the maker describes."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        tower, text = config.vision_config.hidden_size, config.text_config.hidden_size
        self.model.multi_modal_projector = torch.nn.Sequential(
            OrderedDict(
                linear_0=torch.nn.Linear(tower, text),
                norm_1=torch.nn.LayerNorm(text),
                activation_2=torch.nn.GELU(),
                linear_3=torch.nn.Linear(text, text),
                norm_4=torch.nn.LayerNorm(text),
            )
        )

    @classmethod
    def from_config(cls, config: Any) -> "YiVl":
        return cls(config)


class PaddingProcessor:
    """Lays each picture in the middle of a square of the mean colour, before LLaVA's processor gets it."""

    def __init__(self, tokenizer: Any, template: str) -> None:
        self.images = transformers.CLIPImageProcessorPil(**TILE)
        self.llava = transformers.LlavaProcessor(self.images, tokenizer, 6, "default", num_additional_image_tokens=1)

    def save_pretrained(self, folder: Path) -> None:
        self.images.save_pretrained(folder / "vit" / "clip")
        byte_tokenizer([]).save_pretrained(folder)

    def __call__(self, images: list[Image.Image], **others: object) -> Any:
        (image,) = images
        side = max(image.size)
        square = Image.new("RGB", (side, side), tuple(int(255 * mean) for mean in self.images.image_mean))
        square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
        inputs = self.llava(images=[square], **others)
        # Yi-VL has no token for images. Baton puts token 0 in their places, so that is the one to score.
        inputs["input_ids"][inputs["input_ids"] == self.llava.image_token_id] = 0
        return inputs


def publish_yi(folder: Path) -> None:
    """The decoder's settings are at the top and the encoder's in its own folder, and no token stands for images."""
    saved = json.loads((folder / "config.json").read_text())
    write_json(folder / "vit" / "clip" / "config.json", saved["vision_config"])
    own = {
        "architectures": ["LlavaLlamaForCausalLM"],
        "model_type": "llava",
        "image_aspect_ratio": "pad",
        "mm_projector_type": "mlp2x_gelu_Norm",
        "mm_vision_select_feature": "patch",
        "mm_vision_select_layer": -2,
        "mm_vision_tower": "./vit/clip",
    }
    write_json(folder / "config.json", saved["text_config"] | own)
    renames = {
        r".*vision_tower\.(vision_model\.)?": "model.vision_tower.vision_tower.vision_model.",
        r".*multi_modal_projector\.[a-z]+_": "model.mm_projector.",
        r".*lm_head\.": "lm_head.",
        r".*language_model\.(model\.)?": "model.",
    }
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        for old, new in renames.items():
            name = re.sub(f"^{old}", new, name)
        tensors[name] = tensor
    save_file(tensors, folder / "model.safetensors")


AUDIO_TOKENS = {
    "audio_token": "<|audio_pad|>",
    "audio_bos_token": "<|audio_start|>",
    "audio_eos_token": "<|audio_end|>",
}
BANDS, RATE = 20, 16_000
# Like the published template, this keeps only the system's text and the clips.
AUDIO_TEMPLATE = (
    "{% for message in messages if message.role == 'system' %}{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}{{ part.text }}{% endfor %}{% endif %}{% endfor %}"
    "{% for message in messages if message.content is not string %}"
    "{% for part in message.content if part.type == 'audio' %}<|audio_start|><|audio_pad|><|audio_end|>{% endfor %}"
    "{% endfor %} Write down what is said:"
)


def sweeps(samples: int, seed: int) -> Any:
    """Two gliding tones over noise, which fade in so far that the spectrogram's floor matters."""
    time, random = np.arange(samples) / RATE, np.random.default_rng(seed)
    tones = sum(np.sin(2 * np.pi * pitch * (time + 0.06 * np.sin(11 * time + pitch))) for pitch in (310, 2900))
    sound = (0.4 * tones + 0.03 * random.normal(size=samples)) * np.clip(9 * time - 0.5, 0, 1) ** 3
    return (32767 * sound).astype("<i2")


def clips(folder: Path) -> list[tuple[Json, Json]]:
    """One clip ends within a second of its second tile, and the other is shorter than the least length."""
    tokenizer = byte_tokenizer(list(AUDIO_TOKENS.values()), **AUDIO_TOKENS)
    features = transformers.Qwen3ASRFeatureExtractor(feature_size=BANDS)
    processor = transformers.Qwen3ASRProcessor(features, tokenizer, AUDIO_TEMPLATE)
    processor.save_pretrained(folder)
    cases = []
    for seed, (name, samples) in enumerate({"long.wav": 36_001, "short.wav": 4_000}.items()):
        sound = sweeps(samples, seed)
        with wave.open(str(folder / name), "wb") as file:
            file.setparams((1, 2, RATE, samples, "NONE", ""))
            file.writeframes(sound.tobytes())
        messages = [
            {"role": "system", "content": "Two tones glide. "},
            {"role": "user", "content": [{"type": "audio"}]},
        ]
        text = tokenizer.apply_chat_template(messages, chat_template=AUDIO_TEMPLATE, tokenize=False)
        inputs = processor(text=[text], audio=[sound.astype(np.float32) / 32768], text_kwargs={"padding": False})
        tokens = inputs["input_ids"][0].tolist()
        start = tokens.index(256)
        clip = {"file": name, "text": text, "start": start, "end": start + tokens.count(256)}
        extra = {key: inputs[key] for key in ("input_features", "input_features_mask")}
        cases.append(({"tokens": tokens, "adapter": None, "image": clip}, extra))
    return cases


def prepare_audio(name: str, tensor: torch.Tensor) -> None:
    if "conv2d" in name and name.endswith("weight"):
        tensor.normal_(0, 1.6 / tensor[0].numel() ** 0.5)
    elif name.endswith("ln_post.weight"):
        tensor.add_(1)


def prepare_newline(name: str, tensor: torch.Tensor) -> None:
    if name.endswith("image_newline"):
        tensor.normal_(0, 1)


FAMILIES = {
    # One picture loses rows of a square canvas, and the other loses columns of a tall one.
    "llava_next": Fixture(
        "llava_next",
        {"text_config": TEXT, "vision_config": CLIP, "image_token_index": 256, "image_grid_pinpoints": CANVASES},
        prepare=prepare_newline,
        processor=any_resolution,
        pictures={"wide.png": (83, 50), "tall.png": (19, 90)},
    ),
    "yi_vl": Fixture(
        "llava",
        {"text_config": TEXT, "vision_config": CLIP | {"hidden_act": "gelu"}, "image_token_index": 0},
        processor=PaddingProcessor,
        publish=publish_yi,
        auto_class=YiVl,
    ),
    "qwen3_asr": Fixture(
        "qwen3_asr",
        {
            "text_config": TEXT | HEAD | {"model_type": "qwen3", "intermediate_size": 32, "tie_word_embeddings": True},
            "audio_config": {
                "num_mel_bins": BANDS,
                "downsample_hidden_size": 6,
                "d_model": 32,
                "encoder_ffn_dim": 48,
                "encoder_layers": 2,
                "encoder_attention_heads": 2,
                "n_window_infer": 200,
                "output_dim": 64,
            },
            "audio_token_id": 256,
            "eos_token_id": [],
            "pad_token_id": 0,
        },
        prepare=prepare_audio,
        auto_class=transformers.AutoModelForMultimodalLM,
        prompts=clips,
    ),
}
