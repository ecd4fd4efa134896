"""The memory of a traced step as eager runs it, and of what its caller adds."""

from __future__ import annotations

from collections.abc import Callable

from autoremat.capture.checksums import CHECKSUM_BYTES
from autoremat.capture.graphs.joint import Joint
from autoremat.compat.stacks import will_be_upcast
from autoremat.cost.costs import Costs
from autoremat.cost.lower import Lowering, Sizes
from autoremat.cost.reserve import current_reserve
from autoremat.ir.calls import Ref, Value
from autoremat.ir.step import INCOMING, evaluator
from autoremat.solve.problem import Op, Problem
from autoremat.solve.timeline import Timeline, timeline

_UPCAST_BYTES = 8  # for each element of an output: its copy in fp32, and the gradient of that


class Baseline:
    """The step without a plan. A share refers to its peak, so guessed workspace counts low."""

    def __init__(self, joint: Joint, sizes: Sizes, costs: Costs) -> None:
        self._step, self._lifetimes, self._costs = joint.step, joint.lifetimes, costs
        self._lowering = Lowering(joint.step, sizes, costs)
        self._incoming = [call for call in joint.step.calls if call.func is INCOMING]

    @property
    def problem(self) -> Problem:
        return self._lowering.problem

    @property
    def has_checkpoints(self) -> bool:
        """Whether the model calls `torch.utils.checkpoint` itself."""
        return bool(self._lifetimes.dropped)

    def measure(self, limit_bytes: float) -> int:
        """Returns the most memory that this took."""
        return self._lowering.measure(limit_bytes, required=False)

    def timeline(self, sizes: Sizes) -> Timeline:
        ops = self._lowering.at(sizes, current_reserve().unplanned).ops
        return timeline(ops, self._profile(ops, self._lowering.storage_bytes(sizes)))

    def saved_bytes(self, sizes: Sizes) -> int:
        """What eager holds when the backward pass starts, apart from the outputs."""
        calls, nbytes = self._step.calls, self._lowering.storage_bytes(sizes)
        levels = zip(calls, self._lifetimes.held_bytes(calls, nbytes), strict=True)
        held_bytes = next((held for call, held in levels if not call.forward), 0)
        return max(0, held_bytes - self.callers_bytes(sizes))

    def incoming_bytes(self, sizes: Sizes) -> int:
        """The gradients that the caller hands in, and may hold until the backward pass ends."""
        return sum(evaluator(sizes)(call.makes[0].nbytes) for call in self._incoming)

    def callers_bytes(self, sizes: Sizes) -> int:
        """The outputs and their gradients, which a caller with a scalar loss may never hold."""
        outputs = {output.value for output in self._step.outputs if type(output) is Ref}
        made = (value.nbytes for value in outputs if not value.external)
        return self.incoming_bytes(sizes) + sum(
            map(self._costs.allocated_bytes, map(evaluator(sizes), made))
        )

    def slack_bytes(self, sizes: Sizes) -> int:
        """Memory to leave free beside a plan: incoming gradients, copies of outputs, checksums."""
        retained = (call for call in self._incoming if call.reads)  # a hook may keep a copy
        retained_bytes = sum(evaluator(sizes)(call.makes[0].nbytes) for call in retained)
        own_bytes = CHECKSUM_BYTES * len(self._step.inputs)
        return self.incoming_bytes(sizes) + retained_bytes + self._upcast_bytes(sizes) + own_bytes

    def doubt_bytes(self, sizes: Sizes) -> int:
        """The most by which eager's real peak is above its timeline's."""
        return self._upcast_bytes(sizes) + self.rounding_bytes(sizes)

    def rounding_bytes(self, sizes: Sizes) -> int:
        """The most that the allocator's oversized blocks add."""
        rounding = self._costs.rounding
        if not rounding.leftover_bytes:
            return 0
        problem, nbytes = (
            self._lowering.at(sizes, current_reserve().unplanned),
            self._lowering.storage_bytes(sizes),
        )
        ops = rounding.at_largest(problem).ops
        largest = self._profile(ops, lambda value: rounding.largest_bytes(nbytes(value)))
        return max(largest, default=0) - max(self._profile(problem.ops, nbytes), default=0)

    def _profile(self, ops: tuple[Op, ...], nbytes: Callable[[Value], int]) -> list[int]:
        calls, kernels = self._step.calls, self._lowering.kernels
        guessed = (kernel for kernel in set(kernels.values()) if self._costs[kernel].guessed)
        likely = {kernel: self._costs.likely_bytes(kernel) for kernel in guessed}
        lowered = {call: likely[kernel] for call, kernel in kernels.items() if kernel in likely}
        levels = zip(self._lifetimes.held_bytes(calls, nbytes), calls, ops, strict=True)
        return [held + lowered.get(call, op.workspace_bytes) for held, call, op in levels]

    def _upcast_bytes(self, sizes: Sizes) -> int:
        """What Accelerate takes for its float32 copies of the outputs, and their gradients."""
        outputs = (output.layout for output in self._step.outputs if type(output) is Ref)
        upcast = (x.numel for x in outputs if will_be_upcast(x.dtype, x.device))
        return _UPCAST_BYTES * sum(map(evaluator(sizes), upcast))
