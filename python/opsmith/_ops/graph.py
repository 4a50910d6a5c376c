"""Running a program, under the contract of every operator."""

from opsmith import _contract
from opsmith._ops.library import direct, library, ops

_contract.enforce(library, ops._run_program.default, differentiable=True)

run_program = direct(ops._run_program.default)
