"""`Module` and the containers, by running the same lines in both libraries."""

import copy
import pickle
from collections import OrderedDict

import pytest
import torch
from interpreted import interpreted
from mirror import assert_same, twins

import compiled_grad as cg
from compiled_grad import nn


def tangle(library):
    """With a tied parameter, a shared layer, placeholders and each kind of buffer."""
    nn, model = library.nn, library.nn.Module()
    model.late = None
    model.register_buffer("kept", library.ones(2))
    model.register_buffer("absent", None)
    model.register_parameter("optional", None)
    model.scratch = nn.Buffer(library.zeros(1), persistent=False)
    model.plain, model.scale = library.ones(1), nn.Parameter(library.ones(1))
    model.embed, shared = nn.Embedding(3, 2), nn.Linear(2, 3)
    shared.weight = model.embed.weight
    model.blocks = nn.ModuleDict({"a": shared, "b": nn.Sequential(nn.BatchNorm1d(3), shared)})
    model.extras = nn.ParameterList([library.ones(1), nn.Parameter(library.ones(2))])
    model.late = nn.PReLU()
    model.kept = library.zeros(2)
    return model


def names(named):
    return [name for name, _ in named]


@pytest.mark.parametrize(
    "listing",
    [
        lambda m: m.state_dict().items(),
        lambda m: m.named_parameters(),
        lambda m: m.named_parameters("top", remove_duplicate=False),
        lambda m: m.named_parameters(recurse=False),
        lambda m: m.named_buffers(),
        lambda m: m.named_children(),
        lambda m: m.named_modules(),
        lambda m: m.get_submodule("blocks.b.1").named_parameters(),
    ],
)
def test_names_and_their_order(listing):
    assert names(listing(tangle(cg))) == names(listing(tangle(torch)))


@pytest.mark.parametrize("change", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), nn.Module.double])
def test_ties_survive(change):
    model = tangle(cg)
    before = names(model.named_parameters()), list(model.state_dict())
    model = change(model)
    assert model.embed.weight is model.blocks["a"].weight and model.embed.weight.requires_grad
    assert (names(model.named_parameters()), list(model.state_dict())) == before


def test_conversion_keeps_objects_gradients_and_integers():
    model = nn.BatchNorm1d(2)
    weight = model.weight
    weight.sum().backward()
    model.to("cpu", cg.float64)
    assert model.weight is weight and weight.is_leaf and weight.grad.dtype is cg.float64
    assert (model.running_var.dtype, model.num_batches_tracked.dtype) == (cg.float64, cg.int64)
    with pytest.raises(TypeError, match="floating-point"):
        model.to(cg.int32)


def test_channels_last_reaches_only_the_weights_that_have_channels():
    def strides(library):
        model = library.nn.Conv2d(2, 3, 4).to(memory_format=library.channels_last)
        return [parameter.stride() for parameter in model.parameters()]

    assert strides(cg) == strides(torch)


def test_hooks_and_overrides_of_saving_and_loading():
    def run(T):
        class Renamed(T.nn.Linear):
            _version, note = 2, "old"

            def get_extra_state(self):
                return self.note

            def set_extra_state(self, state):
                self.note = state

            def _load_from_state_dict(self, state, prefix, metadata, *rest):
                state[f"{prefix}weight"] = state.pop(f"{prefix}w")
                super()._load_from_state_dict(state, prefix, metadata, *rest)
                self.weight.data *= metadata["version"]

        def rename(module, state, prefix, metadata):
            state[f"{prefix}w"] = state.pop(f"{prefix}weight")

        model, seen = T.nn.Sequential(layer := Renamed(1, 1)), []
        layer.register_state_dict_pre_hook(lambda module, *args: T.nn.init.ones_(module.weight))
        layer.register_state_dict_post_hook(rename)
        layer.register_load_state_dict_pre_hook(lambda module, state, *rest: seen.append(list(state)))
        model.register_load_state_dict_post_hook(lambda module, keys: keys.missing_keys.remove("0.bias"))
        state, layer.note = copy.deepcopy(model.state_dict()), "new"
        del state["0.bias"]
        return list(state), tuple(model.load_state_dict(state)), seen, layer.note, layer.weight

    assert_same(run(cg), run(torch))


