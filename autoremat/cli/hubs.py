"""Stock models by name: `hf:NAME`, `timm:NAME` and `torchvision:NAME`."""

from __future__ import annotations

import contextlib
import difflib
import importlib
import inspect
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from autoremat.cli.failure import InputError
from autoremat.cli.inputs import Spec

Stock = tuple[nn.Module, Sequence[Spec]]
"""A model, and the inputs that were asked for, completed with what the model needs."""

_BATCH = 8
_TOKENS = 512
_TARGET_TOKENS = 16  # a transcript's, beside audio or an image
_HEADS = (
    "CAUSAL_LM",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "MASKED_LM",
    "IMAGE_CLASSIFICATION",
)
_ONE_LABEL_EACH = (
    "SEQUENCE_CLASSIFICATION",
    "IMAGE_CLASSIFICATION",
    "AUDIO_CLASSIFICATION",
    "VIDEO_CLASSIFICATION",
    "MULTIPLE_CHOICE",
)


def _timm(name: str, specs: Sequence[Spec], dtype: torch.dtype | None, pretrained: bool) -> Stock:
    timm = _library("timm")
    if ":" not in name and not timm.is_model(name):
        raise _unknown("timm", name, timm.list_models())
    model = timm.create_model(name, pretrained=pretrained).to(dtype=dtype)
    return model, specs or [Spec(None, (_BATCH, *model.pretrained_cfg["input_size"]))]


def _torchvision(
    name: str, specs: Sequence[Spec], dtype: torch.dtype | None, pretrained: bool
) -> Stock:
    models = _library("torchvision").models
    if name.lower() not in models.list_models():
        raise _unknown("torchvision", name, models.list_models())
    build = models.get_model_builder(name)
    backbone = {"weights_backbone": None}  # the default would be downloaded
    options = backbone if backbone.keys() <= inspect.signature(build).parameters.keys() else {}
    model = build(weights="DEFAULT" if pretrained else None, **options).to(dtype=dtype)
    side = max(getattr(models.get_model_weights(name).DEFAULT.transforms(), "crop_size", [224]))
    return model, specs or [Spec(None, (_BATCH, 3, side, side))]


def _hugging_face(
    name: str, specs: Sequence[Spec], dtype: torch.dtype | None, pretrained: bool
) -> Stock:
    if name.startswith((".", "/", "~")) and not Path(name := str(Path(name).expanduser())).exists():
        raise InputError(f"There is no folder or config file {name}.")
    transformers = _library("transformers")
    transformers.logging.set_verbosity_error()
    if name in transformers.CONFIG_MAPPING and not Path(name).exists() and not pretrained:
        config = transformers.AutoConfig.for_model(name)
    else:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    config.use_cache = False
    architecture, dtype = _architecture(transformers, config), dtype or config.dtype
    if pretrained:
        model = architecture.from_pretrained(name, config=config, dtype=dtype)
    else:
        with _default_dtype(dtype or torch.float32):
            model = architecture(config)
    model.loss_type = model.loss_type or "ForCausalLM"  # the default, which if unset is logged
    return model, _completed(model, specs)


HUBS: dict[str, Callable[[str, Sequence[Spec], torch.dtype | None, bool], Stock]] = {
    "hf": _hugging_face,
    "timm": _timm,
    "torchvision": _torchvision,
}


def with_lora(model: Any, rank: int) -> Any:
    """The model with frozen weights, and PEFT's adapters on every linear layer but the head."""
    if not isinstance(model, nn.Module):
        raise InputError("--lora needs a module. For a function, add adapters in the factory.")
    peft = _library("peft")
    return peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear")).train()


def return_loss_alone(model: nn.Module) -> None:
    """Have a Hugging Face model return only its first output, which is its loss if it has one."""
    model.forward = types.MethodType(_first_output, model)


def _first_output(self: nn.Module, **inputs: Tensor) -> Tensor:
    return type(self).forward(self, **inputs)[0]


def _architecture(transformers: Any, config: Any) -> Any:
    """The class that the config names, or else the usual one for training this kind of model."""
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING or config.is_encoder_decoder
    for head in _HEADS[encoder:]:
        if found := _classes_for(head, config):
            return found[0]
    return transformers.MODEL_MAPPING[type(config)]


def _classes_for(head: str, config: Any) -> tuple[type, ...]:
    """The classes that transformers lists for this task and this kind of model."""
    found = getattr(_library("transformers"), f"MODEL_FOR_{head}_MAPPING").get(type(config), ())
    return found if isinstance(found, tuple) else (found,)


def _completed(model: Any, specs: Sequence[Spec]) -> list[Spec]:
    """Name the main input, and add labels, so that the step ends in the model's own loss."""
    main, config = model.main_input_name, model.config.get_text_config()
    if sum(spec.name is None for spec in specs) > 1:
        raise InputError("Name each input after the first, as in --input attention_mask=8x512.")
    named = [replace(spec, name=spec.name or main) for spec in specs]
    if not any(spec.name in (main, "inputs_embeds") for spec in named):
        named.insert(0, Spec(main, _main_shape(main, model.config)))
    vocabulary = getattr(config, "vocab_size", None)
    named = [replace(x, high=x.high or vocabulary) if x.name == "input_ids" else x for x in named]
    takes_labels = "labels" in inspect.signature(type(model).forward).parameters
    if takes_labels and all(spec.name != "labels" for spec in named):
        named.append(_labels(model, next(x for x in named if x.name in (main, "inputs_embeds"))))
    return named


def _main_shape(main: str, config: Any) -> tuple[int, ...]:
    if main == "input_ids":
        return _BATCH, min(_TOKENS, getattr(config, "max_position_embeddings", _TOKENS))
    if main == "pixel_values" and isinstance(side := getattr(config, "image_size", 224), int):
        return _BATCH, getattr(config, "num_channels", 3), side, side
    raise InputError(f"Give the shape of this model's input with --input {main}=SHAPE.")


def _labels(model: Any, main: Spec) -> Spec:
    if any(isinstance(model, _classes_for(head, model.config)) for head in _ONE_LABEL_EACH):
        regression = model.config.num_labels == 1
        return Spec("labels", main.shape[:1], model.dtype if regression else None)
    text = main.name in ("input_ids", "inputs_embeds")
    return Spec("labels", main.shape[:2] if text else (main.shape[0], _TARGET_TOKENS))


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise InputError(f"This target needs {error.name}: pip install {error.name}") from error


def _unknown(hub: str, name: str, known: Iterable[str]) -> InputError:
    close = difflib.get_close_matches(name, known)
    hint = f" Did you mean {' or '.join(close)}?" if close else ""
    return InputError(f"{hub} has no model {name!r}.{hint}")


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Build a model in this dtype. Unlike a cast, that spares the buffers it keeps in float32."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
