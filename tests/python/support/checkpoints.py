"""Tiny language models, and their checkpoints in each format that `LanguageModel` reads.

Each `save_` function returns a float model that holds exactly the weights that it wrote.
"""

from support.gguf_files import GGUF_TYPES, save_gguf
from support.quantized_folders import save_awq, save_fp8, save_gptq
from support.tiny_models import KINDS, tiny_model

__all__ = ["GGUF_TYPES", "KINDS", "save_awq", "save_fp8", "save_gguf", "save_gptq", "tiny_model"]
