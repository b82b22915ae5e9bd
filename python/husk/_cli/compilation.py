"""Writes a model's file in the first way that gives what the model does."""

import bisect
import json
import tempfile
import warnings
from pathlib import Path
from typing import Any

import husk
from husk._base.internals import exporting
from husk._cli.entry_points import Plan
from husk._cli.layers import Layers
from husk._cli.proof import Difference, find_difference
from husk._cli.streaming import Streaming
from husk._cli.trials import Trial, list_trials
from husk._cli.weights import Weights
from husk._driver.gpus import apply_target
from husk._driver.options import Options
from husk._files.saving import EntryPoint, write_programs
from husk._files.supply import Supply
from husk._frontend.exports import Export
from husk.errors import DeviceError, FileError, HuskError, HuskWarning

#: A model with fewer parameters is tried whole, which spares compiling twice.
_SMALL = 20_000_000


class Compilation:
    def __init__(
        self,
        model: Any,
        weights: Weights,
        plans: list[Plan],
        path: Path,
        about: dict[str, Any],
        options: dict[str, str],
    ) -> None:
        self._model, self._path, self._about, self._options = model, path, about, options
        self._weights, self._plans, self._trials = weights, plans, list_trials(model, plans[0])
        self._layers = Layers(model, self._rehearse)

    def run(self, target: str) -> None:
        """All trials run on the CPU, with one layer of each kind. The file itself, if it is another
        and runs here, then gets the short one."""
        count = self._count_layers()
        with self._weights.keeping():
            plan = self._choose(count)
        is_native = target == "cpu" and self._options.get("cpu", "native") == "native"
        if is_native and count == self._layers.count:
            return
        self._write(plan, target, self._options)
        try:
            # The quick one asks more of the model than the file promises, so it can only acquit.
            quick, depth = self._trials[0].quick, self._layers.count / count
            is_right = target != "cpu" or (quick and not self._compare([quick], depth))
            difference = None if is_right else self._compare(self._trials[:1], depth)
        except DeviceError:
            return  # It is for a newer processor.
        if difference:
            raise self._explain(plan, difference, self._layers.count)

    def _rehearse(self) -> None:
        with self._weights.eagerly(has_values=False):
            self._trials[0].expect()

    def _count_layers(self) -> int:
        count = self._layers.count_needed()
        if count == self._layers.count or self._model.num_parameters() < _SMALL:
            return self._layers.count
        try:
            with self._layers.shortened(count):
                self._rehearse()
        except Exception:  # It may count its layers by its configuration.
            return self._layers.count
        return count

    def _choose(self, count: int) -> Plan:
        errors, differences = [], []
        for plan in self._plans:
            try:
                difference = self._try(plan, self._trials, count)
            except FileError:
                raise
            except Exception as error:  # The next plan may suit the model's code.
                errors.append(error)
                continue
            if not difference:
                return plan
            differences.append((plan, difference))
        if not differences:
            raise errors[0]
        # The one that has got furthest says most.
        plan, difference = max(
            differences, key=lambda own: (self._trials.index(own[1].trial), own[1].index)
        )
        raise self._explain(plan, difference, count)

    def _try(self, plan: Plan, trials: list[Trial], count: int) -> Difference | None:
        with self._layers.shortened(count):
            self._write(plan, "cpu", self._options | {"cpu": "native"})
            return self._compare(trials)

    def _write(self, plan: Plan, target: str, options: dict[str, str]) -> None:
        model, entries = self._model, {}
        if plan.cache:
            with self._weights.eagerly(has_values=False):
                model.attention_cache = plan.cache(model, plan.context)
        parsed = apply_target(target, Options.parse(options))
        with exporting(), warnings.catch_warnings():
            # A file that warns would refuse some calls, which no trial might happen to make.
            warnings.simplefilter("error", HuskWarning)
            for name, entry in plan.entries.items():
                source = Export.of(
                    entry.bind(model), entry.example, {}, entry.dynamic_shapes, parsed
                )
                examples, variants = source.trace_apart(reads_values=True)
                context = plan.context if plan.cache else None
                entries[name] = EntryPoint(examples, list(variants), context, entry.optional)
            self._save(entries)

    def _save(self, entries: dict[str, EntryPoint]) -> None:
        attachments = {"model": json.dumps(self._about).encode()}
        try:
            with tempfile.TemporaryFile(dir=self._path.parent) as scratch:
                deferred = self._weights.deferred
                supply = Streaming(deferred, scratch) if deferred else Supply()
                write_programs(entries, self._path, attachments, supply)
        except OSError as error:
            raise FileError(f"{self._path.name} can't be written: {error.strerror}") from None

    def _compare(self, trials: list[Trial], depth: float = 1) -> Difference | None:
        file = husk.load(self._path, mmap=True)
        precision = self._options.get("precision", "default")
        return find_difference(self._model, self._weights, file, trials, precision, depth)

    def _explain(self, plan: Plan, difference: Difference, count: int) -> HuskError:
        """Finds the fewest layers with which the difference shows."""

        def differs(fewer: int) -> bool:
            try:
                return self._try(plan, [difference.trial], fewer) is not None
            except Exception:  # It can't be shortened so far.
                return False

        layer = self._layers.name(bisect.bisect_left(range(1, count), True, key=differs))
        message = f"the compiled {type(self._model).__name__} is wrong, so nothing is written"
        message += f": {difference}"
        message += f". The first layer that differs is {layer}" * bool(layer)
        if (lengths := difference.trial.lengths) and 0 < difference.index < len(lengths):
            message += f". It is right for {(right := lengths[difference.index - 1])} tokens"
            message += f", so try --context {right}"
        return HuskError(message)
