#!/usr/bin/env python3
"""Records how transformers reads the clips in videos/, which it first draws if they are missing.

    python videos.py [NAME ...]      # needs what make.py does, and av and num2words

Each NAME.json holds:
  fixture, files         the checkpoint: a fixture with these files in place of its own, or else SmolVLM2 from the hub
  cases[].messages       a chat in OpenAI's form, whose URLs are names of files in videos/
  cases[].tokens         its prompt, which ends in the start of an answer
  cases[].logprobs       of the last of those tokens
  bfloat16               transformers' own error in bfloat16: mean and max over logprobs
"""

import json
import shutil
import sys
from fractions import Fraction
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import av
import make
import numpy as np
import pictures
import torch
import transformers
from fixture import Json
from PIL import Image, ImageDraw
from transformers.video_utils import load_video

FOLDER = Path(__file__).parent / "videos"
MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
QUESTION = {"type": "text", "text": "Describe what happens in this video."}
ANSWER = "A ball flies past a house, from the left to the right."
ANSWER_TOKENS = 32
# The fixtures have few special tokens, so these stand for Qwen's.
BORDERS, VIDEO_PAD = ("<row_1_col_1>", "<row_1_col_2>"), "<fake_token_around_image>"
CAPS = {"qwen2_vl": 150, "qwen3_5_vision": 30}


def draw(name: str, size: tuple[int, int], frames: int, rate: Fraction) -> None:
    with av.open(FOLDER / name, "w") as file:
        stream = file.add_stream("h264", rate, width=size[0], height=size[1], options={"crf": "28"})
        for index in range(frames):
            picture, left = pictures.house(), 400 * index // frames
            ImageDraw.Draw(picture).ellipse((left, 60, left + 80, 140), "blue")
            file.mux(stream.encode(av.VideoFrame.from_image(picture.resize(size))))
        file.mux(stream.encode())


def video(url: str | list[str], **options: float) -> Json:
    return {"type": "video_url", "video_url": {"url": url, **options}}


def fixture_files(name: str) -> tuple[str, dict[str, Any]]:
    fixture = "idefics3" if name == "smolvlm" else name
    config = json.loads((make.FIXTURES / fixture / "config.json").read_text())
    config.get("text_config", config)["max_position_embeddings"] = 4096
    if name == "smolvlm":
        config |= {"model_type": name, "architectures": ["SmolVLMForConditionalGeneration"]}
        config["vision_config"]["model_type"] = "smolvlm_vision"
        videos: Json = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}, "resample": 1}
        videos["video_sampling"], marker = {"fps": 1, "max_frames": 64, "video_size": {"longest_edge": 32}}, "<video>"
    else:
        config |= {"vision_start_token_id": 259, "vision_end_token_id": 260}
        videos = json.loads((make.FIXTURES / fixture / "preprocessor_config.json").read_text())
        if name.startswith("qwen3"):
            videos["size"] = {"shortest_edge": 1600, "longest_edge": 12000}
        if name in CAPS:
            videos |= {"cap_pixels_per_frame": True, "max_video_tokens": CAPS[name]}
        marker = VIDEO_PAD.join(BORDERS)
    template = (
        "{% for message in messages %}{% for part in message.content %}"
        f"{{{{ '<image>' if part.type == 'image' else '{marker}' if part.type == 'video' else part.text }}}}"
        "{% endfor %}{% endfor %}"
    )
    return fixture, {"config.json": config, "video_preprocessor_config.json": videos, "chat_template.jinja": template}


def fixture_processor(name: str, folder: Path, files: dict[str, Any]) -> Any:
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    template, settings = files["chat_template.jinja"], json.loads(json.dumps(files["video_preprocessor_config.json"]))
    if name == "smolvlm":
        images = transformers.SmolVLMImageProcessorPil(size=settings["size"], max_image_size=settings["max_image_size"])
        return transformers.SmolVLMProcessor(
            images, tokenizer, transformers.SmolVLMVideoProcessor(**settings), 4, template
        )
    tokenizer.image_token, tokenizer.video_token = "<image>", VIDEO_PAD
    tokenizer.vision_start_token, tokenizer.vision_end_token = BORDERS
    images = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    if name.startswith("qwen3"):
        return transformers.Qwen3VLProcessor(
            images, tokenizer, transformers.Qwen3VLVideoProcessor(**settings), template
        )
    kind = transformers.Qwen2_5_VLProcessor if name == "qwen2_5_vl" else transformers.Qwen2VLProcessor
    return kind(images, tokenizer, transformers.Qwen2VLVideoProcessor(**settings), template)


