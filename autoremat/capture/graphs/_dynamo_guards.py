"""Makes Dynamo notice a new hook on any module, at a small cost to each call.

By default Dynamo does not look. When told to, it checks six empty dicts for each module, which
nearly doubles what it looks at in each call. Here a module without hooks gets one check.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch._dynamo import config
from torch._dynamo.guards import GuardBuilder

from autoremat.compat.intercept import intercepted


@contextlib.contextmanager
def guarding_hooks() -> Iterator[None]:
    guarded: set[tuple[GuardBuilder, Any]] = set()

    def guard_empty(original: Any, builder: GuardBuilder, guard: Any) -> None:
        module = guard.originating_source.base
        if (builder, module) in guarded:
            return
        if not _has_no_hooks(builder.get(module)):
            original(builder, guard)
            return
        guarded.add((builder, module))
        manager = builder.get_guard_manager_from_source(module)
        manager.add_lambda_guard(_has_no_hooks, [f"{guard.name} and its kin are empty"], None)

    with (
        # With those tags, Dynamo skips a module's guards for as long as no attribute is assigned.
        config.patch(skip_nnmodule_hook_guards=False, use_recursive_dict_tags_for_guards=False),
        intercepted(GuardBuilder, "EMPTY_NN_MODULE_HOOKS_DICT", guard_empty),
    ):
        yield


def _has_no_hooks(module: Any) -> bool:
    """The other two dicts only say which of the forward hooks take keyword arguments."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )
