"""What planning must know of a model. Those that `conf/model` pins need no network."""

import json
from pathlib import Path
from typing import NamedTuple

from rollbook.config.harness import ToolFormatName
from rollbook.config.model import ModelConfig
from rollbook.errors import InputError, UnresolvedError
from rollbook.model.identity import config_folder

_HEAD_SIZES = ("linear_key_head_dim", "linear_value_head_dim")


class Layers(NamedTuple):
    moe_family: str | None
    """The model's type, if it is a mixture of experts."""
    recurrent_heads: dict[str, int]
    """The sizes of its recurrent layers' heads, by their names in `config.json`."""


class ShippedModel(NamedTuple):
    tool_format: ToolFormatName | None
    """The one that its chat template writes."""
    layers: Layers


_QWEN = Layers(None, dict.fromkeys(_HEAD_SIZES, 128))
_QWEN_MOE = _QWEN._replace(moe_family="qwen3_5_moe")

SHIPPED: dict[str | None, ShippedModel] = {
    "12fd25f77366fa6b3b4b768ec3050bf629380bac": ShippedModel(None, Layers(None, {})),
    "59d61f3ce65a6d9863b86d2e96597125219dc754": ShippedModel("qwen3_coder", _QWEN_MOE),
    "c202236235762e1c871ad0ccb60c8ee5ba337b9a": ShippedModel("qwen3_coder", _QWEN),
    "995ad96eacd98c81ed38be0c5b274b04031597b0": ShippedModel("qwen3_coder", _QWEN_MOE),
}


def shipped(model: ModelConfig) -> ShippedModel | None:
    return None if Path(model.name).expanduser().is_dir() else SHIPPED.get(model.revision)


def layers_of(model: ModelConfig, way_out: str) -> Layers:
    """`way_out` is the override with which a plan needs no `config.json`."""
    if known := shipped(model):
        return known.layers
    try:
        path = config_folder(model) / "config.json"
        text = path.read_bytes()
    except (InputError, OSError) as error:
        if model.revision is None or Path(model.name).expanduser().exists():
            raise
        raise UnresolvedError(
            f"model.name: the config of {model.name} at revision {model.revision} could not be "
            f"downloaded. Check both and the connection, or set {way_out}."
        ) from error
    try:
        whole = json.loads(text)
        own = whole.get("text_config") or whole
        has_experts = any(value for key, value in own.items() if key.endswith("_experts"))
        heads = {name: own[name] for name in _HEAD_SIZES} if _HEAD_SIZES[0] in own else {}
        return Layers(str(whole["model_type"]) if has_experts else None, heads)
    except (ValueError, KeyError, AttributeError) as error:
        raise InputError(f"model.name: {path} is damaged: {error}") from error
