"""The one training loop, and its parts. docs/architecture.md walks through them."""
