"""Feature extractors: five small ones that train from scratch, and any of timm's."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..config.names import OWN_BACKBONES
from ..errors import UserError, suggestion

# The bare names mean the ImageNet weights that the field's tables use; timm's defaults are newer ones.
ALIASES = {
    "resnet18": "resnet18.tv_in1k",
    "resnet50": "resnet50.tv_in1k",
    "wide_resnet50_2": "wide_resnet50_2.tv_in1k",
    "wrn50_2": "wide_resnet50_2.tv_in1k",
    "dinov2": "vit_small_patch14_dinov2.lvd142m",
    "dinov2-base": "vit_base_patch14_dinov2.lvd142m",
}
SMALL_RESOLUTION = 32  # of the backbones that end in a linear layer over every position


@dataclass(frozen=True)
class Backbone:
    module: nn.Module
    mean: tuple[float, ...]
    std: tuple[float, ...]
    width: int


def _block(inputs: int, outputs: int, kernel: int, stride: int, padding: int, dropout: float = 0) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, padding, bias=False)
    return [convolution, nn.BatchNorm2d(outputs), *([nn.Dropout2d(dropout)] if dropout else []), nn.ReLU(inplace=True)]


def start_as_xavier(*layers: nn.Module) -> None:
    """As DomainLab's networks start. From torch's default weights they stay at chance on unseen colours."""
    for layer in layers:
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.xavier_uniform_(layer.weight)


def _own(name: str, channels: int, side: int) -> tuple[list[nn.Module], int]:
    def after_two_pools(width: int) -> int:
        return width * (((side - 4) // 2 - 4) // 2) ** 2

    if name == "convnet":
        stages = [(channels, 32, 4, 2), (32, 64, 3, 2), (64, 64, 3, 1), (64, 128, 3, 2), (128, 128, 3, 1)]
        layers = [layer for stage in stages for layer in _block(*stage, padding=1)]
        return [*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()], 128
    if name == "boxnet":  # shallow, since interval bounds widen with each layer
        layers = [nn.Conv2d(channels, 32, 4, 2, 1), nn.ReLU(), nn.Conv2d(32, 32, 4, 2, 1), nn.ReLU(), nn.Flatten()]
        return [*layers, nn.Linear(32 * (side // 4) ** 2, 256), nn.ReLU()], 256
    if name == "dtn":
        layers = [*_block(channels, 64, 5, 2, 2, 0.1), *_block(64, 128, 5, 2, 2, 0.3), *_block(128, 256, 5, 2, 2, 0.5)]
        linear = nn.Linear(256 * ((side + 7) // 8) ** 2, 512)
        return [*layers, nn.Flatten(), linear, nn.BatchNorm1d(512), nn.ReLU(inplace=True), nn.Dropout()], 512
    if name == "lenet":
        layers = [nn.Conv2d(channels, 20, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Conv2d(20, 50, 5), nn.Dropout2d()]
        layers += [nn.MaxPool2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(after_two_pools(50), 500)]
        return [*layers, nn.ReLU(), nn.Dropout()], 500
    layers = [*_block(channels, 32, 5, 1, 0), nn.MaxPool2d(2), *_block(32, 64, 5, 1, 0), nn.MaxPool2d(2)]
    start_as_xavier(*layers)
    return [*layers, nn.Flatten()], after_two_pools(64)


def usable_resolution(name: str, wanted: int, side: int) -> int:
    """Only a backbone that may be pretrained gains from enlarged images."""
    return min(wanted, side, side if name == "convnet" else SMALL_RESOLUTION) if name in OWN_BACKBONES else wanted


def check_backbone(name: str, key: str) -> None:
    if name not in OWN_BACKBONES:
        import timm

        full_name, tagged = ALIASES.get(name, name), timm.list_pretrained(f"{name.partition('.')[0]}.*")
        if ":" in name or not timm.is_model(full_name) or ("." in name and name not in tagged):
            hint = suggestion(name, tagged or [*OWN_BACKBONES, *ALIASES])
            raise UserError(f"{key}: '{name}' is not one of ours or of timm's backbones. {hint}")


def build_backbone(name: str, channels: int, side: int, weights: str = "none") -> Backbone:
    """`weights` is `pretrained`, `none` or a file. Our own backbones have no pretrained weights."""
    from_file = weights not in ("pretrained", "none")
    if name in OWN_BACKBONES:
        layers, width = _own(name, channels, side)
        module = nn.Sequential(*layers)
        if from_file:
            load_weights(module, Path(weights))
        return Backbone(module, (0.5,) * channels, (0.5,) * channels, width)

    import timm
    from huggingface_hub import try_to_load_from_cache

    check_backbone(name, "backbone")
    full_name = ALIASES.get(name, name)
    config = timm.models.get_pretrained_cfg(full_name)
    options: dict[str, Any] = {"img_size": side} if config and config.fixed_input_size else {}
    # Even for weights that it has, timm asks the hub, and a hitch there would end a run half way.
    kept = try_to_load_from_cache(config.hf_hub_id, "model.safetensors") if config and config.hf_hub_id else None
    if isinstance(kept, str):
        options["pretrained_cfg_overlay"] = {"file": kept, "custom_load": False}
    try:
        model: Any = timm.create_model(full_name, pretrained=weights == "pretrained", num_classes=0, **options)
    except Exception as error:  # the hub's client raises many types
        raise UserError(
            f"The backbone {name} could not be made ({str(error).splitlines()[0]}). Without a network, fetch "
            f"model.safetensors from huggingface.co/timm/{full_name} elsewhere, and name it with --weights "
            "(the student's) or --teacher-weights."
        ) from None
    if from_file:
        load_weights(model, Path(weights))
    width = getattr(model, "head_hidden_size", model.num_features)
    return Backbone(model, tuple(model.pretrained_cfg["mean"]), tuple(model.pretrained_cfg["std"]), width)


def _read_weights(path: Path) -> dict[str, Tensor]:
    from safetensors.torch import load_file

    try:
        state: Any = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        state = state.get("model", state.get("state_dict", state))
        # The robustness library's files and our own checkpoints wrap the backbone.
        for prefix in ("module.model.", "network.backbone.", "module."):
            if any(key.startswith(prefix) for key in state):
                return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        return dict(state)
    except Exception as error:  # torch.load raises many types on a foreign file
        reason = str(error).splitlines()[0] if str(error) else type(error).__name__
        raise UserError(
            f"{path} cannot be read as weights ({reason}). Name a safetensors or state-dict file."
        ) from None


def load_weights(module: nn.Module, path: Path) -> None:
    """Refuses a file unless every key matches, the old classifier aside."""
    state, wanted = _read_weights(path.expanduser()), module.state_dict()
    if "pos_embed" in state and "pos_embed" in wanted and hasattr(module, "patch_embed"):
        from timm.models.vision_transformer import checkpoint_filter_fn

        state = checkpoint_filter_fn(state, module)  # type: ignore[arg-type]  # resamples positions to our size
    state = {
        key: value
        for key, value in state.items()
        if key in wanted or not key.startswith(("fc.", "head.", "classifier."))
    }
    unmatched = [key for key in state.keys() ^ wanted.keys() if not key.endswith("num_batches_tracked")]
    unmatched += [key for key in state.keys() & wanted.keys() if state[key].shape != wanted[key].shape]
    if unmatched:
        raise UserError(
            f"{path} does not fit the backbone: {len(unmatched)} keys do not match, such as {min(unmatched)}. "
            "Name the backbone that it was made for."
        )
    module.load_state_dict(state, strict=False)


def stage_outputs(backbone: Any) -> Sequence[nn.Module]:
    """The modules that end the last four stages."""
    if isinstance(backbone, nn.Sequential):
        return [layer for layer in backbone if isinstance(layer, nn.ReLU)][-4:]
    return [backbone.get_submodule(stage["module"]) for stage in backbone.feature_info[-4:]]
