import pytest

import compiled_grad as cg

X = cg.ones(2)


class Scaled(cg.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = cg.nn.Parameter(cg.ones(2))
        self.register_buffer("last", cg.zeros(2))

    def forward(self, x):
        return (x * self.weight).sum()


def cases():
    model = Scaled()
    optimizer = cg.optim.SGD(model.parameters(), lr=0.1)
    computed = cg.ones(2, requires_grad=True) * 2

    def assigns(x):
        model.last = x * 2

    def prints(x):
        cg.print(x)

    def switches(x):
        model.eval()

    def crosses(x):
        (computed * x).sum().backward()

    def accumulates(x):
        model(x).backward()

    def rebinds(x):
        model.weight.data = x * 2

    def freezes(x):
        model.weight.requires_grad_(False)

    def remembers(x):
        optimizer.zero_grad()
        model.last.add_(model.weight * x).sum().backward()

    def branches_on_rate(x):
        return x if optimizer.param_groups[0]["lr"] > 0.01 else -x

    def starts_once(x):
        if not model.last.any():
            model.last.copy_(x)

    def fills_grad(x):
        x.sum().backward()

    return [
        (assigns, (X,), "assigns `last`"),
        (starts_once, (X,), "needs the value of `last` in Python, and `.*` changes that"),
        (prints, (X,), "calls compiled_grad.print"),
        (switches, (X,), "leaves a module in another mode"),
        (crosses, (X,), "differentiates through a tensor that was computed outside"),
        (accumulates, (X,), "reads the .grad of `weight`"),
        (rebinds, (X,), "gives `weight` other memory"),
        (freezes, (X,), "changes requires_grad of `weight`"),
        (remembers, (X,), "leaves history on `last`"),
        (branches_on_rate, (X,), "needs the value of the float `optimizer.0.lr`"),
        (fills_grad, (cg.ones(2, requires_grad=True),), "sets the .grad of its argument `x`"),
        (lambda x, t: x if t > 1 else -x, (X, 2.0), "needs the value of the float `t`"),
        (lambda t: t * 2, (2.0,), "returns a Python float"),
        (lambda x: model, (X,), "returns a Python object"),
    ]


@pytest.mark.parametrize("number", range(len(cases())))
def test_what_a_module_cannot_repeat_is_refused(number, export, tmp_path):
    function, args, reason = cases()[number]
    with pytest.raises(NotImplementedError, match=f"`f` cannot be exported: it {reason}"):
        export({"f": (function, args)})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("functions", "options", "message"),
    [
        ({'a"b': (abs, (X,))}, {}, "cannot name an exported function"),
        ({"state": (abs, (X,))}, {}, "another use for the name `state`"),
        ({"f": (abs, (X,)), "f_with_state": (abs, (X,))}, {}, "another use for the name"),
        ({"f": (abs, (X,)), "f_backward": (abs, (X,))}, {"grad": ["f"]}, "another use for the name"),
        ({"f": (abs, X)}, {}, "a function and a tuple of example arguments"),
        ({}, {}, "one or more functions"),
        ({"f": (abs, (Scaled(),))}, {}, "holds a Scaled"),
        ({"f": (abs, (X,))}, {"grad": ["g"]}, "not among the functions"),
        ({"f": (abs, (X,))}, {"grad": ["f"]}, "returns nothing that requires grad"),
        ({"f": (abs, (X,))}, {"targets": "cpu"}, "lists of names"),
        ({"f": (abs, (X,))}, {"targets": []}, "at least one target"),
        ({"f": (abs, (X,))}, {"targets": ["tpu"]}, "no target 'tpu'"),
        ({"f": (abs, (X,))}, {"cpu": "z80"}, "no CPU 'z80'"),
        ({"f": (abs, (X,))}, {"weights": "w.bin"}, "a .safetensors file"),
    ],
)
def test_bad_requests(functions, options, message, export):
    with pytest.raises(cg.Error, match=message):
        export(functions, **options)


def test_a_function_may_differentiate_by_its_own_argument(export):
    w = cg.nn.Parameter(cg.tensor([1.0, 2.0]))

    def residual(x):
        (slope,) = cg.autograd.grad((w * x.requires_grad_() ** 3).sum(), x, create_graph=True)
        return slope.sum()  # of 3 w x²

    def step(x):
        w.grad = None
        residual(x).backward()
        return w.grad, x.grad * 2

    x = cg.tensor([1.0, -2.0])
    module = cg.load_module(export({"step": (step, (x,)), "residual": (residual, (x,))}, grad=["residual"]))
    assert [each.tolist() for each in module.step(x.numpy())] == [[3, 12], [12, -48]]
    assert module.residual(x.numpy()) == 27
    assert {name: each.tolist() for name, each in module.residual_backward(1.0).items()} == {"w": [3, 12]}
