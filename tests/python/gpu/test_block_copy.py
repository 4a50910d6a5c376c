import pytest
import torch

import opsmith
from support import gpu


def test_every_layout_of_many_layers_matches_indexing():
    def copy(keys, values, mapping):
        opsmith.copy_blocks(keys, values, mapping)
        return keys + values

    keys = [torch.randn(700, 3, 8).half() for _ in range(130)]
    values = [
        torch.randn(700, 1100),
        torch.randint(99, (700, 7), dtype=torch.uint8),
        torch.randn(700 * 6 + 1)[1:].view(700, 2, 3).transpose(1, 2),
        torch.randn(700, 5, 4, dtype=torch.complex128)[:, ::2],
        torch.randn(9, 700).T,
        torch.empty(700, 0),
    ]
    mapping = torch.randperm(700).view(2, -1).T[:290]
    mapping[1, 0] = mapping[0, 0]
    for actual, cache in zip(gpu.on_gpu(copy, keys, values, mapping), keys + values, strict=True):
        cache[mapping[:, 1]] = cache[mapping[:, 0]]
        assert torch.equal(actual, cache)


def test_the_five_input_form_matches_the_cpu():
    def copy(*arguments):
        opsmith.block_copy(*arguments)
        return arguments[:2]

    caches = torch.randn(2, 12, 16, 2, 8).bfloat16().unbind()
    lists = (
        torch.tensor([0, 3, 0, 1]).int(),
        torch.tensor([9, 4, 11, 2]),
        torch.tensor([0, 1, 1, 4]),
    )
    gpu.assert_as_on_cpu(copy, *caches, *lists)


@pytest.mark.parametrize(
    "lists",
    [
        [[[0, 1], [6, 2]]],
        [[[0, 1], [3, -1]]],
        [[[0, 2], [3, 4], [1, 2]]],
        [[[0, 1], [1, 2]]],
        [[0, 6], [1, 2], [1, 2]],
        [[0, 3, 4], [1, 2], [2, 1, 2]],
        [[0, 3], [1, 2], [-(2**62), 2]],
        [[0, 3], [1, 2], [1, 3]],
        [[0, 3], [1, 2], [1, 1]],
        [[], [1], []],
        [[0], [], [1]],
    ],
)
def test_bad_moves_are_refused_in_the_cpus_words_before_any_write(lists):
    def refusal(keys, values, *lists):
        function = opsmith.block_copy if len(lists) == 3 else opsmith.copy_blocks
        with pytest.raises(RuntimeError) as error:
            function(*((keys, values) if len(lists) == 3 else ([keys], [values])), *lists)
        return str(error.value), keys.tolist(), values.tolist()

    arguments = [torch.randn(6, 4), torch.randn(6, 4)[:, ::2]]
    arguments += [torch.tensor(each, dtype=torch.int64) for each in lists]
    with gpu.running():
        actual = refusal(*gpu.placed(arguments))
    assert actual == refusal(*arguments)
