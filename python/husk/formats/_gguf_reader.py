"""The `gguf` package's reader, which here believes no size that the file can't hold."""

import math
from typing import Any

import gguf
import numpy as np

#: The largest vocabularies have a tenth of this many merges.
_MAX_ELEMENTS = 1 << 23


class Reader(gguf.GGUFReader):
    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        offset, count, size = int(offset), int(count), len(self.data)
        if self.byte_order == "S":
            raise ValueError("it is big-endian")
        if (end := offset + count * np.dtype(dtype).itemsize) > size or count < 0:
            raise ValueError(f"it is cut short: it has {size} bytes, and its header claims {end}")
        return np.frombuffer(self.data, dtype, count, offset)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        """A list is one part. The package would make an array of each token, for ten seconds."""
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind = gguf.GGUFValueType(self._get(orig_offs, np.uint32)[0])
        count, end = int(self._get(orig_offs + 4, np.uint64)[0]), int(orig_offs) + 12
        self._check_count(count, orig_offs)
        if kind == gguf.GGUFValueType.STRING:
            values, data = np.empty(count, object), self.data.data
            for number in range(count):
                start = end + 8
                if (end := start + int.from_bytes(data[end:start], "little")) > len(data):
                    self._get(start, np.uint8, end - start)
                values[number] = str(data[start:end], "utf-8", "replace")
        elif kind in self.gguf_scalar_to_np:
            values = self._get(end, self.gguf_scalar_to_np[kind], count)
            end += values.nbytes
        else:
            raise ValueError("its header has a list of lists")
        return end - orig_offs, [values], [0], [gguf.GGUFValueType.ARRAY, kind]

    def read_metadata(self) -> dict[str, Any]:
        return {
            name: field.parts[-1].tolist() if len(field.types) > 1 else field.contents()
            for name, field in self.fields.items()
        }

    def _build_fields(self, offs: int, count: int) -> int:
        self._check_count(count, offs)
        return super()._build_fields(offs, count)

    def _build_tensor_info(self, offs: int, count: int) -> Any:
        self._check_count(count, offs)
        return super()._build_tensor_info(offs, count)

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        known = set(map(int, gguf.GGMLQuantizationType))
        for field in fields:
            *_, dims, (kind,), (start,) = field.parts
            if int(kind) not in known:
                raise ValueError(f"{field.name} has the unknown type {kind}")
            # The package's own arithmetic would wrap around.
            if max(math.prod(dims.tolist()) // 8, int(start)) > len(self.data) or not len(dims):
                raise ValueError(f"it is cut short, or its header claims too much for {field.name}")
        super()._build_tensors(int(start_offs), fields)

    def _check_count(self, count: Any, offset: int) -> None:
        if int(count) > min(len(self.data) - offset, _MAX_ELEMENTS):
            raise ValueError(
                f"its header claims a list of {count}, and it has {len(self.data)} bytes"
            )
