"""PyTorch's path to the embeddings."""

from .linear import Embedding, EmbeddingBag

__all__ = ["Embedding", "EmbeddingBag"]
