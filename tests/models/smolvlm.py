#!/usr/bin/env python3
"""Records how transformers describes pictures with SmolVLM-256M-Instruct, in the form of make.py's expected.json.

    python smolvlm.py                                   # a drawn picture in three tiles, into smolvlm/
    python smolvlm.py FOLDER LONGEST_EDGE PICTURE ...   # your pictures; then test with BATON_TEST_PICTURES=FOLDER

The longest edge is 512 for one tile, and 2048 in the model's own settings. Logprobs cover only the answer.
"""

import shutil
import sys
from pathlib import Path

import make
import pictures
import torch
import transformers
from PIL import Image, ImageOps

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Describe this picture."}]}]
ANSWER_TOKENS = 24


def record(folder: Path, names: list[str], longest_edge: int) -> None:
    processor = transformers.AutoProcessor.from_pretrained(MODEL, size={"longest_edge": longest_edge}, backend="pil")
    load = transformers.AutoModelForImageTextToText.from_pretrained
    exact, rough = (load(MODEL, dtype=dtype).eval() for dtype in (torch.float32, torch.bfloat16))
    text = processor.apply_chat_template(QUESTION, add_generation_prompt=True)
    border = processor.fake_image_token_id
    results = make.Results()
    for name in names:
        inputs = processor(text=text, images=[ImageOps.exif_transpose(Image.open(folder / name))], return_tensors="pt")
        prompt = inputs["input_ids"][0].tolist()
        tokens = exact.generate(**inputs, max_new_tokens=ANSWER_TOKENS, do_sample=False)[0].tolist()
        end = len(prompt) - prompt[::-1].index(border)
        image = {"file": name, "text": text, "start": prompt.index(border), "end": end}
        case = {"tokens": tokens, "prompt_length": len(prompt), "adapter": None, "image": image}
        results.add(case, exact, rough, {"pixel_values": inputs["pixel_values"]}, first_read=len(prompt) - 1)
        print(name, repr(processor.decode(tokens[len(prompt) :])), flush=True)
    results.write(folder, longest_edge=longest_edge)


def main() -> None:
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent / "smolvlm"
    folder.mkdir(parents=True, exist_ok=True)
    if sys.argv[1:]:
        record(folder, [Path(shutil.copy(picture, folder)).name for picture in sys.argv[3:]], int(sys.argv[2]))
    else:
        pictures.house().save(folder / "house.png")
        record(folder, ["house.png"], 1024)


if __name__ == "__main__":
    with torch.no_grad():
        main()
