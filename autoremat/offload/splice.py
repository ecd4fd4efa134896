"""Writes a plan's transfers into the regions."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Sequence

from torch import fx

from autoremat.ir.calls import Value
from autoremat.ir.emit import Emitter
from autoremat.offload.host import Parcel
from autoremat.offload.transfers import Transfer


class Splicer:
    """Adds the copies and waits around each position. Parcels travel in `kept`."""

    def __init__(self, transfers: Sequence[Transfer], values: Sequence[Value]) -> None:
        self._values = values
        self._at: dict[int, list[Transfer]] = defaultdict(list)
        for each in transfers:
            for position in {each.made, each.released, each.fetched, each.needed}:
                self._at[position].append(each)
        self._keys = {each: f"parcel{each.tensor}" for each in transfers}
        self.away: set[Value] = set()
        """The values that are on the host alone."""

    def before(self, position: int, emitter: Emitter, kept: fx.Node) -> None:
        for transfer in self._at.get(position, ()):
            value, key = self._values[transfer.tensor], self._keys[transfer]
            if position == transfer.fetched:
                parcel = emitter.node(operator.getitem, kept, key)
                emitter.tensors[value] = emitter.node("fetch", parcel)
                self.away.remove(value)
            if position == transfer.needed:
                emitter.node("wait", emitter.node("pop", kept, key))

    def after(self, position: int, emitter: Emitter, kept: fx.Node) -> None:
        for transfer in self._at.get(position, ()):
            value, key = self._values[transfer.tensor], self._keys[transfer]
            if position == transfer.made:
                parcel = emitter.node(Parcel, emitter.tensor(value))
                emitter.node(operator.setitem, kept, key, parcel)
            if position == transfer.released:
                emitter.node("wait", emitter.node(operator.getitem, kept, key))
                self.away.add(value)
