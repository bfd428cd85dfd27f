"""Reads an image as a viewer shows it: upright, on white, in 8-bit RGB. Of an animation it reads the first frame."""

import contextlib
import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from headrace.core.errors import RequestError
from headrace.media.arrays import as_array
from headrace.media.decoded import Pixels
from headrace.media.limits import MediaLimits

# None of these starts another program, as EPS does, or decodes before it tells its size, as ICO does.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
_REMEDY = "Send JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF, JPEG 2000 or PPM."
_OTHER_FILES = {
    b"ftyphei": "a HEIC image",
    b"ftypmif1": "a HEIF image",
    b"%PDF": "a PDF document",
    b"<svg": "an SVG drawing",
    b"<html": "a web page",
}
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_image(given: Any, limits: MediaLimits) -> Pixels:
    """`given` is a file's bytes, a PIL image or an array."""
    try:
        if isinstance(given, bytes | bytearray | memoryview):
            image = _open(bytes(given))
        else:
            image = given if isinstance(given, Image.Image) else _from_array(given, limits)
        if not (image.height and image.width):
            raise RequestError("It has no pixels. Send a whole image.")
        limits.check_pixels(image.height, image.width)
        image.load()
        turn, image = _turn(image), _as_rgb(image)
        return np.asarray(image if turn is None else image.transpose(turn))
    except (RequestError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise RequestError("It has more pixels than Pillow reads in this format. Shrink it.") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise RequestError(f"It is a damaged or incomplete image ({error}). Save it again as JPEG or PNG.") from None


def _open(data: bytes) -> Image.Image:
    """Reads only the header. Image.open would apply a limit of its own, which is the whole process's."""
    Image.init()
    for name in _FORMATS:
        factory, accepts = Image.OPEN.get(name, (None, None))
        if factory and accepts and accepts(data[:16]) is True:
            return factory(io.BytesIO(data), "")
    kind = next((kind for mark, kind in _OTHER_FILES.items() if mark in data[:512]), "not an image of a known format")
    raise RequestError(f"It is {kind if data else 'empty'}. {_REMEDY}")


def _from_array(given: Any, limits: MediaLimits) -> Image.Image:
    values = as_array(given)
    if values.ndim == 3 and values.shape[2] > 4 >= values.shape[0]:
        values = np.moveaxis(values, 0, 2)
    if values.dtype.kind not in "buif" or values.ndim not in (2, 3) or values.shape[2:] not in ((), (1,), (3,), (4,)):
        raise RequestError(
            f"It is a {type(given).__name__} of shape {list(values.shape)}. Give a PIL image, a file's bytes, "
            "or an array of [height, width, channels] with 1, 3 or 4 channels."
        )
    limits.check_pixels(*values.shape[:2])
    return Image.fromarray(_as_bytes(values[..., 0] if values.shape[2:] == (1,) else values))


def _as_bytes(values: NDArray[Any]) -> Pixels:
    """Fractions of 1 and 16-bit levels are scaled. Of a type that does not say which it holds, the largest tells."""
    if values.dtype == np.uint8 or not values.size:
        return values.astype(np.uint8, copy=False)
    if values.dtype.kind == "u" and values.itemsize == 2:
        return np.asarray(values >> 8, np.uint8)
    lowest, highest = values.min(), values.max()
    if not 0 <= lowest <= highest <= 65535:
        raise RequestError(f"Its values run from {lowest} to {highest}. Give levels from 0 to 255, not normalised.")
    # Filters leave floats a little above white. On the next scale up, such an image would be black.
    if highest >= (512 if values.dtype.kind == "f" else 256):
        return _as_bytes(values.astype(np.uint16))
    is_fraction = values.dtype.kind in "bf" and highest < 2
    levels: Pixels = np.rint(values * np.float32(255 if is_fraction else 1)).clip(max=255).astype(np.uint8)
    return levels


def _turn(image: Image.Image) -> Image.Transpose | None:
    with contextlib.suppress(Exception):  # a viewer shows an image whose metadata are damaged
        return _TO_UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # which Pillow would clip to 255
        values = np.asarray(image)
        levels = _as_bytes(values.astype(np.uint16) if image.format == "PPM" and image.mode == "I" else values)
        is_clear = values == image.info.get("transparency", -1)
        image = Image.fromarray(np.where(is_clear, np.uint8(255), levels))
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms

        with contextlib.suppress(ImageCms.PyCMSError):  # without a usable profile, the inks are taken as ideal
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    elif image.has_transparency_data:
        layer = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), layer)
    return image if image.mode == "RGB" else image.convert("RGB")
