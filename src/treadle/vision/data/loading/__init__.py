"""Decodes, crops and augments images, and batches them as uint8."""
