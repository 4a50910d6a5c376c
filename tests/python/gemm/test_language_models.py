import pytest
import torch
import transformers

import opsmith
import quantize_llm

SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.1,
}


@pytest.mark.parametrize(("kind", "layers"), [("gpt2", 9), ("llama", 15)])
def test_the_example_keeps_a_models_perplexity_and_shrinks_it(kind, layers):
    config = transformers.AutoConfig.for_model(kind, **SIZES)
    stock = transformers.AutoModelForCausalLM.from_config(config).eval()
    tokens = torch.randint(96, (100,))
    expected = quantize_llm.measure(stock, stock, tokens, 2)
    for name, tolerance in [("float32", 1e-5), ("int8+qd8", 0.01), ("int4", 0.1)]:
        model = quantize_llm.quantized(stock, name)
        assert sum(isinstance(m, opsmith.nn.QuantizedLinear) for m in model.modules()) == layers
        result = quantize_llm.measure(model, stock, tokens, 2)
        assert result.perplexity == pytest.approx(expected.perplexity, rel=tolerance)
        assert result.divergence < tolerance
    assert result.megabytes < 0.6 * expected.megabytes
