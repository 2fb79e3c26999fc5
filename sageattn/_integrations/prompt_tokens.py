"""Finding the text and audio tokens in a model's self-attention, so that none is estimated."""

from collections.abc import Iterable, Sequence

Ranges = list[tuple[int, int]]


class PromptTokens:
    """What one run has shown of where a model puts its prompts.

    Models join a prompt to the video at either end, and hosts do not say which. So both ends are
    kept, unless the model reads that prompt by cross-attention and so has no need to join it.
    """

    def __init__(self) -> None:
        self._cross_attended: set[int] = set()
        self.describe((), 1)

    def describe(self, lengths: Iterable[int], shards: int) -> None:
        self._lengths, self._shards = list(lengths), shards

    def note_cross_attention(self, keys: int) -> None:
        if keys in self._lengths:
            self._cross_attended.add(keys)

    def ranges(self, tokens: int, known: Sequence[tuple[int, int]]) -> Ranges:
        """Disjoint and in order, within a sequence of so many tokens. `known` needs no guess."""
        joined = sum(x for x in self._lengths if x not in self._cross_attended)
        ends = (tokens * shard // self._shards for shard in range(self._shards + 1))
        merged: Ranges = []
        for start, stop in sorted(known or [(x - joined, x + joined) for x in ends]):
            start, stop = max(start, merged[-1][1] if merged else 0), min(stop, tokens)
            if start < stop:
                merged.append((start, stop))
        return merged
