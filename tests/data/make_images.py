"""Rewrites images/: a file of each kind, and expected.ppm, which holds what Pillow, torchvision and timm make of them.

The random transforms are those libraries' own code, fed the numbers of tessera::data::Random. Give the folder of the
public test images (jpegsuite in jpeg/, PngSuite in png/) as the argument; only the diagonal of each is stored.
"""

import io
import math
import pathlib
import struct
import sys
import types
import zlib
from unittest import mock

import numpy as np
import timm.data
import torch
from PIL import Image, ImageOps, PngImagePlugin
from timm.data import auto_augment, random_erasing
from torchvision import transforms
from torchvision.transforms import functional

FOLDER = pathlib.Path(__file__).resolve().parent / "images"
ERASED = (255, 0, 254)
MEAN, STD = np.array(timm.data.IMAGENET_DEFAULT_MEAN), np.array(timm.data.IMAGENET_DEFAULT_STD)


def philox(low, high, key):
    c0, c1, c2, c3, k0, k1 = (half for word in (low, high, key) for half in (word % 2**32, word >> 32))
    for _ in range(10):
        first, second = 0xD2511F53 * c0, 0xCD9E8D57 * c2
        c0, c1, c2, c3 = second >> 32 ^ c1 ^ k0, second % 2**32, first >> 32 ^ c3 ^ k1, first % 2**32
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return c0 | c1 << 32, c2 | c3 << 32


class Random:
    """Random(0, 0, sample), under the names of Python's `random`."""

    def __init__(self, sample):
        self.seed, self.id = philox(sample, 2**64 - 1, 0)
        self.position = -1

    def bits(self):
        self.position += 1
        return philox(self.position // 2, self.id, self.seed)[self.position % 2]

    def random(self):
        return (self.bits() >> 11) / 2**53

    def uniform(self, low, high):
        return low + (high - low) * self.random()

    def randint(self, low, high):
        return low + self.bits() % (high - low + 1)

    def gauss(self, mean, std):
        word = self.bits()
        radius = math.sqrt(-2 * math.log(((word >> 24) + 0.5) / 2**40))
        return mean + std * radius * math.cos(math.tau * (word % 2**24) / 2**24)

    def choices(self, items, count, **_):
        return (items[self.randint(0, len(items) - 1)] for _ in range(count))


def replay(transform, image, sample=0):
    """The levels of the result, with normalisation undone and erased pixels marked."""
    random = Random(sample)
    with (
        mock.patch.object(timm.data.transforms, "random", random),
        mock.patch.object(auto_augment, "random", random),
        mock.patch.object(auto_augment, "np", types.SimpleNamespace(random=types.SimpleNamespace(choice=random.choices))),
        mock.patch.object(random_erasing, "random", random),
        mock.patch.object(random_erasing, "_get_pixels", lambda *_, **__: math.nan),
        mock.patch.object(torch, "rand", lambda _: random.random()),
    ):
        result = transform(image, random) if transform is color_jitter else transform(image)
    if not isinstance(result, torch.Tensor):
        return np.asarray(result)
    levels = np.rint((result.permute(1, 2, 0).numpy() * STD + MEAN) * 255)
    return np.where(np.isnan(levels), ERASED, levels).astype(np.uint8)


def color_jitter(image, random):
    """ColorJitter draws all its numbers first, so here it is spelt out over torchvision's four steps."""
    jitter = transforms.ColorJitter(0.4, 0.5, 1.2, 0.3)
    steps = ["brightness", "contrast", "saturation", "hue"]
    while steps:
        chosen = random.randint(0, len(steps) - 1)
        step, steps[chosen] = steps[chosen], steps[-1]
        steps.pop()
        image = getattr(functional, f"adjust_{step}")(image, random.uniform(*getattr(jitter, step)))
    return image


def swin_train(size):
    return timm.data.create_transform(size, is_training=True, color_jitter=0.4, auto_augment="rand-m9-mstd0.5-inc1",
                                      interpolation="bicubic", re_prob=0.25, re_mode="pixel")


def picture(height, width):
    """Slopes, a hard edge and grain."""
    y, x = np.mgrid[:height, :width]
    slopes = np.stack([40 + 170 * x / width, 128 + 90 * np.sin(y / 3), 220 - 150 * (x + y) / (height + width)], axis=2)
    disc = np.hypot(x - width / 3, y - height / 2)[..., None] < height / 4
    grain = np.random.default_rng(0).integers(-15, 16, slopes.shape)
    return Image.fromarray((np.where(disc, [240, 20, 30], slopes) + grain).astype(np.uint8))


def encoded(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def interlaced_png_of_16_bits(image):
    """Pillow writes neither."""
    pixels = (np.asarray(image).astype(int) * 257).astype(">u2")
    passes = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)]
    rows = b"".join(b"\0" + row.tobytes() for y, x, down, across in passes for row in pixels[y::down, x::across])
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", *image.size, 16, 2, 0, 0, 1), b"IDAT" + zlib.compress(rows), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)