@pytest.mark.parametrize(
    "edit",
    [
        "m._modules['0'] = T.nn.ReLU()",
        "m._modules['last'] = m._modules.pop('0')",
        "m._modules = OrderedDict(reversed(list(m._modules.items())))",
        "m[1]._parameters['weight'] = m[1].weight * 2",
        "m[1]._parameters.update(bias=None)",
        "m[1]._buffers['running_var'] = T.ones(2) * 4",
        "m[0]._forward_hooks.clear()",
        "m[0]._forward_hooks = OrderedDict()",
        "m.set_submodule('0', T.nn.ReLU())",
        "m._apply(lambda x: x * 2)",
    ],
)
def test_edits_through_pytorchs_dicts_reach_a_compiled_call(edit):
    def run(T, compile):
        m, x = T.nn.Sequential(T.nn.Tanh(), T.nn.BatchNorm1d(2)).eval(), T.tensor([[-1.0, 2.0]])
        m[0].register_forward_hook(lambda module, args, out: out + 1)
        m[1].bias.data += 1
        call = compile(m)
        before = call(x)
        exec(edit, {"m": m, "T": T, "OrderedDict": OrderedDict})
        return before, call(x), names(m.named_parameters()), list(m.state_dict())

    with interpreted(passes=False):
        assert_same(run(cg, cg.compile), run(torch, lambda m: m), 1e-6)


def test_subclasses_of_parameter():
    class ByNew(nn.Parameter):
        def __new__(cls, gain, data):
            self = super().__new__(cls, data, requires_grad=False)
            self.gain = gain
            return self

    class ByInit(nn.Parameter):
        def __init__(self, size, gain):
            super().__init__(cg.ones(size))
            self.gain = gain

    class Made(nn.Parameter):
        gain = 5

        def __new__(cls, data):
            return cg.Tensor._make_subclass(cls, data, True)

    class Tagged(nn.Parameter):
        def __init__(self, data):
            self.gain = 4

    model = nn.ParameterList([ByNew(2, cg.ones(1)), ByInit(1, 3), Tagged(cg.ones(1)), Made(cg.ones(1))])
    found = [(type(x), x.requires_grad, (x * x.gain).item()) for x in copy.deepcopy(model).parameters()]
    assert found == [(ByNew, False, 2), (ByInit, True, 3), (Tagged, True, 4), (Made, True, 5)]
    for base in (nn.Parameter, cg.Tensor):
        with pytest.raises(NotImplementedError, match="__torch_function__"):
            type("Intercepting", (base,), {"__torch_function__": None})


def test_a_module_compiled_in_place():
    class Telling(nn.Module):
        def forward(self):
            return cg.tensor(cg.compiler.is_compiling())

    (model := Telling()).compile()
    assert model() and not copy.deepcopy(model)()


def test_a_hook_that_is_always_called():
    model, seen = nn.Linear(1, 1), []
    for always in (False, True):
        model.register_forward_hook(lambda *args, x=always: seen.append((x, args[2])), always_call=always)
    with pytest.raises(RuntimeError):
        model(cg.ones(2))
    assert seen == [(True, None)]


def test_a_failed_load_lists_every_mismatch_and_changes_nothing():
    model = tangle(cg)
    before = copy.deepcopy(model.state_dict())
    state = {name: x + 1 for name, x in before.items() if name != "scale"}
    state |= {"stray": cg.ones(1), "kept": cg.ones(3), "late.weight": cg.ones(1, 1)}
    with pytest.raises(RuntimeError) as error:
        model.load_state_dict(state)
    for fault in (
        "Missing key: scale",
        "Unexpected key: stray",
        "kept: (3,) is given, and (2,)",
        "late.weight",
    ):
        assert fault in str(error.value)
    assert_same(dict(model.state_dict()), dict(before), 0)
    del state["kept"], state["late.weight"]
    assert model.load_state_dict(state, strict=False) == (["scale", "kept", "late.weight"], ["stray"])
    assert model.extras[1].tolist() == [2, 2]


def test_loading_a_modules_own_tensors_under_swapped_names():
    model = nn.LayerNorm(2)
    model.load_state_dict({"weight": model.bias, "bias": model.weight})
    assert (model.weight.tolist(), model.bias.tolist()) == ([0, 0], [1, 1])


def test_a_plain_tensor_cannot_replace_a_parameter():
    model = nn.Linear(1, 1)
    with pytest.raises(TypeError, match=r"nn\.Parameter"):
        model.weight = model.weight * 2


def test_list_edits():
    def edited(nn):
        layers = nn.Sequential(OrderedDict(first=nn.ReLU(), second=nn.Tanh(), third=nn.ELU()))
        found = [names(layers[1:].named_children())]
        layers = nn.ModuleList(layers)
        layers += [nn.SiLU(), nn.Mish()]
        layers.insert(1, nn.GELU())
        layers[-1] = nn.SELU()
        del layers[2]
        found.append(type(layers.pop(0)).__name__)
        return found + [(name, type(x).__name__) for name, x in (layers + layers[:1]).named_children()]

    assert edited(cg.nn) == edited(torch.nn)


