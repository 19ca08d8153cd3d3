"""What each rank checks under `mpirun`. Starting a job is slow, so one job runs all of it."""

import copy

import numpy as np
import pytest

import compiled_grad as cg
import compiled_grad.distributed as dist
from compiled_grad import nn
from compiled_grad.distributed import collectives
from compiled_grad.nn.parallel import DistributedDataParallel as DDP
from compiled_grad.utils.checkpoint import checkpoint

dist.init_process_group("mpi")
RANK = dist.get_rank()
assert dist.get_world_size() == 2


def network(seed):
    cg.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))


def flat(tensors):
    return cg.cat([x.detach().reshape(-1).double() for x in tensors])


def require_identical(tensors):
    dist.broadcast(first := flat(tensors), 0)
    assert first.tolist() == flat(tensors).tolist()


def train(model, share, mode):
    optimizer = cg.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    traces = []
    forward = cg.compile(model) if mode == "compiled model" else model

    def backward(x):
        traces.append(None)
        optimizer.zero_grad()
        y = checkpoint(model, x, use_reentrant=False) if mode == "checkpointed" else forward(x)
        (y - x.sum(1, keepdim=True)).square().mean().backward()

    def update():
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    if mode == "compiled backward":
        backward, update = cg.compile(backward), cg.compile(update)
    cg.manual_seed(5)
    for batch in cg.randn(4, 8, 3):
        backward(batch.chunk(2)[RANK] if share else batch)
        update()
    assert len(traces) == (1 if mode == "compiled backward" else 4)
    return flat(model.parameters())


def halves_match_the_whole_batch():
    whole = train(network(0), False, "eager")
    for mode in ("eager", "checkpointed", "compiled model", "compiled backward"):
        halves = train(DDP(network(RANK)), True, mode)
        np.testing.assert_allclose(halves, whole, rtol=1e-5, atol=1e-6, err_msg=mode)
        require_identical([halves])


def gradients_add_up_under_no_sync():
    model = DDP(nn.Linear(1, 1, bias=False))
    backward = cg.compile(lambda x: model(x).sum().backward())
    with model.no_sync():
        backward(cg.tensor([1.0 + RANK]))
    assert model.module.weight.grad.item() == 1 + RANK
    backward(cg.tensor([10.0 + 10 * RANK]))
    assert model.module.weight.grad.item() == 16.5


def a_parameter_that_a_rank_does_not_use():
    layers = DDP(nn.ModuleList(nn.Linear(1, 1, bias=False) for _ in range(3))).module
    backward = cg.compile(lambda x: (layers.zero_grad(), layers[RANK](x).sum().backward()))
    for x in (2.0, 6.0):
        backward(cg.tensor([x + RANK]))
        assert [layer.weight.grad.item() for layer in layers[:2]] == [x / 2, (x + 1) / 2]
        assert layers[2].weight.grad is None


def every_call_of_a_compiled_backward_averages():
    model = DDP(nn.Linear(1, 1, bias=False))
    backward = cg.compile(lambda x: (model.zero_grad(), model(x).sum().backward()))
    for x in range(6):
        backward(cg.tensor([float(x + RANK)]))
    # Read only now, since after a read the next call is like a first.
    assert model.module.weight.grad.item() == 5.5


def buffers_follow_rank_0():
    model = DDP(nn.BatchNorm1d(1))
    model(cg.full((2, 1), 10.0 + RANK)).sum().backward()
    assert model.module.running_mean.item() == pytest.approx(1)


