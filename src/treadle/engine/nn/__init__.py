"""The front end for `torch.nn.Module`: runs a module as a `Program`, whole or split into stages."""

from treadle.engine.nn.program import ModuleProgram, call, program_for
