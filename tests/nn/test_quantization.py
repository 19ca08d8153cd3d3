"""A quantized model computes what PyTorch does with the rounded weights, and never stores those."""

import copy

import numpy as np
import pytest
import torch
from modes import array

import compiled_grad as cg
from compiled_grad import nn
from compiled_grad.passes.emit.cpu import with_kernels
from compiled_grad.passes.pipeline import lower
from compiled_grad.passes.target import AVX2, GPU

F, CPU = nn.functional, with_kernels(AVX2)
both_widths = pytest.mark.parametrize("bits", [8, 4])


@pytest.fixture(autouse=True)
def seed():
    cg.manual_seed(0)
    torch.manual_seed(0)


def largest_temporary(function, *args, machine=CPU):
    kernels = lower(cg.trace(function, *args), machine)
    return max(node.type.nbytes for node in kernels.all_nodes() if node.op == "empty")


def assert_near(ours, theirs, tolerance=2e-5):
    np.testing.assert_allclose(array(ours), theirs, tolerance, tolerance)


def test_codes_and_scales_by_hand():
    layer = nn.Linear(34, 1, bias=False)
    layer.weight.data = cg.tensor([[4, -1.1, *[0] * 14, 2.6, -4, *[0] * 14, -0.5, 0.2]])
    assert cg.quantize(layer, bits=4) is layer
    assert layer.weight_scales.tolist() == [[-0.5, 0.0625]]
    assert layer.weight_codes[0, :2].tolist() == [-5 * 16 + 8, 7 * 16 + 2]
    assert layer.weight.tolist() == [[4, -1, *[0] * 14, 2.5, -3.5, *[0] * 14, -0.5, 0.1875]]
    assert list(layer.state_dict()) == ["weight_codes", "weight_scales", "weight_columns"]


@both_widths
def test_a_weight_moves_by_at_most_a_step_of_its_group(bits):
    layer = nn.Linear(96, 50)
    layer.weight.data *= cg.tensor([1, 0, 1e-3]).repeat_interleave(32)
    before = array(layer.weight.clone()).reshape(-1, 32)
    errors = abs(array(cg.quantize(layer, bits).weight).reshape(-1, 32) - before)
    steps = abs(before).max(1, keepdims=True) / 2 ** (bits - 1)
    assert (errors <= steps * 1.001).all()
    assert (errors > steps / 2).mean() < 0.05


@pytest.mark.parametrize("size", [1e-4, 1e-5, 1e-6])
def test_a_subnormal_scale_clips_no_weight(size):
    layer = nn.Linear(64, 20).half()
    layer.weight.data = (cg.rand(20, 64) * size).half()
    before = array(layer.weight.double())
    errors = abs(array(cg.quantize(layer).double().weight) - before)
    assert errors.max() <= (size / 128 + 2**-24) / 2


def both_ways(layer, x, g):
    y = layer(x)
    return y, cg.autograd.grad(y, x, g)[0]


def assert_products(run, layer, cases):
    weight, bias = array(layer.weight).astype(np.float64), array(layer.bias)
    for (x, g), (y, of_x) in zip(cases, run(cases), strict=True):
        assert_near(y, array(x) @ weight.T + bias)
        assert_near(of_x, array(g) @ weight)


def cases_for(layer, *batches):
    return [
        (cg.randn(*n, layer.in_features, requires_grad=True), cg.randn(*n, layer.out_features))
        for n in batches
    ]


