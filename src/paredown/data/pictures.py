"""An image file, and its pixels as a viewer shows them."""

import hashlib
import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy
from PIL import Image, ImageOps

from paredown.data import limits
from paredown.errors import ParedownError, first_line

# Pillow tells a format by content, and for some others, such as EPS, it runs a program on the file.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM", "JPEG2000", "QOI", "PCX", "TGA")
ENDINGS = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".ppm", ".pgm", ".jp2"}
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B")


@dataclass(frozen=True)
class Picture:
    """An image file, which is known by its content."""

    digest: str
    content: bytes | Path = field(compare=False, repr=False)
    where: str = field(compare=False, repr=False)

    @classmethod
    def of(cls, content: bytes | Path, where: str) -> "Picture":
        """A damaged file is refused here, before any work, and without decoding it where its format allows."""
        with _opened(content, where) as image, _stream(content) as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:24]
            file.seek(-2, io.SEEK_END)
            if image.format == "PNG":
                image.verify()
            elif image.format not in ("JPEG", "MPO") or file.read() != b"\xff\xd9":  # its end marker
                image.load()
        return cls(digest, content, where)

    @contextmanager
    def opened(self) -> Iterator[Image.Image]:
        """As it is stored, which keeps a mask's numbers."""
        with _opened(self.content, self.where) as image:
            yield image

    def rgb(self) -> Image.Image:
        """As a viewer shows it: upright, on white, and the first frame of several."""
        with self.opened() as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode[0] in "IF":
                image = _eight_bits(image, sixteen=image.mode.startswith("I;16") or stored.format == "PPM")
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert("RGB")


def picture_of(image: Image.Image, where: str = "an image in memory") -> Picture:
    with _naming(where):
        upright = ImageOps.exif_transpose(_within_limit(image, where))
        if upright.mode[0] in "IF" and upright.mode not in _PNG_MODES:
            upright.save(file := io.BytesIO(), "TIFF", compression="raw")
        else:
            usual = "RGBA" if upright.has_transparency_data else "RGB"
            upright = upright if upright.mode in _PNG_MODES else upright.convert(usual)
            upright.save(file := io.BytesIO(), "PNG", compress_level=1)
    return Picture.of(file.getvalue(), where)


def _eight_bits(image: Image.Image, sixteen: bool) -> Image.Image:
    """A plain conversion would clip. Wider numbers state no range, so it is the least usual one that holds them."""
    stored = numpy.asarray(image)
    values = numpy.nan_to_num(stored.astype(numpy.float32), copy=False, posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    ranges = (65535,) if sixteen else (1, 255, 65535) if image.mode == "F" else (255, 65535)
    holding = ((0.0, float(top)) for top in ranges if -0.25 * top <= low and high <= 1.25 * top)  # filters overshoot
    black, white = next(holding, (low, max(high, low + 1)))
    grey = ((values - black) * (255 / (white - black))).round().clip(0, 255).astype(numpy.uint8)
    if isinstance(clear := image.info.get("transparency"), int):
        grey[stored == clear] = 255
    return Image.fromarray(grey)


def _stream(content: bytes | Path) -> io.BytesIO | io.BufferedReader:
    return io.BytesIO(content) if isinstance(content, bytes) else content.open("rb")


@contextmanager
def _opened(content: bytes | Path, where: str) -> Iterator[Image.Image]:
    name = content.name if isinstance(content, Path) else "it"
    with _naming(where, name), _stream(content) as file, Image.open(file, formats=_FORMATS) as image:
        yield _within_limit(image, where)


@contextmanager
def _naming(where: str, name: str = "it") -> Iterator[None]:
    try:
        yield
    except ParedownError:
        raise
    except Image.DecompressionBombError as error:
        raise _too_large(where) from error
    except (OSError, EOFError, SyntaxError, ValueError, IndexError, RuntimeError, struct.error) as error:
        unknown = isinstance(error, Image.UnidentifiedImageError)
        reason = f"it is damaged, or is none of {', '.join(_FORMATS)}" if unknown else first_line(error)
        raise ParedownError(f"{where}: the image cannot be read: {reason}. Mend or remove {name}.") from error


def _within_limit(image: Image.Image, where: str) -> Image.Image:
    if image.width * image.height > limits.PIXELS:
        raise _too_large(where)
    return image


def _too_large(where: str) -> ParedownError:
    return ParedownError(f"{where}: the image is larger than the limit of {limits.PIXELS:,} pixels. Scale it down.")
