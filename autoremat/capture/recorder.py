"""A dispatch mode that writes down the ATen calls of whatever runs under it, real or fake."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from autoremat.compat._torch import OpOverload, ThreadMode
from autoremat.ir import operators
from autoremat.ir.calls import Call, Layout, Ref, Value, leaves, map_operands, plain


class _Watcher(weakref.ref[torch.UntypedStorage]):
    __slots__ = ("key",)
    key: int


class Recorder(ThreadMode):
    """Collects `calls`. It holds no tensor, so storages die when they would without it."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.forward, self.module, self.source = True, "", ""
        """The labels for the calls that come next."""
        self._live: dict[int, Value] = {}
        self._watchers: dict[int, _Watcher] = {}
        self._dead: list[_Watcher] = []
        """Storages that have died. The callback is `list.append`, as Python could lose Ctrl-C."""
        self._freed_at: dict[Value, int] = {}

    @property
    def freed_at(self) -> dict[Value, int]:
        """For each dead storage, its last version and how many calls came before its death."""
        self._bury()
        return self._freed_at

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (traits := operators.traits_of(func)).decomposed:
            return self._decomposed(func, args, kwargs)
        if traits.view or func.namespace == "prim":
            return func(*args, **kwargs)
        operands, options = map_operands(self._operand, (args, kwargs))
        result = self._result(func, args, kwargs)
        writes = tuple(self._advance(operators.written(func, args, kwargs)))
        outputs = tuple(map(self._output, leaves(result)))
        self._bury()
        labels = self.forward, self.module, self.source
        self.calls.append(Call(func, operands, options, outputs, writes, *labels))
        return result

    def _decomposed(self, func: OpOverload, args: Any, kwargs: Any) -> Any:
        """Records the operators behind a composite one, as a tensor subclass may call."""
        with self:
            return func.decompose(*args, **kwargs)

    def _result(self, func: OpOverload, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)

    def ref(self, tensor: Tensor) -> Ref:
        """The tensor as an operand. A storage not seen before is external."""
        layout = Layout.of(tensor)
        value = self._version(tensor.untyped_storage())
        return Ref(value or self.admit(tensor, external=True), layout)

    def admit(self, tensor: Tensor, external: bool) -> Value:
        """Start to follow the tensor's storage."""
        storage = tensor.untyped_storage()
        value = Value(Layout.of(tensor), plain(storage.nbytes()), external)
        self._follow(storage, value)
        return value

    def _follow(self, storage: torch.UntypedStorage, value: Value) -> None:
        self._bury()
        watcher = _Watcher(storage, self._dead.append)
        key = watcher.key = id(storage)
        self._live[key], self._watchers[key] = value, watcher

    def _version(self, storage: torch.UntypedStorage) -> Any:
        """The storage's current value, or None if it is not followed."""
        if self._dead:
            self._bury()
        return self._live.get(id(storage))

    def _bury(self) -> None:
        """Note the deaths of the storages that were freed since the last call."""
        while self._dead:
            key = self._dead.pop().key
            del self._watchers[key]
            self._died(self._live.pop(key))

    def _died(self, value: Value) -> None:
        self._freed_at[value] = len(self.calls)

    def _operand(self, operand: Any) -> Any:
        return self.ref(operand) if isinstance(operand, Tensor) else plain(operand)

    def _output(self, result: Any) -> Value | None:
        if isinstance(result, Tensor) and self._version(result.untyped_storage()) is None:
            return self.admit(result, external=False)
        return None

    def _advance(self, targets: list[Tensor]) -> list[tuple[Value, Value]]:
        """Give each written storage a new version. Returns the old and the new of each."""
        writes = []
        for key in dict.fromkeys(id(target.untyped_storage()) for target in targets):
            before = self._live[key]
            after = self._live[key] = Value(before.layout, before.nbytes, before.external)
            writes.append((before, after))
        return writes