@both_widths
def test_products_and_their_gradients(bits, target):
    layer = cg.quantize(nn.Linear(150, 203), bits)
    cases = cases_for(layer, (), (5,), (2, 71)) if target == "cpu" else cases_for(layer, (bits // 4,))

    def run(cases):
        return [both_ways(layer, *case) for case in cases]

    assert_products(run, layer, cases)
    assert_products(cg.compile(run, target=target), layer, cases)


def test_a_dynamic_number_of_rows():
    layer = cg.quantize(nn.Linear(96, 70), 4)
    run = cg.compile(lambda x, g: both_ways(layer, x, g), dynamic={"x": {0: "rows"}, "g": {0: "rows"}})
    assert_products(lambda cases: [run(*x) for x in cases], layer, cases_for(layer, (20,), (2,), (135,)))


def test_an_exported_module_takes_one_dynamic_row(tmp_path):
    layer, path = cg.quantize(nn.Linear(40, 9)), tmp_path / "layer.vmfb"
    cg.export(path, {"run": (layer, (cg.randn(3, 40),))}, cpu="host", dynamic={"input": {0: "rows"}})
    x = cg.randn(1, 40).numpy()
    assert_near(cg.load_module(path).run(x), x @ array(layer.weight).T + array(layer.bias))


def test_transforms_and_second_derivatives():
    layer, x = cg.quantize(nn.Linear(40, 9)), cg.randn(3, 40)
    weight, bias = (torch.tensor(array(y)) for y in (layer.weight, layer.bias))
    expected = torch.func.vmap(torch.func.hessian(lambda x: (weight @ x + bias).sin().sum()))(
        torch.tensor(array(x))
    )
    assert_near(cg.func.vmap(cg.func.hessian(lambda x: layer(x).sin().sum()))(x), expected)


@pytest.mark.parametrize("dtype", [cg.bfloat16, cg.float64])
def test_other_dtypes(dtype):
    layer, x = cg.quantize(nn.Linear(64, 20, bias=False)).to(dtype), cg.randn(3, 64).to(dtype)
    found, expected = cg.compile(layer)(x), array(x.double()) @ array(layer.weight.double()).T
    assert found.dtype is dtype
    assert_near(found.double(), expected, 1e-2 if dtype is cg.bfloat16 else 1e-12)


class Tied(nn.Module):
    """Reads its matrices in each way that finds the codes."""

    def __init__(self, width=512):
        self.embed, self.head = nn.Embedding(width, width), nn.Linear(width, width)
        self.head.weight, self.attention = self.embed.weight, nn.MultiheadAttention(width, 2)

    def forward(self, tokens):
        x = self.embed(tokens)
        x = self.attention(x, x.sin(), x.cos())[0] @ self.head.weight
        return self.head(cg.addmm(x, x, self.embed.weight).tanh() @ self.embed.weight.T)


@both_widths
def test_no_matrix_is_stored_in_floats(bits):
    model, tokens = cg.quantize(Tied(), bits), cg.tensor([1, 2, 3])

    def train(tokens):
        with cg.autocast("cpu"):
            model(tokens).float().square().sum().backward()

    def generate(token):
        return cg.fori_loop(0, 5, lambda _, token: model(token).argmax(-1), token)

    assert model.head.weight_codes is model.embed.weight_codes
    assert all(x.ndim == 1 for x in model.parameters())
    assert largest_temporary(train, tokens) < 1 << 15
    assert largest_temporary(generate, tokens[:1]) < 1 << 15
    assert largest_temporary(model, tokens[:1], machine=GPU) < 1 << 15


def test_a_matrix_stays_tied_under_any_name():
    layer, other = nn.Linear(40, 8, bias=False), nn.Linear(40, 8)
    model = nn.ModuleDict({"layer": layer, "other": other})
    other.table = layer.weight
    cg.quantize(model, 4)
    assert other.table_codes is layer.weight_codes and [x.ndim for x in model.parameters()] == [1]
    x = cg.randn(3, 40)
    assert_near(cg.compile(lambda x: x @ other.table.T)(x), array(x) @ array(layer.weight).T)


@pytest.mark.parametrize("imports", [False, True])
def test_a_matrix_stays_in_floats_if_one_of_its_holders_needs_that(imports):
    N = torch.nn if imports else nn
    layers, clipped = [N.Linear(4, 4) for _ in range(3)], N.Embedding(4, 4, max_norm=1)
    clipped.weight = layers[0].weight
    model = N.ModuleList([*layers, clipped, N.ParameterList([layers[1].weight])])
    model = cg.quantize(cg.from_torch(model) if imports else model)
    assert model[0].weight is model[3].weight and model[1].weight is model[4][0]
    assert [name for name in model.state_dict() if name.endswith("codes")] == ["2.weight_codes"]


@pytest.mark.slow
def test_any_view_or_op_sees_the_same_weights():
    model, tokens = Tied(40), cg.tensor([1, 2, 3])
    small = cg.quantize(copy.deepcopy(model), 4)
    for name in ("embed.weight", "attention.in_proj_weight", "attention.out_proj.weight"):
        path, _, last = name.rpartition(".")
        model.get_parameter(name).data = getattr(small.get_submodule(path), last).clone()

    def run(model):
        w, x = model.head.weight, cg.ones(2, 40)
        products = x @ w[3:20].T, x @ w[::2].T, x[:, 1:] @ w[:, 1:].T, x @ w.view(-1)[5:85].view(2, 40).T
        return model(tokens), w, w[tokens], F.embedding(tokens, w.T), *products

    for found in (run(small), cg.compile(run)(small)):
        for ours, wanted in zip(found, run(model)):
            assert_near(ours, array(wanted), 1e-3)


def test_files_are_small_and_a_compiled_function_sees_what_is_loaded(tmp_path):
    source, layer = (cg.quantize(nn.Linear(512, 512), 4) for _ in range(2))
    run, x = cg.compile(layer), cg.randn(1, 512)
    run(x)
    cg.save(source.state_dict(), tmp_path / "weights")
    layer.load_state_dict(cg.load(tmp_path / "weights"))
    cg.export(tmp_path / "module.vmfb", {"run": (layer, (x,))}, cpu="host")
    expected = array(x) @ array(source.weight).T + array(source.bias)
    assert_near(run(x), expected)
    assert_near(cg.tensor(cg.load_module(tmp_path / "module.vmfb").run(x.numpy())), expected)
    assert all(file.stat().st_size < 512 * 512 * 4 / 4 for file in tmp_path.iterdir())


def test_a_function_that_was_compiled_before_uses_the_codes():
    layer, x = nn.Linear(32, 4), cg.ones(32)
    run = cg.compile(lambda x: layer(x))
    before = array(run(x))
    cg.quantize(layer, 4)
    assert_near(run(x), array(layer.weight).sum(1) + array(layer.bias))
    assert abs(array(run(x)) - before).max() > 1e-3


def test_an_imported_model():
    original = torch.nn.Sequential(
        torch.nn.Embedding(9, 512), torch.nn.TransformerEncoderLayer(512, 2, 512, 0.0)
    )
    model, tokens = cg.quantize(cg.from_torch(original)), cg.tensor([1, 2, 3])
    assert largest_temporary(model, tokens) < 1 << 15
    assert_near(model(tokens), array(model.to_torch()(torch.tensor([1, 2, 3]))))
    assert all(x.ndim == 1 for x in model.parameters())


@pytest.mark.slow
def test_adapters_train_over_an_imported_base():
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 2}
    base = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=50, tie_word_embeddings=True, **sizes)
    )
    original = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    model, tokens = cg.quantize(cg.from_torch(original), 4), torch.randint(50, (2, 9))
    assert all("lora" in name or "norm" in name for name, _ in model.named_parameters())

    def step(tokens):
        model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()

    cg.compile(step)(cg.tensor(tokens.numpy()))
    assert model.to_torch() is original
    assert base.lm_head.weight is base.model.embed_tokens.weight
    assert len(base.lm_head.weight[0, :32].unique()) <= 16
    assert "weight" not in vars(model.base_model.model.lm_head)
    original(input_ids=tokens, labels=tokens).loss.backward()
    trained = {name: x.grad for name, x in original.named_parameters() if x.requires_grad}
    assert len(trained) == 4
    for name, gradient in trained.items():
        assert_near(model.get_parameter(name).grad, gradient)


