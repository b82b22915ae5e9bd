"""Writes a model's file in the first way that gives what the model does."""

import bisect
import json
import tempfile
import warnings
from pathlib import Path
from typing import Any

import husk
from husk._base.internals import exporting
from husk._cli import warn
from husk._cli.cache_layers import Room
from husk._cli.caches import UnsuitedError
from husk._cli.entry_points import Plan
from husk._cli.layers import Layers
from husk._cli.proof import Difference, disagree, find_difference
from husk._cli.streaming import Streaming
from husk._cli.trials import Trial, list_trials
from husk._cli.weights import Weights
from husk._driver.gpus import apply_target
from husk._driver.options import Options
from husk._files.saving import EntryPoint, Role, Tokens, write_programs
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
        room: Room,
        path: Path,
        about: dict[str, Any],
        options: dict[str, str],
    ) -> None:
        self._model, self._path, self._about, self._options = model, path, about, options
        self._weights, self._plans, self._room = weights, plans, room
        self._trials = list_trials(model, plans[0], room)
        self._layers = Layers(model, self._rehearse)

    def run(self, target: str) -> None:
        """All trials run on the CPU, with one layer of each kind. The file itself, if it is another
        and runs here, then gets the short one."""
        count = self._count_layers()
        with self._weights.keeping():
            plan = self._choose(count)
        if plan.drawback:
            warn(f"a {type(self._model).__name__} {plan.drawback}")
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
            (self._trials[0].quick or self._trials[0]).expect()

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
        try:
            return self._choose_among(
                [own for own in self._plans if not own.follows_forward], count
            )
        except FileError:
            raise
        except Exception as error:
            others = [own for own in self._plans if own.follows_forward]
            trials = list_trials(self._model, self._plans[0], self._room, follows_forward=True)
            has_cache = not isinstance(error, UnsuitedError)
            if not others or (has_cache and not self._is_odd(trials[0], count)):
                raise
        self._trials = trials
        plan = self._choose_among(others, count)
        if has_cache:
            name = type(self._model).__name__
            warn(f"a {name}'s `generate` differs from its `forward`, which the file will follow")
        return plan

    def _is_odd(self, forward: Trial, count: int) -> bool:
        """Whether the model's own `generate` fails, or does not give what its `forward` does."""
        with self._layers.shortened(count):
            return disagree(self._model, self._weights, self._trials[0], forward)

    def _choose_among(self, plans: list[Plan], count: int) -> Plan:
        errors, differences = [], []
        for plan in plans:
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
            raise next((own for own in errors if not isinstance(own, UnsuitedError)), errors[0])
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
        model, entries, room, tokens = self._model, {}, self._room, Tokens()
        if plan.cache:
            with self._weights.eagerly(has_values=False):
                cache = model.attention_cache = plan.cache(model)
            lengths = cache.length if cache.is_positional else None
            tokens = Tokens(room.context, room.sequences, lengths, cache.list_histories())
        parsed = apply_target(target, Options.parse(options))
        with exporting(), warnings.catch_warnings():
            # A file that warns would refuse some calls, which no trial might happen to make.
            warnings.simplefilter("error", HuskWarning)
            for name, entry in plan.entries.items():
                source = Export.of(
                    entry.bind(model), entry.example, {}, entry.dynamic_shapes, parsed
                )
                examples, variants = (
                    source.trace_pieces(room.sequences, cache.longest or room.context)
                    if entry.role is Role.APPENDS
                    else source.trace_apart(reads_values=True)
                )
                entries[name] = EntryPoint(examples, list(variants), entry.optional, entry.role)
            self._save(entries, tokens)

    def _save(self, entries: dict[str, EntryPoint], tokens: Tokens) -> None:
        attachments = {"model": json.dumps(self._about).encode()}
        try:
            with tempfile.TemporaryFile(dir=self._path.parent) as scratch:
                deferred = self._weights.deferred
                supply = Streaming(deferred, scratch) if deferred else Supply()
                write_programs(entries, self._path, attachments, supply, tokens)
        except OSError as error:
            raise FileError(f"{self._path.name} can't be written: {error.strerror}") from None

    def _compare(self, trials: list[Trial], depth: float = 1) -> Difference | None:
        file = husk.load(self._path, mmap=True)
        # Keys in 8 bits are rounded as coarsely as "fast" rounds activations.
        precision = "fast" if self._room.is_int8 else self._options.get("precision", "default")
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
        message += ". It may compile without --batch" * (self._room.sequences > 1)
        return HuskError(message)
