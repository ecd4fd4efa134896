"""Runs one case in eager and under each kind of plan, and says what differs."""

import contextlib
import copy
import itertools
import traceback
from collections import Counter
from dataclasses import dataclass

import torch

import autoremat
from autoremat.compat._allocator import allocations
from fuzz.forcing import Variants, in_segments, logged_errors, ran_in_segments, recording

ROUNDING = 1e-10  # of the largest gradient, or of an output
CANCELLED = 1e-15  # of the loss's scale: what rounding leaves of terms that cancel exactly in eager
NUDGE, SENSITIVITY = 1e-15, 100


class Fault(AssertionError):
    pass


class Unusable(Exception):
    """Eager itself raises, or has a result that is not finite."""


@dataclass
class Observed:
    tensors: dict
    peak_bytes: int


def check(case, tally=None):
    """The description of the first fault, or None. Raises `Unusable`."""
    trial = _Trial(case, Counter() if tally is None else tally)
    with logged_errors() as errors:
        try:
            trial.run()
        except Fault as fault:
            errors.append(str(fault))
        except Exception:
            errors.append(f"crash: {traceback.format_exc()}")
    return f"{trial.where}: {errors[0]}" if errors else None


class _Trial:
    def __init__(self, case, tally):
        self.case, self.tally, self.where = case, tally, ""
        self.network, self.steps = case.network(), range(len(case.sizes))
        self.state = copy.deepcopy(self.network.state_dict())
        self.inputs = [case.inputs(step) for step in self.steps]
        self.seeds, self.floor_bytes, self.exact = {}, {}, False
        try:
            self.eager = [self._observe(step) for step in self.steps]
        except (RuntimeError, IndexError, ValueError) as error:
            raise Unusable(str(error)) from error
        found = (x for each in self.eager for x in each.tensors.values() if x is not None)
        if not all(x.isfinite().all() for x in found):
            raise Unusable("not finite")

    def run(self):
        if self.case.loss_is_outside:
            return self._deferring()
        if self.case.use == "evaluate":
            return self._evaluating()
        self._every_variant()
        if self.case.seed % 4 == 0:
            self._own_choice(self._between())
        if self.case.seed % 8 == 2:
            self._at("exact", "min", exact=True)
        with recording():
            self._at("recorded", "min")
            if self.case.seed % 4 == 1:
                self._at("recorded", self._between())
        if self.case.seed % 8 == 3:
            with in_segments():
                self._at("segments", "min")
        return None

    def _own_choice(self, budget_bytes):
        """A first step whose use of the outputs surprises the plan needs more than later ones."""
        try:
            self._at("its own choice", budget_bytes)
        except autoremat.BudgetError:
            autoremat.optimize(self.network, "min")
            self._compare("its own choice", 0, "min")
            if autoremat.get_plan(self.network).budget_bytes <= budget_bytes:
                raise

    def _deferring(self):
        """Work that needs whole logits may be refused. The caller's own tensors have no budget."""
        for label, capture in ("deferring", contextlib.nullcontext), ("recorded", recording):
            try:
                with capture():
                    self._at(label, "min")
            except autoremat.BudgetError:
                self.tally["refusals of whole logits"] += 1

    def _evaluating(self):
        """Such a call has no plan to show, so its budget is the lowest that a refusal names."""
        budget_bytes = 4096 if self.case.seed % 4 == 0 else 17 << 10  # too small to trace, or not
        for step in self.steps:
            self.where = f"evaluation, step {step} of sizes {self.case.sizes}"
            ours, is_enough = None, False
            while ours is None:
                autoremat.optimize(self.network, f"{budget_bytes}B")
                try:
                    ours = self._observe(step)
                except autoremat.BudgetError as error:
                    if is_enough or error.minimum_bytes <= budget_bytes:
                        raise
                    budget_bytes = error.minimum_bytes
                    is_enough = "may need more" not in str(error)
            self.tally.update(["steps", "evaluations"])
            self._require_same(ours.tensors, step, may_round=True)
            _require_within(ours, budget_bytes)

    def _every_variant(self):
        variants = Variants()
        autoremat.optimize(self.network, "min")
        with variants.forced():
            for step in self.steps:
                variants.chosen = 0
                while variants.chosen < variants.count:
                    self._compare(f"variant {variants.chosen}", step, "min")
                    variants.chosen += 1

    def _between(self):
        """A budget in which every step has been seen to fit."""
        floor_bytes = max(self.floor_bytes.values())
        spare_bytes = max(each.peak_bytes for each in self.eager) - floor_bytes
        return floor_bytes + int(self.case.looseness * max(spare_bytes, 0))

    def _at(self, label, budget, exact=False):
        self.floor_bytes, self.exact = {}, exact
        autoremat.optimize(self.network, budget, exact=exact)
        for step in (*self.steps, 0):  # a recorded step runs otherwise once it is known
            self._compare(label, step, budget)

    def _compare(self, label, step, budget):
        self.where = f"{label}, budget {budget}, step {step} of sizes {self.case.sizes}"
        ours, plan = self._observe(step), autoremat.get_plan(self.network)
        chunked = any("chunks" in note for note in plan.notes)
        self.tally.update(["steps", plan.capture, *["chunked"] * chunked])
        self.tally["segments"] += (segmented := ran_in_segments(self.network))
        traced = plan.capture == "traced" or segmented
        if label in ("recorded", "segments") and plan.capture != "recorded":
            raise Fault("it was traced whole, although the tape was forced")
        other_formula = "prod(" in self.case.source() and traced
        across_breaks = "# Graph 2" in plan.code
        may_round = chunked or other_formula or across_breaks or self.case.loss_is_outside
        outputs = (x for name, x in ours.tensors.items() if name.endswith(". output"))
        relaid = traced and not all(x.is_contiguous() for x in outputs)
        self._require_same(ours.tensors, step, relaid or (may_round and not self.exact))
        budget_bytes = plan.budget_bytes if budget == "min" else budget
        self.floor_bytes[step] = min(budget_bytes, self.floor_bytes.get(step, budget_bytes))
        if not self.case.loss_is_outside:
            _require_within(ours, budget_bytes)

    def _require_same(self, ours, step, may_round):
        eager = self.eager[step].tensors
        for name, wanted in eager.items():
            if (wanted is None) != (ours[name] is None):
                raise Fault(f"wrong result: only one of the two has {name}")
            if wanted is None or torch.equal(ours[name], wanted):
                continue
            error = _distance(ours[name], wanted)
            if not may_round or not wanted.is_floating_point():
                raise Fault(f"wrong result: {name} is off by {error:.1e}, and should be exact")
            kin = [x for key, x in eager.items() if key[:4] == name[:4] and x is not None]
            least = CANCELLED * abs(self.case.scale)
            if not error <= max(least, *(ROUNDING * x.abs().max() for x in kin)):
                self._require_ill_conditioned(name, step, error)

    def _require_ill_conditioned(self, name, step, error):
        """A tie or a cancellation makes eager itself differ as much, if its weights are nudged."""
        wanted, plain = self.eager[step].tensors[name], self.case.network()
        for _ in range(4):
            state = {
                key: x * (1 + NUDGE * torch.randn_like(x)) if x.is_floating_point() else x
                for key, x in self.state.items()
            }
            nudged = self._observe(step, plain, state).tensors[name]
            if error <= SENSITIVITY * _distance(nudged, wanted):
                self.tally["ill-conditioned results"] += 1
                return
        raise Fault(f"wrong result: {name} is off by {error:.1e} of {wanted.abs().max():.1e}")

    def _observe(self, step, network=None, state=None):
        network, inputs = network or self.network, self.inputs[step]
        network.load_state_dict(state or self.state)
        network.zero_grad()
        inputs[0].grad = None
        torch.manual_seed(step)
        with allocations(torch.device("cpu")) as changes:
            outputs = self._use(network, inputs, step)
        tensors = {
            "random state": torch.get_rng_state(),
            **{f"{n}. output": x.detach().clone() for n, x in enumerate(outputs)},
            **{f"buffer {name}": x.clone() for name, x in network.named_buffers()},
            **{f"gradient of {name}": x.grad for name, x in network.named_parameters()},
            **{f"gradient of output {n}": x.grad for n, x in enumerate(outputs) if x.retains_grad},
            "gradient of the input": inputs[0].grad,
        }
        callers_bytes = sum(x.nbytes for x in outputs if x.retains_grad)
        return Observed(tensors, max(itertools.accumulate(changes, initial=0)) - callers_bytes)

    def _use(self, network, inputs, step):
        use = self.case.use
        with torch.set_grad_enabled(use != "evaluate"):
            outputs = network.afterwards(network(*inputs), *inputs)
        roots = [
            x for x in outputs[: None if use == "train every output" else 1] if x.requires_grad
        ]
        seeds = [self._seed((step, n), root) for n, root in enumerate(roots)]
        if use == "retain the outputs' gradients":
            for output in filter(lambda x: x.requires_grad, outputs):
                output.retain_grad()
        if use == "train twice":
            torch.autograd.backward(roots, seeds, retain_graph=True)
            network.zero_grad()
            inputs[0].grad = None
        if use == "train the head alone":
            weights = [x for x in network.parameters() if x.requires_grad]
            torch.autograd.backward(roots, seeds, inputs=weights[-2:])
        elif roots:
            torch.autograd.backward(roots, seeds)
        return outputs

    def _seed(self, key, output):
        """The output's gradient. For a scalar loss, that is the factor by which it is scaled."""
        if key not in self.seeds:
            ramp = torch.arange(output.numel()).view(output.shape)
            self.seeds[key] = self.case.scale * ramp.double().cos()
        return self.seeds[key]


def _require_within(ours, budget_bytes):
    if ours.peak_bytes > budget_bytes:
        raise Fault(f"overshoot: {ours.peak_bytes} bytes, in a budget of {budget_bytes}")


def _distance(ours, eager):
    return (ours.double() - eager.double()).abs().max().item()
