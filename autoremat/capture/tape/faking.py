"""A fake mode for surveying backward passes, which copes with missing or strict shape rules."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from autoremat.capture.fake_layouts import fake_result
from autoremat.capture.tape.storages import as_bytes, fake_like, has_subclass
from autoremat.compat import _torch
from autoremat.ir.calls import Layout
from autoremat.ir.operators import traits_of
from autoremat.support.undo import undoing


@contextlib.contextmanager
def faking() -> Iterator[None]:
    log = logging.getLogger(_torch.FAKE_TENSOR_LOG)

    def quiet(_: logging.LogRecord) -> bool:  # PyTorch logs each refusal, with a traceback
        return False

    fake = _torch.FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
    with undoing(log.removeFilter, quiet), _torch.only_modes([fake, _RealKernels()]):
        log.addFilter(quiet)
        yield


class _RealKernels(_torch.TorchDispatchMode):
    """Where an ATen operator refuses fake tensors, its real kernel on zeros gives the layouts."""

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[str, Any] = {}

    def __torch_dispatch__(
        self, func: _torch.OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if has_subclass(types):
            return NotImplemented
        try:
            return fake_result(func, args, kwargs or {})
        except RuntimeError:
            if not _is_plain_function(func):
                raise
        layouts = _torch.tree_map_only(Tensor, _Operand, (args, kwargs or {}))
        if (key := repr((func, layouts))) not in self._known:
            with _torch.no_dispatch_modes():
                args, kwargs = _torch.tree_map_only(_Operand, _Operand.zeros, layouts)
                self._known[key] = _torch.tree_map_only(Tensor, _Operand, func(*args, **kwargs))
        return _torch.tree_map_only(_Operand, lambda x: fake_like(x.layout), self._known[key])


class _Operand:
    def __init__(self, tensor: Tensor) -> None:
        if tensor.layout is not torch.strided:
            raise NotImplementedError("a sparse tensor cannot be made up")
        self.layout = Layout.of(tensor)._replace(offset=0)

    def __repr__(self) -> str:
        return repr(self.layout)

    def zeros(self) -> Tensor:
        tensor = fake_like(self.layout)
        as_bytes(tensor.untyped_storage()).zero_()
        return tensor


def _is_plain_function(func: _torch.OpOverload) -> bool:
    traits = traits_of(func)
    unusual = traits.silent or traits.may_draw or traits.effects or _torch.schema(func).is_mutable
    by_data = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(func.tags)
    return not (unusual or by_data)
