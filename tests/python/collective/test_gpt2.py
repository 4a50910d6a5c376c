import pytest
import torch

from support.ranks import on_threads

transformers = pytest.importorskip("transformers")
example = pytest.importorskip("tensor_parallel_gpt2")


@pytest.mark.parametrize(("size", "beams"), [(1, 1), (2, 4)])
def test_beam_search_gives_the_text_of_transformers(size, beams):
    config = transformers.GPT2Config(
        vocab_size=101,
        n_embd=64,
        n_layer=2,
        n_head=4,
        initializer_range=0.2,
        bos_token_id=0,
        eos_token_id=0,
    )
    stock = transformers.GPT2LMHeadModel(config).eval()
    for name, parameter in stock.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    job = (torch.randint(1, 101, (13,)), 40, beams, 0)
    texts = on_threads(size, lambda c: example.Model(stock, c, "float32").generate(*job).tolist())
    assert texts == [example.stock_text(stock, *job).tolist()] * size
    assert len(set(texts[0][13:])) > 5
