"""`autocast` against PyTorch's on the CPU, and on a GPU that both libraries only pretend to have."""

import threading

import pytest
import torch
from mirror import assert_same, ours
from ops.database import ENTRIES, cases
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map_only

import compiled_grad as cg

# With a rule of their own, or made of ops that have one.
OPS = """
addbmm addmm addmv baddbmm bmm cat cdist dot einsum inner linalg.cholesky linalg.inv linalg.matrix_power
linalg.multi_dot linalg.qr linalg.solve linalg.vecdot matmul mm mv nanquantile outer prod quantile softmax sum
tensordot trace
"""
LAYERS = """
adaptive_avg_pool3d adaptive_max_pool3d avg_pool2d avg_pool3d bilinear binary_cross_entropy
binary_cross_entropy_with_logits conv1d conv2d conv3d conv_transpose1d conv_transpose2d cosine_embedding_loss
cross_entropy hinge_embedding_loss huber_loss kl_div l1_loss layer_norm linear margin_ranking_loss mse_loss
multilabel_soft_margin_loss nll_loss pad.circular pad.reflect pad.replicate poisson_nll_loss prelu
scaled_dot_product_attention smooth_l1_loss soft_margin_loss triplet_margin_loss
"""


def dtypes(tensors):
    return [str(x.dtype).rpartition(".")[2] for x in tensors]


@pytest.mark.parametrize("name", OPS.split() + [f"nn.functional.{name}" for name in LAYERS.split()])
def test_each_op_gives_pytorchs_dtype(name):
    compared = 0
    for dtype in (torch.float32, torch.bfloat16, torch.float64):
        for case in cases(ENTRIES[name], dtype, limit=4):
            with torch.no_grad(), torch.autocast("cpu"):
                expected = case.variant != "in place" and case.expected()
            if expected:
                with cg.no_grad(), cg.autocast("cpu"):
                    assert dtypes(case.run(cg, case.inputs(cg))[0]) == dtypes(expected[1]), str(case)
                compared += 1
    assert compared


ON_A_GPU = """
__rpow__ acos addcmul addr asin atan2 cosh cross cumprod cumsum dist erfinv exp expm1 linalg.vector_norm log
log10 log1p log2 log_softmax logsumexp mean nansum norm pow reciprocal renorm rsqrt sinh square std
sum_to_size tan tanh nn.functional.cosine_similarity nn.functional.group_norm
nn.functional.interpolate.area nn.functional.interpolate.bilinear nn.functional.multi_head_attention_forward
nn.functional.normalize nn.functional.rms_norm nn.functional.softplus
"""


@pytest.fixture
def gpu(monkeypatch):
    """Our uncompiled ops run on the host wherever their tensors are, so they need no driver."""
    monkeypatch.setattr("compiled_grad.runtime.device.device", lambda driver: None)
    monkeypatch.setattr("compiled_grad.ir.placement.warn_of_host_copies", lambda device: None)
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: True)


@pytest.mark.filterwarnings("ignore:Using torch.cross")
def test_each_op_gives_pytorchs_dtype_on_a_gpu(gpu):
    layers = [f"nn.functional.{name}" for name in LAYERS.split() if name != "binary_cross_entropy"]
    for name in OPS.split() + ON_A_GPU.split() + layers:
        wide, narrow = (cases(ENTRIES[name], dtype, limit=1)[:1] for dtype in (torch.float32, torch.bfloat16))
        for case in wide + narrow:
            with (
                FakeTensorMode(allow_non_fake_inputs=True),
                torch.no_grad(),
                torch.autocast("cuda", torch.bfloat16),
            ):
                fakes = tree_map_only(
                    torch.Tensor, lambda x: torch.empty_like(x, device="cuda"), case.arguments
                )
                expected = case.run(torch, fakes)[0]
            with cg.no_grad(), cg.autocast("cuda", cg.bfloat16):
                got = case.run(cg, tree_map_only(cg.Tensor, cg.Tensor.cuda, case.inputs(cg)))[0]
            assert dtypes(x for x in got if x is not None) == dtypes(x for x in expected if x is not None), (
                name
            )


