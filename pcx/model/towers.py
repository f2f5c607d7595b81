"""The two towers of CLIP and SigLIP, which embed images and texts in one space."""

from dataclasses import replace
from typing import Any, Protocol

from torch import Tensor, nn
from torch.func import functional_call

from pcx.errors import ModelError
from pcx.model.checkpoints import Checkpoint
from pcx.model.hub import safe_hub_options

TWO_TOWERS = ("clip", "siglip")  # transformers' types of model


class ImageTower(nn.Module):
    """The half of transformers' CLIP or SigLIP that embeds images, under the same keys."""

    text_tower: tuple[str, str]  # its library and hub name; only the hub's own weights have one

    def __init__(self, whole: Any) -> None:
        super().__init__()
        self.vision_model = whole.vision_model
        self.visual_projection = getattr(whole, "visual_projection", None)  # SigLIP has none

    def forward(self, pixel_values: Tensor) -> Tensor:
        pooled = self.vision_model(pixel_values=pixel_values).pooler_output
        return pooled if self.visual_projection is None else self.visual_projection(pooled)


def without_text_tower(checkpoint: Checkpoint) -> Checkpoint:
    """Keep the weights of a whole model that an `ImageTower` takes."""
    others = {"text_model", "text_projection", "logit_scale", "logit_bias"}
    states = {
        place: {key: value for key, value in state.items() if others.isdisjoint(key.split("."))}
        for place, state in checkpoint.states.items()
    }
    return replace(checkpoint, states=states)


class Towers(Protocol):
    """A whole model, whose `logit_scale` is the logarithm of the factor on its cosines."""

    model: Any

    def embed_texts(self, texts: list[str]) -> Tensor: ...


class OpenClipTowers:
    """A repository for open_clip, for which `has_plain_text` holds."""

    def __init__(self, name: str) -> None:
        import open_clip

        self.model = open_clip.create_model(f"hf-hub:{name}").eval()
        self.tokenizer = open_clip.SimpleTokenizer(context_length=self.model.context_length)

    def embed_texts(self, texts: list[str]) -> Tensor:
        """Attention is causal, so the padding after the longest text can be left out."""
        tokens = self.tokenizer(texts).to(self.model.logit_scale.device)
        length = int(tokens.argmax(1).max()) + 1
        shortened = {
            "positional_embedding": self.model.positional_embedding[:length],
            "attn_mask": self.model.attn_mask[:length, :length],
        }
        return functional_call(self.model, shortened, (None, tokens[:, :length]))[1]


def has_plain_text(config: dict[str, Any]) -> bool:
    """Say whether open_clip's settings describe the text tower of the original CLIP."""
    unusual = {"hf_model_name", "hf_tokenizer_name", "no_causal_mask"}
    return not (unusual & {*config["text_cfg"]} or config.get("custom_text"))


class TransformersTowers:
    """A CLIP or SigLIP of transformers."""

    def __init__(self, name: str) -> None:
        import transformers

        with safe_hub_options() as options:
            self.model = transformers.AutoModel.from_pretrained(name, **options).float().eval()
        family = self.model.config.model_type
        if family not in TWO_TOWERS:
            raise ModelError(f"{name} is a {family} model. Name a CLIP or a SigLIP.")
        self.is_siglip = family == "siglip"
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)

    def embed_texts(self, texts: list[str]) -> Tensor:
        tokens = self.tokenizer(
            texts,
            padding="max_length" if self.is_siglip else True,  # as each was trained
            max_length=self.model.config.text_config.max_position_embeddings,
            truncation=True,
            return_tensors="pt",
        )
        pooled = self.model.text_model(tokens["input_ids"].to(self.model.device)).pooler_output
        return pooled if self.is_siglip else self.model.text_projection(pooled)
