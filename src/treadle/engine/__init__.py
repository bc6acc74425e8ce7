"""The training loop, for every front end. docs/architecture.md walks through it.

Front ends import the modules in this folder, and the names that each subpackage lists in `__all__`. Nothing is imported
here, so that `plan` and `layout` can check a user's input without loading torch.
"""