def several_buckets_and_dtypes():
    dtypes = [cg.float32, cg.bfloat16, cg.float64, cg.float16] * 3
    weights = DDP(nn.ParameterList(cg.ones(3, 2, dtype=dtype).T for dtype in dtypes)).module
    scale = cg.arange(6).view(2, 3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(collectives, "BUCKET_BYTES", 40)
        sum((weight * (scale + n + RANK)).sum() for n, weight in enumerate(weights)).backward()
    assert [x.grad.tolist() for x in weights] == [(scale + n + 0.5).tolist() for n in range(len(dtypes))]


def reductions():
    for op, expected in {"SUM": 5, "AVG": 2.5, "PRODUCT": 6, "MIN": 2, "MAX": 3}.items():
        x = cg.full((2, 2), 2.0 + RANK)
        dist.all_reduce(x[:, 1], dist.ReduceOp[op])
        assert x.tolist() == [[2 + RANK, expected]] * 2
    dist.all_reduce(flags := cg.tensor([RANK == 0, True]), dist.ReduceOp.MIN)
    dist.broadcast(number := cg.tensor(2**60 + RANK), src=1)
    assert flags.tolist() == [False, True] and number.item() == 2**60 + 1


def complex_parameters():
    for wrap in (lambda f: f, cg.compile):
        cg.manual_seed(RANK)
        model, x = DDP(nn.Linear(1, 1, dtype=cg.complex64)), cg.tensor([1 + 2j]) * (RANK + 1)
        require_identical(list(map(cg.view_as_real, model.parameters())))
        wrap(lambda x, model=model: model(x).real.sum().backward())(x)
        assert model.module.weight.grad.item() == 1.5 - 3j
    dist.all_reduce(x)
    assert x.item() == 3 + 6j
    with pytest.raises(TypeError, match="summed or averaged"):
        dist.all_reduce(x, dist.ReduceOp.PRODUCT)


def mistakes_are_errors_on_every_rank():
    sizes = (
        r"different models: rank 0 has `weight` of float32\[1, 2\].* rank 1 has `weight` of float32\[1, 3\]"
    )
    with pytest.raises(RuntimeError, match=sizes):
        DDP(nn.Linear(2 + RANK, 1))
    with pytest.raises(RuntimeError, match="different models: rank 0 has no more, and rank 1 has `bias`"):
        DDP(nn.Linear(2, 1, bias=bool(RANK)))
    model = DDP(nn.Linear(2, 1))
    with pytest.raises(RuntimeError, match=r"out of step: rank 0 averages .* rank 1 is at a barrier"):
        dist.barrier() if RANK else model(cg.ones(2)).sum().backward()
    with pytest.raises(RuntimeError, match="cannot talk to other ranks"):
        cg.compile(dist.all_reduce)(cg.ones(1))


def an_update_never_sees_gradients_that_are_not_averaged():
    model = DDP(nn.Linear(2, 1))
    optimizer = cg.optim.SGD(model.parameters())

    def backward(x):
        model.zero_grad()
        model(x).sum().backward()

    with pytest.raises(RuntimeError, match=r"(?s)only after the compiled function.*make two functions"):
        cg.compile(lambda x: (backward(x), optimizer.step()))(cg.ones(2))
    with pytest.raises(RuntimeError, match="only after the compiled function"):
        cg.compile(lambda x: (backward(x), cg.cond(x[0] > 0, optimizer.step, lambda: None)))(cg.ones(2))
    with pytest.raises(RuntimeError, match="only after the fori_loop"):
        cg.compile(lambda x: cg.fori_loop(0, 2, lambda t: backward(x)))(cg.ones(2))
    with pytest.raises(NotImplementedError, match="trains a DistributedDataParallel"):
        cg.export("never.vmfb", {"backward": (backward, (cg.ones(2),))})
    for changed in (copy.deepcopy(model), model.double()):
        with pytest.raises(RuntimeError, match="`weight` was replaced, converted or copied"):
            changed(cg.ones(2))


halves_match_the_whole_batch()
gradients_add_up_under_no_sync()
a_parameter_that_a_rank_does_not_use()
every_call_of_a_compiled_backward_averages()
buffers_follow_rank_0()
several_buckets_and_dtypes()
reductions()
complex_parameters()
mistakes_are_errors_on_every_rank()
an_update_never_sees_gradients_that_are_not_averaged()
print("passed")
