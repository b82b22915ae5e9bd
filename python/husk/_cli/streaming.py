"""Packs deferred weights one at a time, and keeps the results on disk until the file is written."""

import collections
import mmap
from typing import IO

import torch
from tqdm import tqdm

from husk._base import internals
from husk._cli.deferred import Deferred, Group, view_like
from husk._files.contents import pad_packed
from husk._files.supply import Copies, Supply
from husk._files.variants import Variant


class _Spool:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def add(self, data: torch.Tensor) -> range:
        """Takes bytes, and says where they are."""
        start = self._file.seek(-self._file.tell() % mmap.PAGESIZE, 1)
        return range(start, start + self._file.write(data.numpy().data))

    def map(self, places: set[range]) -> dict[range, torch.Tensor]:
        self._file.flush()
        memory = mmap.mmap(self._file.fileno(), 0) if places else b""
        return {
            place: torch.frombuffer(memory, dtype=torch.uint8, count=len(place), offset=place.start)
            for place in places
        }


class Streaming(Supply):
    def __init__(self, deferred: Deferred, scratch: IO[bytes]) -> None:
        self._deferred, self._spool = deferred, _Spool(scratch)

    def pack(self, variants: list[Variant]) -> list[Copies]:
        arguments = [variant.list_arguments() for variant in variants]
        jobs: dict[frozenset[Group | None], dict[int, set[int]]] = {}
        for number, variant in enumerate(variants):
            for index in variant.builds.list_sites():
                read = variant.builds.boundary.weights[index].arguments
                groups = frozenset(self._deferred.find(arguments[number][at]) for at in read)
                jobs.setdefault(groups, collections.defaultdict(set))[number].add(index)

        places: list[dict[int, range]] = [{} for _ in variants]
        for job in tqdm(jobs.values(), "Packing", disable=None, leave=False):
            copies = {n: self._pack(variants[n], arguments[n], sites) for n, sites in job.items()}
            distinct = {id(copy): copy for own in copies.values() for copy in own.values()}
            written = {key: self._spool.add(pad_packed(copy)) for key, copy in distinct.items()}
            for number, own in copies.items():
                places[number] |= {index: written[id(copy)] for index, copy in own.items()}
            del copies, distinct, own
        self._deferred.forget()
        mapped = self._spool.map({place for own in places for place in own.values()})
        return [{index: mapped[place] for index, place in own.items()} for own in places]

    def _pack(self, variant: Variant, arguments: list[torch.Tensor], sites: set[int]) -> Copies:
        read = {at for index in sites for at in variant.builds.boundary.weights[index].arguments}
        loaded = dict(zip(read, self._deferred.load([arguments[at] for at in read]), strict=True))
        return variant.builds.pack([loaded.get(*pair) for pair in enumerate(arguments)], sites)

    def complete(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        groups = {name: own for name, t in tensors.items() if (own := self._deferred.find(t))}
        wanted = {internals.storage_address(tensors[name]) for name in groups}
        places = {
            storage: self._spool.add(data.view(-1).view(torch.uint8))
            for group in dict.fromkeys(groups.values())
            for hollow, data in zip(group.hollow, group.compute(), strict=True)
            if (storage := internals.storage_address(hollow)) in wanted
        }
        mapped = self._spool.map(set(places.values()))
        return tensors | {
            name: view_like(tensor, mapped[places[internals.storage_address(tensor)]])
            for name, tensor in tensors.items()
            if name in groups
        }
