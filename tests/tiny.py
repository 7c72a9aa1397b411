"""Tiny random chat models that need no download. The notebooks use them too, so they live in the package."""

from afrislm.translate.untrained import build_tiny_tokenizer, sample_pairs, save_tiny_llama, save_tiny_qwen

__all__ = ["SMOLLM2", "build_tiny_tokenizer", "sample_pairs", "save_tiny_llama", "save_tiny_qwen"]

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"  # for the integration tests
