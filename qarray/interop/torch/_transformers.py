"""Teaching transformers our folders, for `from_pretrained` and `save_pretrained`."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..._files.containers.folders import weight_files
from ..._files.formats.native_folder import GUARD, METHOD, Record
from ..._files.reading import load
from ..._files.renaming import renamed
from ..._files.templates import WEIGHTS_KEY
from ..._float_mode import keeps_subnormals
from ..._models.checkpoints import ORDER
from ._base import held_weights
from ._installing import Installer
from ._saving import save_model


class Settings(QuantizationConfigMixin):  # type: ignore[misc]
    """A `Record`, as the config has it."""

    def __init__(self, **fields: Any) -> None:
        self.__dict__.update(fields)


class Quantizer(HfQuantizer):  # type: ignore[misc]
    """transformers loads the floats, and is not shown the rest, which is installed afterwards."""

    requires_calibration = True  # it loads quantized folders, and makes none
    is_trainable = is_compileable = True

    def is_serializable(self) -> bool:
        return True

    def update_attn_implementation(self, config: Any) -> Any:
        """The one hook that sees the config before the files are looked for."""
        if getattr(config, WEIGHTS_KEY, None) == GUARD:
            delattr(config, WEIGHTS_KEY)
        return config

    def update_device_map(self, device_map: Any) -> Any:
        devices = {*device_map.values()} if isinstance(device_map, dict) else {device_map or "cpu"}
        if devices & {"auto", "balanced", "balanced_low_0", "sequential"}:
            devices = {0 if torch.cuda.is_available() else "cpu"}
        if len(devices) > 1 or "disk" in devices:
            raise ValueError(f"device_map={device_map!r} must name one device, such as 'cuda:0'")
        self._device = devices.pop()
        return device_map and {"": self._device}

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        folder = Path(options["checkpoint_files"][0]).parent
        self._tensors = load(folder)
        record = Record.read(folder, [self.quantization_config.to_dict()])
        self._installer = installer = Installer(folder, model, self._tensors._entries, record)
        state, stand_ins = (
            model.state_dict(),
            installer.stand_ins(model, model.config.dtype, self._device),
        )
        for name, place in renamed(model, installer.rest, state).items():
            if installer.rest[name].layout and place.key in state:
                raise ValueError(
                    f"{folder}: no quantized layer can hold {name!r}; "
                    "use qarray.interop.torch.load_model, which decodes it"
                )

        for key, value in stand_ins.items():
            owner, _, name = key.rpartition(".")
            setattr(model.get_submodule(owner), name, parameter := torch.nn.Parameter(value, False))
            parameter._is_hf_initialized = True

        def hide(module: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
            for key in stand_ins:
                del state[prefix + key]

        self._hiding = model.register_state_dict_post_hook(hide)
        self._ties = ties = model.all_tied_weights_keys
        model.all_tied_weights_keys = {
            k: v for k, v in ties.items() if stand_ins.keys().isdisjoint((k, v))
        }
        ours = r":(words|scale_bits|affine|global_scale|global_offset)$", f"{re.escape(ORDER)}$"
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, *ours}

    @keeps_subnormals
    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        self._hiding.remove()
        model.all_tied_weights_keys = self._ties
        with self._tensors:
            self._installer.install(model)
        # It is now a model like any from `quantize_model`, which may be cast and trained.
        self.remove_quantization_config(model)
        return model.to(self._device)


def _saving(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def save_pretrained(model: Any, save_directory: Any, *args: Any, **options: Any) -> Any:
        # With adapters loaded, transformers saves only those.
        if getattr(model, "_hf_peft_config_loaded", False) or not held_weights(model):
            return original(model, save_directory, *args, **options)
        for name in filter(options.get, ("push_to_hub", "variant")):
            raise ValueError(f"{name}= is not supported for a quantized model; leave it out")
        if model.should_save_on_this_rank(
            args[0] if args else options.get("is_main_process", True)
        ):
            _save_among_others(model, Path(save_directory))
        return None

    return save_pretrained


def _save_among_others(model: Any, folder: Path) -> None:
    """As transformers does, this leaves the folder's other files where they are."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".qarray-partial-", dir=folder) as scratch:
        save_model(model, draft := Path(scratch, "draft"))
        stale = weight_files(folder)
        for name in sorted(os.listdir(draft)):
            stale.discard((draft / name).replace(folder / name))
    for path in stale:
        if path.parent == folder:
            path.unlink(missing_ok=True)


def _measuring(original: Callable[..., int]) -> Callable[..., int]:
    @wraps(original)
    def get_memory_footprint(model: Any, *args: Any, **options: Any) -> int:
        weights = {id(weight): weight for weight, _ in held_weights(model).values()}.values()
        saved = sum(weight.numel() * weight.element_size() - weight.nbytes for weight in weights)
        return original(model, *args, **options) - saved

    return get_memory_footprint


def register() -> None:
    register_quantization_config(METHOD)(Settings)
    register_quantizer(METHOD)(Quantizer)
    # transformers asks a quantizer about these only for a model that it loaded through one, and
    # would write any other in a form that loads with made-up weights.
    model: Any = PreTrainedModel
    model.save_pretrained = _saving(model.save_pretrained)
    model.get_memory_footprint = _measuring(model.get_memory_footprint)
