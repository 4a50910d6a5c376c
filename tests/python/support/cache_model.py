"""The row cache's policies in plain Python: who is resident, and the statistics."""

from collections import Counter, defaultdict


def set_of(index, sets):
    for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        index = (index ^ index >> 33) * factor % 2**64
    return (index ^ index >> 33) % sets


def ways_by_cost(costs):
    order = list(range(len(costs)))
    if len(costs).bit_count() != 1:
        return sorted(order, key=costs.__getitem__)
    for level in range(len(costs).bit_length() - 1):
        for mask in [2 ** (level + 1) - 1] + [2**s for s in reversed(range(level))]:
            for i in range(len(costs)):
                j = i ^ mask
                if i < j and costs[order[i]] > costs[order[j]]:
                    order[i], order[j] = order[j], order[i]
    return order


class CacheModel:
    def __init__(self, sets, ways, total):
        self.total = total
        self.residents = [[-1] * ways for _ in range(sets)]
        self.last_used = [[0] * ways for _ in range(sets)]
        self.last_missed = [[0] for _ in range(sets)]
        self.uses = [0] * (total + 1)
        self.statistics = [0] * 6

    def count(self, *amounts):
        for i, amount in enumerate(amounts):
            self.statistics[i] += amount

    def misses_by_set(self, indices, time=None):
        misses = defaultdict(list)
        for index in indices:
            s = set_of(index, len(self.residents))
            if index in self.residents[s]:
                if time is not None:
                    self.last_used[s][self.residents[s].index(index)] = time
            elif index != self.total:
                misses[s].append(index)
        return misses.items()

    def lru(self, indices, time):
        self.count(1, len(indices), len(set(indices)))
        for s, misses in self.misses_by_set(sorted(set(indices)), time):
            free = [w for w in ways_by_cost(self.last_used[s]) if self.last_used[s][w] != time]
            for index, way in zip(misses, free, strict=False):
                self.residents[s][way], self.last_used[s][way] = index, time
            self.count(0, 0, 0, len(misses), max(len(misses) - len(free), 0))

    def lfu(self, indices, time):
        for index, count in Counter(indices).items():
            self.uses[index] += count
        for s, misses in self.misses_by_set(sorted(set(indices))):
            costs = [-1 if index < 0 else self.uses[index] for index in self.residents[s]]
            misses.sort(key=lambda index: -self.uses[index])
            for index, way in zip(misses, ways_by_cost(costs), strict=False):
                if costs[way] > self.uses[index]:
                    break
                self.residents[s][way] = index

    def direct(self, indices, time):
        self.count(1, len(indices))
        for s, misses in self.misses_by_set(indices, time):
            self.last_missed[s] = [time + 1]
            if self.last_used[s] != [time]:
                self.residents[s], self.last_used[s] = misses[:1], [time]
                self.count(0, 0, 0, 0, 1)

    def lookup(self, indices):
        flat = {index: i for i, index in enumerate(x for s in self.residents for x in s)}
        self.statistics[5] += sum(i not in flat and i != self.total for i in indices)
        return [flat.get(index, -1) for index in indices]
