"""Decodes, crops and augments images, and batches them as uint8."""

__all__ = ["augment", "augment_pillow", "augment_torch", "decode", "decode_pool", "loader", "reader", "white_level"]
