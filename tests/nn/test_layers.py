"""What PyTorch's databases leave out: rarer options, initial values, randomness and refusals."""

import copy
import math

import numpy as np
import pytest
import scipy.stats
import torch
from interpreted import interpreted
from mirror import assert_same, ours, results_and_gradients, twins

import compiled_grad as cg
import compiled_grad.nn.functional as F
from compiled_grad import nn

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    cg.manual_seed(0)


def floats(*shape):
    return torch.randn(
        shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape))
    ).requires_grad_()


PADDED = torch.tensor([[False, False, True], [False, False, False]])
CASES = {
    "reflecting same conv": (
        lambda nn: nn.Conv2d(2, 4, (2, 3), padding="same", groups=2, padding_mode="reflect"),
        floats(1, 2, 4, 5),
    ),
    "circular conv": (lambda nn: nn.Conv1d(1, 1, 3, 2, 2, padding_mode="circular"), floats(1, 5)),
    "conv with more padding than window": (lambda nn: nn.Conv1d(1, 2, 2, 3, 4), floats(2, 1, 3)),
    "transposed conv to a size": (lambda nn: nn.ConvTranspose2d(2, 2, 3, 3, 1), floats(1, 2, 2, 3), (6, 8)),
    "dilated transposed conv": (
        lambda nn: nn.ConvTranspose1d(2, 4, 2, 1, 2, 2, 2, dilation=3),
        floats(2, 2, 4),
    ),
    "pool with ties": (
        lambda nn: nn.MaxPool2d(3, 2, 1, return_indices=True, ceil_mode=True),
        floats(1, 2, 6, 6).detach().round().requires_grad_(),
    ),
    "growing adaptive pool": (lambda nn: nn.AdaptiveAvgPool2d((5, None)), floats(1, 3, 2)),
    "doubling": (lambda nn: nn.Upsample(scale_factor=(2, 1.5)), floats(1, 2, 3, 4)),
    "bilinear": (lambda nn: nn.Upsample(scale_factor=1.7, mode="bilinear"), floats(1, 2, 3, 4)),
    "cumulative batch norm": (lambda nn: nn.BatchNorm1d(3, momentum=None), floats(4, 3)),
    "tracking instance norm": (
        lambda nn: nn.InstanceNorm1d(3, affine=True, track_running_stats=True),
        floats(2, 3, 4),
    ),
    "bounded embedding": (lambda nn: nn.Embedding(4, 3, -1, max_norm=0.9), torch.tensor([[3, 1], [1, 0]])),
    "averaging embedding": (
        lambda nn: nn.Embedding(4, 3, scale_grad_by_freq=True),
        torch.tensor([1, 3, 1, 1]),
    ),
    **{
        f"bags by {mode}": (
            lambda nn, mode=mode: nn.EmbeddingBag(4, 3, mode=mode, include_last_offset=True, padding_idx=2),
            torch.tensor([1, 3, 1, 2, 0, 2]),
            torch.tensor([0, 3, 3, 5, 6]),
        )
        for mode in ("sum", "mean", "max")
    },
    "bags with ties": (
        lambda nn: nn.EmbeddingBag.from_pretrained(nn.Embedding(3, 2).weight.detach() * 0, False, mode="max"),
        torch.tensor([[2, 1], [0, 2]]),
    ),
    "fold": (lambda nn: nn.Fold((4, 5), (2, 3), (2, 1), 1, 2), floats(2, 12, 6)),
    "unpool": (lambda nn: nn.MaxUnpool1d(2), floats(1, 1, 2), torch.tensor([[[1, 2]]]), (5,)),
    "norm pool": (lambda nn: nn.LPPool2d(2, 2, ceil_mode=True), floats(1, 3, 4)),
    "channel shuffle": (lambda nn: nn.ChannelShuffle(2), floats(1, 6, 2)),
    "old upsampling": (lambda nn: nn.UpsamplingBilinear2d(scale_factor=2), floats(1, 1, 2, 3)),
    "synchronized norm": (
        lambda nn: nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(nn.BatchNorm1d(3))),
        floats(4, 3),
    ),
    "adaptive softmax": (
        lambda nn: nn.AdaptiveLogSoftmaxWithLoss(8, 7, [2, 4], 2.0, True),
        floats(3, 8),
        torch.tensor([1, 6, 2]),
    ),
    "linear loss": (
        lambda nn: nn.LinearCrossEntropyLoss(2, 3, out_features=(2,), bias=True),
        floats(1, 2),
        torch.tensor([[2, 0]]),
    ),
    "margin": (lambda nn: nn.MultiMarginLoss(2), floats(2, 3), torch.tensor([2, 0])),
    "margins": (lambda nn: nn.MultiLabelMarginLoss(), floats(2, 3), torch.tensor([[2, -1, 1], [0, 0, -1]])),
    "own distance": (
        lambda nn: nn.TripletMarginWithDistanceLoss(distance_function=nn.CosineSimilarity(), swap=True),
        floats(3, 2),
        floats(1, 2),
        floats(3, 1),
    ),
    "projected lstm": (
        lambda nn: nn.LSTM(2, 4, 2, batch_first=True, bidirectional=True, proj_size=3),
        floats(2, 3, 2),
    ),
    "attention with extra keys": (
        lambda nn: nn.MultiheadAttention(4, 2, add_bias_kv=True, add_zero_attn=True, kdim=3, vdim=5),
        floats(5, 2, 4),
        floats(3, 2, 3),
        floats(3, 2, 5),
        PADDED,
        True,
        floats(4, 5, 3),
        False,
    ),
    "summed loss of an old script": (lambda nn: nn.MSELoss(size_average=False), floats(2, 3), floats(3)),
    "saturated probabilities": (
        lambda nn: nn.BCELoss(reduction="none"),
        torch.tensor([0.0, 1, 0, 1]).double().requires_grad_(),
        torch.tensor([0.0, 0, 1, 1]).double(),
    ),
    "extreme logits": (
        lambda nn: nn.BCEWithLogitsLoss(reduction="none"),
        torch.tensor([0.0, 1e4, -1e4]).double().requires_grad_(),
        torch.tensor([1.0, 0, 0]).double(),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_against_pytorch_twice_in_a_row(name):
    make, *inputs = CASES[name]
    mine, theirs = twins(lambda library: make(library.nn))
    for _ in range(2):
        expected = results_and_gradients(torch, theirs, inputs)
        assert_same(results_and_gradients(cg, mine, ours(inputs)), expected, 1e-8)
        assert_same(dict(mine.state_dict()), dict(theirs.state_dict()))


def test_the_rarer_layers_compile():
    names = list(CASES)[list(CASES).index("bags by sum") : list(CASES).index("projected lstm")]
    mine, theirs = zip(*(twins(lambda library, name=name: CASES[name][0](library.nn)) for name in names))
    inputs = [CASES[name][1:] for name in names]
    run = cg.compile(lambda inputs: [results_and_gradients(cg, *case) for case in zip(mine, inputs)])
    with interpreted():
        got = run(ours(inputs))
    assert_same(got, [results_and_gradients(torch, *case) for case in zip(theirs, inputs)], 1e-8)


@pytest.mark.parametrize(
    "make",
    [
        lambda nn: nn.AlphaDropout(0.3),
        lambda nn: nn.FeatureAlphaDropout(0.6),
        lambda nn: nn.RReLU(0.1, 0.9),
        lambda nn: nn.FractionalMaxPool2d((1, 2), output_ratio=(0.99, 0.6)),
    ],
)
def test_random_layers_draw_as_pytorchs_do_and_the_same_when_compiled(make):
    x, layer = floats(2000, 1, 2, 7).detach(), make(cg.nn)
    with cg.random.fork_rng(), interpreted():
        compiled = cg.compile(layer)(ours(x))
    assert_same(got := layer(ours(x)), compiled)
    assert_same_distribution(*(y[:, 0, 0, 1].round(decimals=6) for y in (got, make(torch.nn)(x))))


@pytest.mark.parametrize("compiled", [False, True])
def test_lazy_layers_start_as_the_others_do(compiled):
    def network(nn):
        return nn.Sequential(
            nn.LazyConv1d(4, 2, groups=2), nn.LazyBatchNorm1d(), nn.Flatten(), nn.LazyLinear(2)
        )

    def train(library, model, optimizer, compile):
        @compile
        def step(x):
            optimizer.zero_grad()
            model(x).sin().sum().backward()
            optimizer.step()

        for _ in range(3):
            step(ours(x) if library is cg else x)
        return dict(model.state_dict()), repr(model[3])

    x, mine, theirs = floats(3, 2, 4), copy.deepcopy(network(nn)).double(), network(torch.nn).double()
    with cg.random.fork_rng():
        plain = nn.Conv1d(2, 4, 2, groups=2, dtype=cg.float64), nn.BatchNorm1d(4), nn.Flatten()
        plain = nn.Sequential(*plain, nn.Linear(12, 2, dtype=cg.float64))
    theirs.load_state_dict({name: torch.tensor(x.numpy()) for name, x in plain.state_dict().items()})
    optimizers = [T.optim.SGD(model.parameters(), 0.1, 0.9) for T, model in ((cg, mine), (torch, theirs))]
    with interpreted(passes=False):
        got = train(cg, mine, optimizers[0], lambda step: cg.compile(step, disable=not compiled))
    assert_same(got, train(torch, theirs, optimizers[1], lambda step: step))
    assert type(mine[0]) is nn.Conv1d and type(mine[0].weight) is nn.Parameter


@pytest.mark.parametrize(
    "make",
    [
        lambda nn: nn.Sequential(
            nn.ConvTranspose1d(2, 2, 3, 2), nn.SiLU(), nn.GroupNorm(1, 2), nn.Softplus()
        ),
        lambda nn: nn.Sequential(nn.Conv1d(2, 2, 2), nn.GELU(), nn.BatchNorm1d(2), nn.MaxPool1d(2), nn.ELU()),
    ],
)
def test_second_derivatives(make):
    def penalty_gradients(library, model, x):
        (slope,) = library.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return library.autograd.grad(slope.square().sum(), [x, model[0].weight])

    (mine, theirs), x = twins(lambda library: make(library.nn)), floats(3, 2, 5)
    assert_same(penalty_gradients(cg, mine, ours(x)), penalty_gradients(torch, theirs, x))


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_packed_sequences(kind):
    def run(library, model, x, state):
        rnn = library.nn.utils.rnn
        packed = rnn.pack_sequence([x[0, :2], x[1], x[2, :1]], enforce_sorted=False)
        output, state = model(packed, (state, state * 2) if kind == "LSTM" else state)
        output, lengths = rnn.pad_packed_sequence(output, True, -1.0, total_length=5)
        gradients = library.autograd.grad(output.square().sum() + state[0].sum(), x)
        return output, lengths, state, gradients, rnn.unpack_sequence(packed)

    mine, theirs = twins(lambda library: getattr(library.nn, kind)(2, 3, 2, bidirectional=True))
    inputs = floats(3, 4, 2), floats(4, 3, 3)
    assert_same(run(cg, mine, *ours(inputs)), run(torch, theirs, *inputs))


def assert_same_distribution(got, expected):
    got, expected = got.detach().numpy().ravel(), expected.detach().numpy().ravel()
    assert scipy.stats.ks_2samp(got, expected, method="asymp").pvalue > 1e-4
    assert got.std() == pytest.approx(expected.std(), rel=4 / math.sqrt(got.size))


@pytest.mark.parametrize(
    "make",
    [
        lambda nn: nn.Linear(30, 200),
        lambda nn: nn.Conv2d(8, 200, 3, groups=2),
        lambda nn: nn.ConvTranspose1d(8, 200, 3, groups=2),
        lambda nn: nn.Bilinear(9, 4, 100),
        lambda nn: nn.Embedding(4, 300, padding_idx=1),
        lambda nn: nn.GRU(7, 50),
        lambda nn: nn.MultiheadAttention(60, 2, add_bias_kv=True, kdim=20),
        lambda nn: nn.Transformer(40, 2, 1, 1, 80),
    ],
)
def test_initial_parameters(make):
    for got, expected in zip(make(cg.nn).parameters(), make(torch.nn).parameters(), strict=True):
        assert_same_distribution(got, expected)


@pytest.mark.parametrize(
    "name, arguments",
    [
        ("xavier_uniform_", [2.0]),
        ("xavier_normal_", []),
        ("kaiming_uniform_", [math.sqrt(5)]),
        ("kaiming_normal_", [0, "fan_out", "relu"]),
        ("trunc_normal_", [1.0, 2.0, -0.5, 4.0]),
        ("orthogonal_", [3]),
    ],
)
def test_init(name, arguments):
    assert_same_distribution(
        *(
            getattr(library.nn.init, name)(library.empty(40, 25, 4).requires_grad_(), *arguments)
            for library in (cg, torch)
        )
    )


def test_dirac_and_sparse():
    assert_same(*(T.nn.init.dirac_(T.ones(6, 2, 3, 2), 2) for T in (cg, torch)))
    is_zero = nn.init.sparse_(cg.ones(10, 30), 0.25) == 0
    assert is_zero.sum(0).tolist() == [3] * 30 and is_zero.any(1).all()


def test_orthogonal_rows_or_columns():
    for weight in (nn.init.orthogonal_(cg.empty(3, 5), 2), nn.init.orthogonal_(cg.empty(5, 3), 2).T):
        np.testing.assert_allclose(weight @ weight.T, 4 * np.eye(3), atol=1e-5)


def test_complex_orthogonal_rows_are_unitary():
    weight = nn.init.orthogonal_(cg.empty(3, 5, dtype=cg.complex64)).numpy()
    np.testing.assert_allclose(weight @ weight.conj().T, np.eye(3), atol=1e-5)
    assert np.abs(weight.imag).sum() > 1


@pytest.mark.parametrize("options", [(1.0,), (100.0,), (0.5, math.inf), (2, 1)])
def test_clipping(options):
    def clipped(library, gradients):
        parameters = [library.zeros_like(g, requires_grad=True) for g in (*gradients, gradients[0])]
        for parameter, gradient in zip(parameters, gradients):
            parameter.grad = gradient.detach().clone()
        return library.nn.utils.clip_grad_norm_(parameters, *options), [p.grad for p in parameters]

    gradients = [floats(2, 3), floats(4)]
    assert_same(clipped(cg, ours(gradients)), clipped(torch, gradients))


@pytest.mark.parametrize("dtype", [cg.float32, cg.float64, cg.bfloat16])
def test_clipping_keeps_the_dtype_and_what_a_pending_backward_saved(dtype):
    weight, x = (cg.ones(2, 2, dtype=dtype, requires_grad=True) for _ in range(2))
    weight.grad = cg.tensor([[0, 3], [4, 0]], dtype=dtype).T
    loss = (x * weight.grad).sum()
    norm = nn.utils.clip_grad_norm_(weight, 2.5)
    assert (norm.item(), norm.dtype) == (5, cg.promote_types(dtype, cg.float32))
    np.testing.assert_allclose(weight.grad.float(), [[0, 2], [1.5, 0]], 1e-6)
    assert cg.autograd.grad(loss, x)[0].tolist() == [[0, 4], [3, 0]]


@pytest.mark.parametrize("layer, shared", [(nn.Dropout, ()), (nn.Dropout1d, (2,)), (nn.Dropout2d, (2, 3))])
def test_dropout(layer, shared):
    x = cg.ones((40, 50) + (3,) * len(shared), requires_grad=True)
    y = layer(0.75)(x)
    y.sum().backward()
    values = y.detach().numpy()
    assert set(values.flat) == {0, 4} and values.mean() == pytest.approx(1, abs=0.15)
    assert (values == values.max(shared, keepdims=True)).all() and cg.equal(x.grad, y)
    assert layer().eval()(x) is x


def test_gumbel_softmax_draws_by_the_logits():
    logits = cg.tensor([0.2, 0.8]).log().expand(4000, 2).requires_grad_()
    drawn = F.gumbel_softmax(logits, hard=True)
    assert drawn.mean(0).tolist() == pytest.approx([0.2, 0.8], abs=0.03) and drawn.requires_grad
    assert set(drawn.flatten().tolist()) == {0, 1}


@pytest.mark.parametrize(
    "call, error, text",
    [
        (lambda: nn.Conv2d(3, 4, 1)(cg.ones(1, 2, 5, 5)), RuntimeError, r"\(4, 3, 1, 1\).*\(1, 2, 5, 5\)"),
        (lambda: nn.MaxPool2d(4)(cg.ones(1, 3, 3)), RuntimeError, "does not fit"),
        (lambda: nn.BatchNorm2d(2)(cg.ones(2, 2)), ValueError, r"4 dimensions.*\(2, 2\)"),
        (lambda: nn.LSTM(2, 3)(cg.ones(4, 5, 2), cg.ones(1, 5, 3)), RuntimeError, r"needs a state of"),
        (lambda: nn.Embedding(3, 2)(cg.tensor([-1])), IndexError, "-1"),
        (lambda: nn.Embedding(3, 2, sparse=True), NotImplementedError, "sparse"),
        (lambda: nn.ReLU(slope=2), TypeError, "slope"),
        (lambda: F.one_hot(cg.tensor([3]), 3), IndexError, "3 classes"),
        (lambda: F.pad(cg.ones(1, 3), (3, 0), "reflect"), RuntimeError, "too wide"),
        (lambda: F.binary_cross_entropy(cg.ones(1) * 2, cg.ones(1)), RuntimeError, "between 0 and 1"),
        (lambda: F.interpolate(cg.ones(1, 1, 4, 4), 2, antialias=True), NotImplementedError, "antialias"),
        (lambda: nn.Linaer, AttributeError, "nearest.*Linear"),
        (lambda: nn.LazyLinear(1).weight.numel(), RuntimeError, "no shape"),
        (lambda: nn.init.ones_(nn.LazyLinear(1).weight), RuntimeError, "no shape"),
        (lambda: cg.trace(nn.LazyLinear(1), cg.ones(1)), RuntimeError, "call the model once"),
        (lambda: nn.EmbeddingBag(3, 1)(cg.tensor([0, 1]), cg.tensor([1])), RuntimeError, "start at 0"),
        (lambda: F.fold(cg.ones(4, 3), 3, 2), RuntimeError, "4 windows"),
    ],
)
def test_refusals(call, error, text):
    with pytest.raises(error, match=text) as raised:
        call()
    assert isinstance(raised.value, cg.Error) and __file__ in str(raised.value)


def test_layers_on_images_keep_the_channels_last():
    def strides(T):
        nn, x = T.nn, T.ones(2, 4, 4, 4).to(memory_format=T.channels_last)
        layers = [nn.Conv2d(4, 2, 1), nn.ConvTranspose2d(4, 2, 1), nn.BatchNorm2d(4), nn.GroupNorm(2, 4)]
        layers += [
            nn.MaxPool2d(2),
            nn.AdaptiveAvgPool2d(3),
            nn.Upsample(5),
            nn.ZeroPad2d(1),
            nn.PixelUnshuffle(2),
        ]
        return [layer(image).stride() for layer in layers for image in (x, x.contiguous())]

    assert strides(cg) == strides(torch)


@pytest.mark.parametrize(
    "call",
    [
        lambda T: T.nn.functional.max_pool1d(T.ones(1, 4), 2, 0),
        lambda T: T.nn.functional.max_pool3d(T.ones(1, 0, 2, 2, 2), 2),
        lambda T: T.nn.functional.triplet_margin_loss(*[T.ones(1, 1)] * 3, margin=-1),
    ],
)
def test_senseless_arguments_raise_pytorchs_error(call):
    with pytest.raises((RuntimeError, ValueError)) as theirs:
        call(torch)
    with pytest.raises(theirs.type):
        call(cg)


def test_a_loss_of_masked_selections_compiles():
    def run(F, x, y):
        x = x.requires_grad_()
        loss = F.mse_loss(x[y > 0], y[y > 0]) + F.smooth_l1_loss(x[y > 0], y[y > 0], reduction="sum")
        loss.backward()
        return loss, x.grad

    x, y = torch.arange(6.0).view(2, 3), torch.tensor([[1.5, 0, 2.5], [0, 0, 7]])
    got = cg.compile(lambda x, y: run(cg.nn.functional, x.clone(), y))(x, y)
    assert_same(got, run(torch.nn.functional, x, y), 1e-6)


@pytest.mark.filterwarnings("ignore:size_average and reduce")
def test_a_loss_takes_its_older_flags_by_position():
    def losses(T):
        x, labels = T.arange(6.0).view(2, 3), T.tensor([0, 2])
        return T.nn.CrossEntropyLoss(None, False, 2)(x, labels), T.nn.functional.kl_div(
            x, x, None, None, "none"
        )

    assert_same(losses(cg), losses(torch), 1e-6)


@pytest.mark.parametrize(("dtype", "low"), [(cg.int8, -300), (cg.uint8, -1)])
def test_an_activation_refuses_a_bound_that_would_wrap(dtype, low):
    with pytest.raises(RuntimeError, match=str(low)):
        cg.nn.functional.hardtanh(cg.ones(2, dtype=dtype), low, 3)


def test_a_packed_sequence_works_out_how_to_undo_its_order():
    def unpacked(library):
        rnn = library.nn.utils.rnn
        packed = rnn.pack_padded_sequence(library.arange(9.0).view(3, 3), [2, 1.5, 3], enforce_sorted=False)
        return rnn.pad_packed_sequence(rnn.PackedSequence(*packed[:3]))

    assert_same(unpacked(cg), unpacked(torch))


@pytest.mark.parametrize("compile", [lambda f: f, cg.compile], ids=["uncompiled", "compiled"])
@interpreted()
def test_ctc_loss_behind_a_log_softmax(compile):
    def results(T):
        x = T.arange(90.0).double().sin().reshape(6, 3, 5).requires_grad_()
        targets, lengths = T.tensor([1, 1, 2, 3, 3, 3, 4]), T.tensor([3, 3, 1])  # the second does not fit
        loss = T.nn.CTCLoss(zero_infinity=True)(x.log_softmax(2), targets, T.tensor([6, 4, 2]), lengths)
        return loss, T.autograd.grad(loss, x)

    assert_same(compile(lambda: results(cg))(), results(torch))


@pytest.mark.parametrize("align_corners", [False, True])
def test_a_spatial_transformer(align_corners):
    def results(T):
        x, theta = (
            T.arange(40.0).double().sin().reshape(2, 1, 4, 5),
            T.arange(12.0).double().cos().view(2, 2, 3),
        )
        grid = T.nn.functional.affine_grid(theta.requires_grad_(), (2, 1, 3, 6), align_corners)
        y = T.nn.functional.grid_sample(x, grid, "bicubic", "reflection", align_corners)
        return y, T.autograd.grad(y.square().sum(), theta)

    assert_same(results(cg), results(torch))
