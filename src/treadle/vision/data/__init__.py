"""Finds labelled images, and turns them into augmented uint8 micro-batches. Only `loading` imports torch."""

__all__ = [
    "cache",
    "catalog",
    "copies",
    "dataset",
    "formats",
    "groups",
    "in_memory",
    "lists",
    "loading",
    "names",
    "reading",
    "similarity",
    "sources",
    "splits",
]
