"""Models that embed words, and each patch of a picture, in one space."""

import importlib.util
from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pcx.errors import ModelError
from pcx.model.hub import first_line, open_clip_config
from pcx.model.loading import is_hub_name
from pcx.model.towers import OpenClipTowers, Towers, TransformersTowers, has_plain_text

DEFAULT_ENCODER = "timm/vit_base_patch32_clip_224.openai"
_SUPPORTED = (
    f"Name a CLIP with a ViT, such as {DEFAULT_ENCODER}, or a SigLIP of transformers, or pass "
    "your own Encoder."
)


@runtime_checkable
class Encoder(Protocol):
    """What `PCX.describe` needs of a model like CLIP. Any object with these two methods will do."""

    def embed_patches(self, pictures: Sequence[np.ndarray]) -> np.ndarray:
        """Embed each part of some pictures.

        Parameters
        ----------
        pictures : list of ndarray of shape (height, width, 3)
            With values from 0 to 1.

        Returns
        -------
        ndarray of shape (pictures, rows, columns, width)
            The grid covers the whole picture.
        """

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        """Embed some phrases.

        Parameters
        ----------
        texts : list of str

        Returns
        -------
        ndarray of shape (texts, width)
        """


class _HubEncoder:
    """The last attention sees each patch alone, which gives an embedding for it (MaskCLIP)."""

    def __init__(self, towers: Towers, side: int, mean: Any, std: Any, device: Any) -> None:
        self.side, self.device, self.dtype = side, device, _fastest_precision(device)
        self.towers, self.model = towers, towers.model.to(device, self.dtype)
        self.mean, self.std = (torch.tensor(values).view(3, 1, 1) for values in (mean, std))

    def embed_patches(self, pictures: Sequence[np.ndarray]) -> np.ndarray:
        images = (torch.tensor(picture).float().permute(2, 0, 1)[None] for picture in pictures)
        size = self.side, self.side
        scaled = [functional.interpolate(x, size, mode="bicubic", antialias=True) for x in images]
        pixels = (torch.cat(scaled) - self.mean) / self.std
        with torch.inference_mode():
            patches = self._patches(pixels.to(self.device, self.dtype))
        side = round(patches.shape[1] ** 0.5)
        return patches.unflatten(1, (side, side)).float().cpu().numpy()

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        with torch.inference_mode():
            return self.towers.embed_texts(list(texts)).float().cpu().numpy()

    def _patches(self, pixels: Tensor) -> Tensor:
        raise NotImplementedError


class _OpenClip(_HubEncoder):
    def __init__(self, name: str, device: Any) -> None:
        towers = OpenClipTowers(name)
        self.visual = towers.model.visual
        settings = self.visual.preprocess_cfg
        super().__init__(
            towers, self.visual.image_size[0], settings["mean"], settings["std"], device
        )

    def _patches(self, pixels: Tensor) -> Tensor:
        block, read = self.visual.transformer.resblocks[-1], []
        with block.ln_1.register_forward_hook(lambda _, __, output: read.append(output[:, 1:])):
            self.visual(pixels)
        alone = block.attention(read[0].flatten(0, 1)[:, None]).view(read[0].shape)
        return self.visual.ln_post(alone) @ self.visual.proj


class _Transformers(_HubEncoder):
    def __init__(self, name: str, device: Any) -> None:
        import transformers

        towers = TransformersTowers(name)
        self.is_siglip = towers.is_siglip
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        side = towers.model.config.vision_config.image_size
        super().__init__(towers, side, processor.image_mean, processor.image_std, device)

    def _patches(self, pixels: Tensor) -> Tensor:
        vision = self.model.vision_model
        if self.is_siglip:
            tokens = vision(pixels).last_hidden_state
            return vision.head(tokens.flatten(0, 1)[:, None]).view(tokens.shape)
        block, read = vision.encoder.layers[-1], []
        with block.layer_norm1.register_forward_hook(lambda _, __, x: read.append(x[:, 1:])):
            vision(pixels)
        alone = block.self_attn(read[0].flatten(0, 1)[:, None])[0].view(read[0].shape)
        return self.model.visual_projection(vision.post_layernorm(alone))


def _fastest_precision(device: Any) -> torch.dtype:
    """Names need few digits. A processor without bfloat16 would only be slowed down by it."""
    capabilities = torch.cpu.get_capabilities()
    is_fast = torch.device(device).type == "cpu" and bool(capabilities.get("avx512_bf16"))
    return torch.bfloat16 if is_fast else torch.float32


def load_encoder(name: str, device: Any) -> Encoder:
    """Load an encoder from the Hugging Face hub. None of the repository's code is run."""
    name = name.removeprefix("hf-hub:")
    if not (is_hub_name(name) and "/" in name):
        raise ModelError(f"{name!r} is no hub name of the form OWNER/NAME. {_SUPPORTED}")
    if name == DEFAULT_ENCODER:
        require_installed()  # before any download
    try:
        config = open_clip_config(name)
        require_installed("transformers" if config is None else "open_clip")
        if config is None:
            return _Transformers(name, device)
        vision = config["vision_cfg"]
        is_plain_vit = isinstance(vision.get("layers"), int) and not vision.get("attentional_pool")
        if not (is_plain_vit and has_plain_text(config)):
            raise ModelError(f"pcx cannot embed patches with {name}. {_SUPPORTED}")
        return _OpenClip(name, device)
    except ModelError:
        raise
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        cause = first_line(error)
        raise ModelError(f"Cannot load the encoder {name}: {cause} {_SUPPORTED}") from error


def require_installed(package: str = "open_clip") -> None:
    """Say how to get what names need, if it is missing."""
    if importlib.util.find_spec(package) is None:
        raise ModelError(
            f"Names need the package {package}. Install pcx with its extra `names`: "
            'pip install ".[names]" in a clone.'
        )