@pytest.mark.parametrize(
    "change",
    [
        lambda w: w.zero_(),
        lambda w: w.data[0].add_(1),
        lambda w: setattr(w, "data", w.clone()),
        lambda w: w.requires_grad_(),
        lambda w: cg.compile(lambda w: w.zero_())(w),
    ],
)
def test_a_change_to_a_quantized_weight_is_refused(change):
    with pytest.raises(RuntimeError, match="quantized weight cannot be changed"):
        change(cg.quantize(nn.Linear(4, 4)).weight)


def test_an_array_of_a_quantized_weight_is_read_only():
    weight = cg.quantize(nn.Linear(4, 4)).weight
    with pytest.raises(ValueError, match="read-only"):
        weight.numpy()[0] = 0
    np.testing.assert_array_equal(np.from_dlpack(weight), weight.clone().numpy())
    np.testing.assert_array_equal(torch.from_dlpack(weight), weight.clone().numpy())


def test_a_refusal_leaves_the_model_as_it_was():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    with pytest.raises(ValueError, match="bits must be one of 8, 4"):
        cg.quantize(model, 3)
    model[1].weight.data[0, 0] = cg.inf
    with pytest.raises(ValueError, match=r"`1\.weight` cannot be quantized"):
        cg.quantize(model)
    assert len(list(model.parameters())) == 4
    with pytest.raises(ValueError, match="no matrix"):
        cg.quantize(cg.quantize(model[0]))
    with pytest.raises(TypeError, match="from_torch"):
        cg.quantize(torch.nn.Linear(4, 4))


def test_a_checkpoint_of_another_width_is_refused_though_its_groups_fit():
    wide, narrow = (cg.quantize(nn.Linear(columns, 2)) for columns in (60, 40))
    with pytest.raises(RuntimeError, match="weight_columns"):
        narrow.load_state_dict(wide.state_dict())


def test_a_quantized_weight_can_be_replaced_or_deleted():
    replaced, deleted = (cg.quantize(nn.Linear(2, 1, bias=False)) for _ in range(2))
    replaced.weight = nn.Parameter(cg.tensor([[2.0, 3.0]]))
    del deleted.weight
    assert list(replaced.state_dict()) == ["weight"] and replaced(cg.ones(2)).item() == 5
    assert not deleted.state_dict() and not hasattr(deleted, "weight")
