"""Draws the pictures that the image tests use."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter


def blobs(width: int, height: int, seed: int) -> Image.Image:
    """Smooth colours, different in every corner."""
    coarse = np.random.default_rng(seed).integers(30, 226, (4, 5, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def house() -> Image.Image:
    picture = Image.new("RGB", (480, 220), "skyblue")
    draw = ImageDraw.Draw(picture)
    draw.rectangle((0, 170, 480, 220), "green")
    draw.ellipse((380, 15, 440, 75), "yellow")
    draw.rectangle((110, 100, 240, 190), "white")
    draw.polygon([(95, 100), (175, 40), (255, 100)], "red")
    draw.rectangle((160, 140, 190, 190), "saddlebrown")
    return picture.filter(ImageFilter.SMOOTH)
