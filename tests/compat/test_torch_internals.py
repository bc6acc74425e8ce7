"""One test for each private part of torch that `compat/torch_internals.py` relies on."""

import torch


def test_get_sequence_nr_separates_earlier_autograd_nodes_from_later_ones():
    weight = torch.ones((), requires_grad=True)
    earlier = weight * 2
    start = torch._C._autograd._get_sequence_nr()
    later = earlier * 2
    assert earlier.grad_fn._sequence_nr() < start <= later.grad_fn._sequence_nr()


def test_node_sequence_nr_rises_with_each_operation_and_is_highest_for_leaves():
    first = torch.ones((), requires_grad=True) * 2
    second = first * 2
    accumulate_grad, _ = first.grad_fn.next_functions[0]
    assert first.grad_fn._sequence_nr() < second.grad_fn._sequence_nr() < accumulate_grad._sequence_nr()


def test_tensor_base_is_the_parameter_behind_a_view():
    weight = torch.nn.Parameter(torch.ones(2, 2))
    assert weight.T[0]._base is weight
    assert weight._base is None
    assert (weight * 2)._base is None


def test_tensor_version_rises_with_an_assignment_of_the_same_value():
    weight = torch.zeros(1)
    before = weight._version
    weight.copy_(torch.zeros(1))
    assert weight._version > before