def prepare(processor: Any, parts: list[Json], answer: str | None) -> Json:
    """Gives transformers the chat in its own form. It may have one video."""
    is_smol = isinstance(processor, transformers.SmolVLMProcessor)
    content: list[Json] = []
    for part in parts:
        given = dict(part.get("video_url", {}))
        if part["type"] == "text":
            content.append(part)
        elif part["type"] == "image_url":
            content.append({"type": "image", "image": Image.open(FOLDER / part["image_url"]["url"])})
        elif isinstance(url := given.pop("url"), list):
            content.append({"type": "video", "video": np.stack([np.array(Image.open(FOLDER / name)) for name in url])})
            count, fps = len(url), given.get("fps", 1)
            metadata = {
                "total_num_frames": count,
                "fps": fps,
                "duration": count / fps,
                "frames_indices": [*range(count)],
            }
        else:
            processor.video_processor.max_frames = given.get("max_frames", 768)
            sample = partial(processor.video_processor.sample_frames, fps=given.get("fps", 1 if is_smol else 2))
            frames, metadata = load_video(str(FOLDER / url), backend="pyav", sample_indices_fn=sample)
            content.append({"type": "video", "video": frames})
    options = {"do_sample_frames": False, "video_metadata": [metadata]}
    messages = [{"role": "user", "content": content}]
    messages += [{"role": "assistant", "content": [{"type": "text", "text": answer}]}] if answer else []
    ending: Json = {"continue_final_message": True} if answer else {"add_generation_prompt": True}
    # Unless it is given a template, SmolVLM's processor uses one of its own for videos.
    ending |= {"chat_template": processor.chat_template} if "'video'" in processor.chat_template else {}
    inputs = processor.apply_chat_template(
        messages, tokenize=True, return_dict=True, return_tensors="pt", processor_kwargs=options, **ending
    )
    return {key: value for key, value in inputs.items() if torch.is_tensor(value) and "attention_mask" not in key}


def record(name: str, source: str | Path, processor: Any, chats: list[list[Json]], header: Json) -> None:
    load = transformers.AutoModelForImageTextToText.from_pretrained
    exact, rough = (load(source, dtype=dtype).eval() for dtype in (torch.float32, torch.bfloat16))
    cases, errors = [], []
    for parts in chats:
        answer = ANSWER
        if not header:
            inputs = prepare(processor, parts, None)
            generated = exact.generate(**inputs, max_new_tokens=ANSWER_TOKENS, do_sample=False)
            answer = processor.decode(generated[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()
            print(repr(answer), flush=True)
        inputs = prepare(processor, parts, answer)
        tokens, scored = inputs.pop("input_ids")[0].tolist(), len(processor.tokenizer.tokenize(" " + answer))
        logprobs = make.score(exact, tokens, len(tokens), inputs)[0][-scored:]
        # Real weights have a fixed bound.
        errors += [(logprobs - make.score(rough, tokens, len(tokens), inputs)[0][-scored:]).abs()] if header else []
        messages = [{"role": "user", "content": parts}, {"role": "assistant", "content": answer}]
        cases.append({"messages": messages, "tokens": tokens, "logprobs": logprobs.round(decimals=5).tolist()})
    if errors:
        header = header | {"bfloat16": {"mean": float(torch.cat(errors).mean()), "max": float(torch.cat(errors).max())}}
    recorded = {"version": 1, "transformers": transformers.__version__, **header, "cases": cases}
    (FOLDER / f"{name}.json").write_text(json.dumps(recorded, separators=(",", ":")) + "\n")
    print(name, header.get("bfloat16"), [len(case["tokens"]) for case in cases], flush=True)


def record_fixture(name: str) -> None:
    fixture, files = fixture_files(name)
    picture = {"type": "image_url", "image_url": {"url": "0.png"}}
    long = {"smolvlm": {}, "qwen2_vl": {"fps": 0.1}, "qwen2_5_vl": {"fps": 0.1}}.get(name, {"max_frames": 5})
    chats = [
        [QUESTION, video("ball.mp4"), QUESTION],
        [video("long.mp4", **long), QUESTION],
        [video(["0.png", "1.png", "2.png"], fps=0.5), QUESTION],
    ]
    # transformers gives SmolVLM either images or videos.
    chats += [] if name == "smolvlm" else [[picture, QUESTION, video("ball.mp4", fps=1), QUESTION, picture]]
    with TemporaryDirectory() as temporary:
        folder = Path(shutil.copytree(make.FIXTURES / fixture, temporary, dirs_exist_ok=True))
        (folder / "config.json").write_text(json.dumps(files["config.json"]))
        record(name, folder, fixture_processor(name, folder, files), chats, {"fixture": fixture, "files": files})


def main() -> None:
    if not FOLDER.exists():
        FOLDER.mkdir()
        draw("ball.mp4", (240, 112), 48, Fraction(12))
        draw("long.mp4", (64, 48), 562, Fraction(15, 2))
        for index in range(3):
            pictures.blobs(48, 32, index).save(FOLDER / f"{index}.png")
    for name in sys.argv[1:] or ["smolvlm", "qwen2_vl", "qwen2_5_vl", "qwen3_vl_moe", "qwen3_5_vision", "smolvlm2"]:
        if name == "smolvlm2":
            record(name, MODEL, transformers.AutoProcessor.from_pretrained(MODEL), [[video("ball.mp4"), QUESTION]], {})
        else:
            record_fixture(name)


if __name__ == "__main__":
    with torch.no_grad():
        main()