def kinds():
    rgb = picture(8, 16)
    rgba = Image.merge("RGBA", [*rgb.split(), rgb.split()[0]])
    cmyk = encoded(Image.merge("CMYK", [*ImageOps.invert(rgb).split(), rgb.split()[1].point(lambda k: k // 3)]), "JPEG")
    colour_space = cmyk.index(b"Adobe") + 11
    files = {
        "grey.jpg": encoded(rgb.convert("L"), "JPEG"),
        "progressive.jpg": encoded(rgb, "JPEG", progressive=True),
        "cmyk.jpg": cmyk,
        "ycck.jpg": cmyk[:colour_space] + b"\2" + cmyk[colour_space + 1:],
        "png.JPEG": encoded(rgb, "PNG"),
        "rgba.png": encoded(rgba, "PNG"),
        "grey_alpha.png": encoded(rgba.convert("LA"), "PNG"),
        "one_bit.png": encoded(rgb.convert("1"), "PNG"),
        "palette.png": encoded(rgb.quantize(16), "PNG", transparency=3),
        "grey_16.png": encoded(Image.fromarray(np.asarray(rgb.convert("L")).astype(np.uint16) * 256 + 99), "PNG"),
        "interlaced_16.png": interlaced_png_of_16_bits(rgb),
    }
    for tag in range(1, 9):
        exif = Image.Exif()
        exif.endian = "<>"[tag % 2]
        exif.update({0x10F: "maker", 0x112: tag})
        files[f"exif_{tag}.jpg"] = encoded(rgb, "JPEG", exif=exif, optimize=True)
    files["exif_8.png"] = encoded(rgb, "PNG", exif=exif)
    return files | other_orientations(rgb)


def exif_data(tags):
    exif = Image.Exif()
    exif.update(tags)
    return exif.tobytes()


def xmp_data(tag):
    return f'<rdf:Description tiff:Orientation="{tag}"/>'.encode()


def other_orientations(rgb):
    def png(key, value, add=PngImagePlugin.PngInfo.add_text, exif=None, **options):
        add(info := PngImagePlugin.PngInfo(), key, value, **options)
        return encoded(rgb, "PNG", pnginfo=info, exif=exif)

    def profile(tag):
        data = exif_data({0x10F: "a maker with a long name", 0x112: tag})
        return f"\nexif\n{len(data):8}\n{data[:36].hex()}\n{data[36:].hex()}\n"

    xmp, itxt = "XML:com.adobe.xmp", PngImagePlugin.PngInfo.add_itxt
    early = png(xmp, xmp_data(3))
    text, pixels = early.index(b"tEXt") - 4, early.index(b"IDAT") - 4
    return {
        "xmp.jpg": encoded(rgb, "JPEG", optimize=True, xmp=xmp_data(6), exif=exif_data({0x10F: "maker"})),
        "xmp_element.jpg": encoded(rgb, "JPEG", optimize=True, xmp=b"<tiff:Orientation/><tiff:Orientation>7<"),
        "exif_over_xmp.jpg": encoded(rgb, "JPEG", optimize=True, xmp=xmp_data(6), exif=exif_data({0x112: 1})),
        "xmp.png": png(xmp, xmp_data(5), itxt, lang="en", tkey="XMP"),
        "xmp_packed.png": png(xmp, b" " * 70000 + xmp_data(8), itxt, zip=True),
        "xmp_after_pixels.png": early[:text] + early[pixels:-12] + early[text:pixels] + early[-12:],
        "exif_text.png": png("exif", exif_data({0x112: 2})),
        "raw_profile.png": png("Raw profile type exif", profile(6), zip=True),
        "exif_over_profile.png": png("Raw profile type exif", profile(6), exif=exif_data({0x112: 4})),
        "other_text.png": png("Comment", xmp_data(6)),
    }


def webp_kinds():
    rgb = picture(7, 13)
    return {
        "lossy.webp": encoded(rgb, "WEBP"),
        "lossless.webp": encoded(rgb, "WEBP", lossless=True),
        "alpha.webp": encoded(Image.merge("RGBA", [*rgb.split(), rgb.split()[0]]), "WEBP"),
        "animated.webp": encoded(rgb, "WEBP", save_all=True, append_images=[ImageOps.invert(rgb)]),
        "exif.webp": encoded(rgb, "WEBP", exif=exif_data({0x112: 6}), xmp=xmp_data(3)),
        "xmp.webp": encoded(rgb, "WEBP", xmp=xmp_data(7)),
    }


def decoded(path):
    image = ImageOps.exif_transpose(Image.open(path))
    if image.mode == "I;16":  # Pillow would clip it.
        image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    return np.asarray(image.convert("RGB"))


def cases(public):
    for group, files in {"file": kinds(), "webp": webp_kinds()}.items():
        for name, contents in files.items():
            (FOLDER / name).write_bytes(contents)
            yield f"{group}/{name}", decoded(FOLDER / name)
    for path in sorted([*public.glob("jpeg/*"), *public.glob("png/*")]):
        if "dnl" not in path.name:  # libjpeg-turbo cannot decode these.
            yield f"public/{path.relative_to(public)}", decoded(path).diagonal().T[None]

    yield "photo", np.asarray(photo := picture(37, 50))
    yield "small", np.asarray(small := picture(21, 26))
    yield "tall", np.asarray(tall := picture(310, 3))
    for mode in (transforms.InterpolationMode.BILINEAR, transforms.InterpolationMode.BICUBIC):
        for height, width in [(11, 13), (1, 1), (37, 7), (5, 71), (45, 9)]:
            yield f"{mode.value}/{height}x{width}", replay(transforms.Resize((height, width), mode), photo)
    yield "shorter_side", replay(transforms.Resize(9), photo)
    yield "tall_bicubic", replay(transforms.Resize((40, 7), transforms.InterpolationMode.BICUBIC), tall)
    for height, width in [(10, 11), (12, 13), (40, 4), (3, 55)]:
        yield f"center_crop/{height}x{width}", replay(transforms.CenterCrop((height, width)), photo)
    yield "vertical_flip", replay(transforms.RandomVerticalFlip(1), small)
    yield "crop_fallback", replay(timm.data.RandomResizedCropAndInterpolation(8), tall)
    yield "imagenet_eval", replay(timm.data.create_transform(14, crop_pct=0.875, interpolation="bilinear"), photo)

    def augment(interpolation):
        options = {"img_mean": (124, 116, 104), "interpolation": interpolation}
        return auto_augment.rand_augment_transform("rand-m7-n1-p0.999-mstd2-inc1", options)

    for op in range(15):
        sample = next(sample for sample in range(999) if Random(sample).randint(0, 14) == op)
        yield f"rand_augment/{sample}", replay(augment(Image.BICUBIC), small, sample)
        if op == 3:
            yield f"bilinear_rotation/{sample}", replay(augment(Image.BILINEAR), small, sample)
    for sample in range(4):
        yield f"color_jitter/{sample}", replay(color_jitter, small, sample)
    for sample in range(24):
        yield f"swin_train/{sample}", replay(swin_train(18), photo, sample)


if __name__ == "__main__":
    if len(sys.argv) != 2 or not pathlib.Path(sys.argv[1], "png").is_dir():
        sys.exit(__doc__)
    (FOLDER / "expected.ppm").write_bytes(b"".join(
        f"P6\n# {name}\n{pixels.shape[1]} {pixels.shape[0]}\n255\n".encode() + pixels.tobytes()
        for name, pixels in cases(pathlib.Path(sys.argv[1]))))