def test_repr():
    def model(nn):
        return nn.Sequential(
            nn.Linear(2, 3, bias=False), nn.Sequential(nn.Dropout(0.1), nn.Tanh()), nn.Flatten()
        )

    assert repr(model(cg.nn)) == repr(model(torch.nn))


@pytest.mark.parametrize("wrap", [lambda step: step, cg.compile], ids=["uncompiled", "compiled"])
def test_hooks(wrap):
    def hooked(library, model, wrap):
        first, last, seen = model[0], model[1], []
        first.register_forward_pre_hook(lambda module, args: args[0] + 1)
        first.register_forward_hook(lambda module, args, keywords, out: out * 2, with_kwargs=True)
        handle = first.register_forward_hook(lambda module, args, out: out.sin(), prepend=True)
        first.register_full_backward_hook(lambda module, grad_in, grad_out: seen.append((grad_in, grad_out)))
        last.register_full_backward_hook(lambda module, grad_in, grad_out: (grad_in[0] + grad_out[0],))
        last.register_full_backward_pre_hook(lambda module, grad_out: (grad_out[0] * 3,))

        @wrap
        def step(x):
            model.zero_grad()
            model(x).square().sum().backward()
            return seen.pop(), first.weight.grad

        before = step(library.ones(2).double())
        handle.remove()
        return before, step(library.ones(2).double())

    mine, theirs = twins(lambda library: library.nn.Sequential(library.nn.Linear(2, 2), library.nn.Tanh()))
    with pytest.warns(UserWarning, match="no inputs require"):
        expected = hooked(torch, theirs, lambda step: step)
    assert_same(hooked(cg, mine, wrap), expected)


def test_a_compiled_module_sees_changed_options_modes_and_layers():
    class Leaky(nn.LeakyReLU):
        pass

    model = nn.Sequential(Leaky(0.5), nn.Dropout(1.0)).eval()
    run, x = cg.compile(model), cg.tensor(-8.0)
    assert run(x) == -4
    model[0].negative_slope = 0.25
    assert run(x) == -2
    model.append(nn.Hardtanh())
    assert run(x) == -1
    model.train()
    assert run(x) == 0


@pytest.mark.parametrize("compiled", [False, True])
def test_weights_that_are_computed_before_each_call(compiled):
    def network(T):
        utils = T.nn.utils
        return T.nn.Sequential(
            utils.weight_norm(T.nn.Conv1d(2, 3, 2)), utils.spectral_norm(T.nn.ConvTranspose1d(3, 2, 2))
        )

    def train(T, model, wrap):
        optimizer = T.optim.SGD(model.parameters(), 0.1)

        @wrap
        def step(x):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        for _ in range(3):
            step(T.arange(8).double().sin().view(1, 2, 4))
        trained = copy.deepcopy(dict(model.state_dict()))
        T.nn.utils.remove_weight_norm(model[0]), T.nn.utils.remove_spectral_norm(model[1])
        return trained, list(model.state_dict()), dict(model.state_dict())

    mine, theirs = twins(network)
    got = train(cg, mine, lambda step: cg.compile(step, disable=not compiled))
    assert_same(got, train(torch, theirs, lambda step: step))


def test_common_layers_print_as_pytorchs_do():
    def layers(nn):
        images = nn.Conv2d(1, 2, 3, padding=1, bias=False), nn.BatchNorm2d(2), nn.ReLU(True), nn.MaxPool2d(2)
        words = nn.Embedding(3, 2, 0), nn.LayerNorm(2), nn.LSTM(2, 3, 2, batch_first=True), nn.GELU()
        others = nn.ReLU(), nn.ReLU(), nn.Dropout(), nn.Flatten(), nn.Softmax(1), nn.CrossEntropyLoss()
        return nn.ModuleList([*images, *words, *others])

    assert repr(layers(cg.nn)) == repr(layers(torch.nn))


def test_a_refused_insertion_leaves_the_list_whole():
    first, second = cg.nn.ReLU(), cg.nn.Tanh()
    layers = cg.nn.ModuleList([first])
    with pytest.raises(TypeError):
        layers.insert(0, cg.nn.Tanh)
    assert list(layers.insert(-1, second)) == [second, first]


def test_a_truncation_too_far_out_to_be_sampled_is_refused():
    assert 6.1 < cg.nn.init.trunc_normal_(cg.empty(500), a=6, b=7).mean() < 6.2  # about 6 + 1 / 6
    with pytest.raises(NotImplementedError, match="deviations"):
        cg.nn.init.trunc_normal_(cg.empty(3), a=10, b=11)
