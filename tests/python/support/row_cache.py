"""The tensors of a row cache, and its operators on them."""

import torch

from support.quantized import Packed

ops = torch.ops.opsmith


class Cache:
    """Three tables, of which the middle one is not cached."""

    def __init__(self, policy, sets, ways, rows=6):
        self.policy, self.total = policy, 2 * rows
        self.packed = Packed(["int4", "float16", "int8"], [16, 4, 24], rows, alignment=16)
        self.first_rows = torch.tensor([0, -1, rows, 2 * rows])
        self.feature_of_row = torch.tensor([0, 2], dtype=torch.int32).repeat_interleave(rows)
        self.residents = torch.full((sets, ways), -1)
        self.rows = torch.zeros(sets * ways, 32, dtype=torch.uint8)
        self.last_used = torch.zeros(sets, ways, dtype=torch.int64)
        self.last_missed = torch.zeros(sets, 1, dtype=torch.int64)
        self.uses = torch.zeros(self.total + 1, dtype=torch.int64)
        self.statistics = torch.zeros(6, dtype=torch.int32)

    def call(self, indices, time):
        source = (self.packed.buffer, self.first_rows, self.total, self.feature_of_row)
        first = (
            *source,
            *self.packed.layout()[3:],
            torch.as_tensor(indices),
            self.residents,
            self.rows,
        )
        last = (16, True, self.statistics)
        if self.policy == "lfu":
            return ops.lfu_cache_populate_byte, (*first, self.uses)
        if self.policy == "lru":
            return ops.lru_cache_populate_byte, (*first, time, self.last_used, *last)
        return ops.direct_mapped_lru_cache_populate_byte, (
            *first,
            time,
            self.last_used,
            self.last_missed,
            *last,
        )

    def populate(self, indices, time):
        operator, arguments = self.call(indices, time)
        operator(*arguments)

    def lookup(self, indices):
        direct = self.policy == "direct"
        operator = ops.direct_mapped_lxu_cache_lookup if direct else ops.lxu_cache_lookup
        return operator(torch.as_tensor(indices), self.residents, self.total, True, self.statistics)
