"""The training loop, for every front end. docs/architecture.md walks through it.

Front ends import the modules in this folder, and the names that each subpackage's `__init__` imports. Nothing is
imported here, so that `plan` and `layout` can check a user's input without loading torch.
"""
