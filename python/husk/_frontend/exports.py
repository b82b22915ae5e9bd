"""A model with one signature and an example, as `husk.export` takes them."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

from husk._calling.compiled import Compiled
from husk._calling.signature import Signature
from husk._driver.builds import Builds
from husk._driver.options import Options
from husk._files.variants import Examples, Variant, find_pieces, find_variants
from husk._frontend.jit import unwrap
from husk._trace import Target, Trace
from husk._trace.places import find_place
from husk.errors import HuskError


@dataclasses.dataclass
class Export:
    model: Any
    signature: Signature
    #: The example, as the signature flattens it.
    arguments: list[Any]
    options: Options

    @classmethod
    def of(
        cls,
        model: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        dynamic_shapes: Any,
        options: Options,
    ) -> Self:
        if not callable(model):
            raise HuskError(f"the model must be a module or a function, not {type(model).__name__}")
        model = unwrap(model)
        signature = Signature(model, args, kwargs, dynamic_shapes)
        signature.check(arguments := signature.flatten(args, kwargs))
        return cls(model, signature, arguments, options)

    @functools.cached_property
    def compiled(self) -> Compiled:
        """It takes the arguments, and then the model."""
        signature, count = self.signature, len(self.signature.labels)

        def call(arguments: list[Any]) -> Any:
            positional, keywords = signature.unflatten(arguments[:count])
            return arguments[count](*positional, **keywords)

        target = Target(call, lambda _: [*signature.labels, ""], find_place() or ("<husk>", 0))
        return Compiled(target, signature, self.options)

    def trace_apart(self, reads_values: bool) -> tuple[Examples, Iterator[Variant]]:
        """Traces for a program that will not be able to trace again."""
        examples = Examples(self.signature, self.arguments)
        return examples, find_variants(examples, self._build, reads_values)

    def trace_pieces(self, rows: int, longest: int) -> tuple[Examples, Iterator[Variant]]:
        """The same for an entry point that appends tokens."""
        examples = Examples(self.signature, self.arguments)
        return examples, find_pieces(examples, self._build, rows, longest)

    def _build(self, arguments: list[Any]) -> tuple[Trace, Builds]:
        return self.compiled.build([*arguments, self.model])