def test_each_device_has_its_own_mode(gpu):
    near, far = cg.ones(1, 1), cg.ones(1, 1).cuda()
    with cg.cuda.amp.autocast():
        assert dtypes([near @ near, far @ far, far[0].half().dot(far[0])]) == [
            "float32",
            "float16",
            "float32",
        ]
        with cg.autocast("cpu"):
            assert dtypes([near @ near, far @ far]) == ["bfloat16", "float16"]
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            cg.nn.BCELoss()(far, far)
    assert cg.cuda.amp.GradScaler().scale(far).item() == 2**16


def network(library):
    nn = library.nn
    return nn.Sequential(
        nn.Conv1d(3, 4, 3),
        nn.BatchNorm1d(4),
        nn.GELU(),
        nn.GroupNorm(2, 4),
        nn.LayerNorm(8),
        nn.TransformerEncoderLayer(8, 2, 8, dropout=0, activation="gelu", batch_first=True),
        nn.Flatten(),
        nn.Linear(32, 5),
    )


@pytest.mark.parametrize("dtype, tolerance, compiled", [("bfloat16", 3e-2, True), ("float16", 4e-3, False)])
def test_a_training_step(dtype, tolerance, compiled):
    def step(library, model, x, labels):
        with library.autocast("cpu", getattr(library, dtype)):
            logits = model(x)
            loss = library.nn.functional.cross_entropy(logits, labels)
        loss.backward()
        return dtypes([logits]), logits.float(), loss, [p.grad for p in model.parameters()]

    torch.manual_seed(0)
    mine, theirs, batch = network(cg), network(torch), (torch.randn(6, 3, 10), torch.arange(6) % 5)
    mine.load_state_dict(theirs.state_dict())
    got = cg.compile(lambda *batch: step(cg, mine, *batch), disable=not compiled)(*ours(batch))
    assert_same(got, step(torch, theirs, *batch), tolerance)


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_recurrent_layers(kind):
    torch.manual_seed(0)
    mine, theirs, x = getattr(cg.nn, kind)(3, 4, 2), getattr(torch.nn, kind)(3, 4, 2), torch.randn(5, 2, 3)
    mine.load_state_dict(theirs.state_dict())
    with cg.autocast("cpu"):
        got = mine(ours(x))[0].float()
        if kind == "RNN":  # whose step, unlike the gated ones', ends in the half type
            assert_same(cg.compile(mine)(ours(x))[0].float(), theirs(x)[0], 2e-2)
    assert_same(got, theirs(x)[0], 2e-2)  # PyTorch's own autocast needs a recent processor for an LSTM
    assert not got.equal(mine(ours(x))[0])


def test_a_compiled_function_follows_the_mode_outside_it_and_the_one_that_it_captured():
    x, mode = cg.tensor([[1 + 2**-9]]), cg.autocast("cpu", cg.float16)

    @cg.compile
    def products():
        with mode:
            inner = x @ x
        return x @ x, inner

    assert dtypes(products()) == ["float32", "float16"]
    with cg.autocast("cpu"):
        assert products()[0].tolist() == [[1]]  # bfloat16 has 8 bits
    mode = cg.autocast("cpu", cg.bfloat16)
    assert dtypes(products()) == ["float32", "bfloat16"]


def test_modes_nest_and_hold_for_one_thread():
    def seen(library):
        x, found = library.ones(1, 1), []

        def look():
            found.append((*dtypes([x @ x]), library.is_autocast_enabled("cpu")))

        with library.autocast("cpu", library.float16):
            library.autocast("cpu")(look)()
            library.autocast("cpu", enabled=False)(look)()
            library.autocast("cuda", enabled=False)(look)()
            with pytest.warns(UserWarning):
                library.autocast("cpu", library.float32)(look)()
            (thread := threading.Thread(target=look)).start()
            thread.join()
        look()
        return found

    assert seen(cg) == seen(torch)


@cg.autocast("cpu")
def test_writes_keep_their_precision():
    x = cg.tensor([[1 + 2**-9]])
    assert cg.zeros(1, 1).addmm_(x, cg.ones(1, 1)).item() == 1 + 2**-9
    assert cg.mm(x, cg.ones(1, 1), out=cg.zeros(1, 1)).item() == 1 + 2**-9
