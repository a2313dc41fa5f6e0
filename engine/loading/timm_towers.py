"""Lets a model whose vision tower comes from timm, such as Gemma 3n, load without that package.

Text never runs through the tower, and timm would bring torchvision with it.
"""

from transformers import MODEL_MAPPING, Gemma3nVisionConfig, PreTrainedModel, TimmWrapperConfig
from transformers.utils import is_timm_available


class EmptyTower(PreTrainedModel):  # type: ignore[misc]
    """Stands in for a timm vision tower. It has no parameters, so the checkpoint's tower is not loaded."""

    _supports_sdpa = True


def register_stub_if_timm_is_missing() -> None:
    if not is_timm_available():
        for config_class in (Gemma3nVisionConfig, TimmWrapperConfig):
            MODEL_MAPPING.register(config_class, EmptyTower, exist_ok=True)
