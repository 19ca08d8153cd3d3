"""Every layer that we have, on the samples of PyTorch's `module_db`: values, gradients and state."""

import pytest
import torch
from mirror import assert_same, ours, results_and_gradients
from torch.testing._internal.common_modules import module_db

import compiled_grad as cg

ENTRIES = {
    entry.module_cls.__name__: entry for entry in module_db if hasattr(cg.nn, entry.module_cls.__name__)
}
del ENTRIES["CTCLoss"]  # PyTorch's gradient is right only behind a `log_softmax`: see test_layers.py
MOST_SAMPLES = 40  # for each entry and mode

pytestmark = pytest.mark.filterwarnings("ignore")


def build(library, name, sample):
    args, keywords = sample.constructor_input.args, sample.constructor_input.kwargs
    args, keywords = ours((args, keywords)) if library is cg else (args, keywords)
    if name == "TransformerEncoder":  # its samples hold a layer of PyTorch's
        args = (copy_of_layer(library, args[0]), *args[1:])
    return getattr(library.nn, name)(*args, **keywords).double()


def copy_of_layer(library, layer):
    sizes = layer.linear1.in_features, layer.self_attn.num_heads, layer.linear1.out_features
    options = {"batch_first": layer.self_attn.batch_first, "norm_first": layer.norm_first}
    return library.nn.TransformerEncoderLayer(*sizes, bias=layer.linear1.bias is not None, **options)


def without_dropout(module):
    for part in module.modules():
        for name in ("p", "dropout") if "Pool" not in type(part).__name__ else ():
            if isinstance(getattr(part, name, None), float):
                setattr(part, name, 0.0)


def cases(name, training):
    torch.manual_seed(0)
    entry = ENTRIES[name]
    samples = entry.module_inputs_func(entry, "cpu", torch.float64, requires_grad=True, training=training)
    for sample in samples[:: len(samples) // MOST_SAMPLES + 1]:
        mine, theirs = (build(library, name, sample).train(training) for library in (cg, torch))
        if name.startswith("Lazy"):
            theirs.initialize_parameters(*sample.forward_input.args)
        if name.startswith("LPPool"):  # a root of a negative sum is NaN, and zero times that differs
            sample.forward_input.args[0].data.abs_()
        assert list(mine.state_dict()) == list(theirs.state_dict())
        mine.load_state_dict(theirs.state_dict())
        without_dropout(mine)
        without_dropout(theirs)
        yield mine, theirs, (sample.forward_input.args, sample.forward_input.kwargs)


@pytest.mark.slow("^Transformer(Encoder)?]")
@pytest.mark.parametrize("name", ENTRIES)
def test_uncompiled(name):
    for training in (True, False) if "Norm" in name else (True,):
        for mine, theirs, inputs in cases(name, training):
            expected = results_and_gradients(torch, theirs, *inputs)
            assert_same(results_and_gradients(cg, mine, *ours(inputs)), expected, 1e-7)
            assert_same(dict(mine.state_dict()), dict(theirs.state_dict()))


@pytest.mark.parametrize(
    "names",
    [
        "Conv1d ConvTranspose2d MaxPool2d AvgPool3d AdaptiveMaxPool2d AdaptiveAvgPool2d ReflectionPad2d",
        "BatchNorm2d InstanceNorm1d GroupNorm RMSNorm PReLU Mish BCELoss CrossEntropyLoss Embedding",
        "LSTM GRU TransformerDecoderLayer",
    ],
)
def test_compiled(names):
    chosen = [next(cases(name, True)) for name in names.split()]
    modules = [mine for mine, _, _ in chosen]

    @cg.compile
    def run_all(inputs):
        return [results_and_gradients(cg, module, *given) for module, given in zip(modules, inputs)]

    for got, (mine, theirs, inputs) in zip(run_all([ours(inputs) for _, _, inputs in chosen]), chosen):
        assert_same(got, results_and_gradients(torch, theirs, *inputs), 1e-7)
        assert_same(dict(mine.state_dict()), dict(theirs.state_dict()))


def test_most_of_the_database_is_covered():
    assert len(ENTRIES) >= 110
