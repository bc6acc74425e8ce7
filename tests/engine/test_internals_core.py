"""Each test is named after the private part of torch that it checks, so that an upgrade says which one has changed."""

import torch

from treadle.engine.core import KeyedRNG, make_key, torch_internals


def test_get_current_dispatch_mode_stack_also_holds_in_a_backward_pass():
    x, seen = torch.ones(1, requires_grad=True), []
    x.register_hook(lambda _: seen.extend(torch_internals.active_dispatch_modes()))
    with KeyedRNG(make_key(0)) as rng:
        x.sum().backward()
    assert seen == [rng]
    assert not torch_internals.active_dispatch_modes()


def test_backward_hooks_and_post_accumulate_grad_hooks_are_the_tables_that_autograd_reads():
    weight, calls = torch.ones(1, requires_grad=True), []
    assert not torch_internals.has_grad_hooks(weight)
    weight.register_post_accumulate_grad_hook(lambda _: calls.append("after"))
    assert torch_internals.has_grad_hooks(weight)
    weight.register_hook(lambda _: calls.append("before"))
    with torch_internals.suspended_grad_hooks([weight]):
        weight.sum().backward()
    weight.sum().backward()
    assert calls == ["before", "after"]


def test_base_is_the_tensor_behind_any_chain_of_views():
    x = torch.ones(2, 2)
    assert torch_internals.base_of(x[0].view(1, 2)) is torch_internals.base_of(x) is x


def test_are_functorch_transforms_active():
    seen = []
    torch.vmap(lambda x: seen.append(torch_internals.in_function_transform()) or x)(torch.ones(1))
    assert [*seen, torch_internals.in_function_transform()] == [True, False]


def test_disable_current_modes_and_disable_torch_function():
    class Refusing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, *_):
            raise AssertionError("the mode is active")

    with torch.inference_mode(), KeyedRNG(make_key(0)), Refusing(), torch_internals.outside_modes():
        modes, is_inference = torch_internals.active_dispatch_modes(), torch.ones(1).is_inference()
    assert (modes, is_inference) == ([], False)
