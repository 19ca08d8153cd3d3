"""What goes in with `from_torch`, and what comes back with `to_torch`."""

import copy
import pickle

import peft
import pytest
import torch
from architectures import build
from interpreted import interpreted
from mirror import assert_same, ours
from torch import nn

import compiled_grad as cg

IDS = torch.tensor([[3, 4, 5]])


def adapted():
    config = peft.LoraConfig(init_lora_weights=False, target_modules=["v_proj"])
    return peft.get_peft_model(build("LlamaForCausalLM"), config).eval()


def test_weights_are_copied_and_written_back(tmp_path):
    theirs = build("GPT2LMHeadModel")
    theirs.transformer.wpe.requires_grad_(False)
    model, weight, config = cg.from_torch(theirs), theirs.lm_head.weight, theirs.config
    assert model.lm_head.weight is model.transformer.wte.weight
    assert not model.transformer.wpe.weight.requires_grad
    cg.nn.init.ones_(model.lm_head.weight)
    assert weight.max() < 1 and model.to_torch() is theirs
    assert theirs.lm_head.weight is weight and theirs.config is config
    with pytest.raises(cg.Error, match="what to_torch"):
        model.save_pretrained(tmp_path)
    theirs.save_pretrained(tmp_path)
    assert type(theirs).from_pretrained(tmp_path).lm_head.weight.min() == 1


def test_attributes_modes_and_dtypes_are_written_back():
    model = cg.from_torch(build("GPT2LMHeadModel").train())
    model.config.use_cache, model.lm_head.weight.requires_grad = False, False
    theirs = model.eval().double().to_torch()
    assert theirs.config is theirs.transformer.config and not theirs.config.use_cache
    assert (theirs.training, theirs.dtype, theirs.lm_head.weight.requires_grad) == (
        False,
        torch.float64,
        False,
    )


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.complex64, torch.complex128])
def test_buffers_of_any_dtype_are_written_back(dtype):
    theirs = nn.Module()
    theirs.register_buffer("values", torch.zeros(2, dtype=dtype))
    model = cg.from_torch(theirs)
    model.values[1] = 1
    assert torch.equal(model.to_torch().values, torch.tensor([0, 1], dtype=dtype))


@pytest.mark.parametrize("method", ["merge_adapter", "merge_and_unload"])
def test_a_merged_adapter_counts_once(method):
    expected, model = (theirs := adapted())(input_ids=IDS).logits, cg.from_torch(theirs)
    merged = getattr(model, method)() or model
    assert_same(merged.to_torch()(input_ids=IDS).logits, expected, 1e-5)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_a_module_of_its_own(clone):
    model = cg.from_torch(theirs := nn.Sequential(nn.Linear(1, 1, bias=False), nn.GRU(1, 1)))
    twice = clone(model)
    cg.nn.init.constant_(model[0].weight, 1), cg.nn.init.constant_(twice[0].weight, 2)
    assert model.to_torch() is theirs and twice.to_torch() is twice.to_torch()
    assert_same(twice.to_torch()(torch.ones(2, 1)), theirs(torch.full((2, 1), 2.0)))


def test_weights_that_share_memory_go_on_sharing_it():
    theirs = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))
    theirs[1].weight = nn.Parameter(theirs[0].weight[:, 1:].T)
    theirs(torch.ones(2)).backward()
    for lib, model in ((cg, imported := cg.from_torch(theirs)), (torch, theirs)):
        model(lib.ones(2)).backward()
        lib.optim.SGD(model.parameters(), lr=0.1).step()
    assert_same(dict(imported.state_dict()), dict(theirs.state_dict()), 1e-6)


@pytest.mark.parametrize("part", [lambda z: z, torch.imag])
def test_a_conjugate_view_is_not_taken_for_its_base(part):
    theirs, z = nn.Module(), torch.tensor([1 + 2j, 3j])
    theirs.register_buffer("plain", part(z))
    theirs.register_buffer("conjugate", part(z.conj()))
    with pytest.raises(cg.Error, match="conjugate view"):
        cg.from_torch(theirs)
    theirs.conjugate = theirs.conjugate.clone()
    assert cg.from_torch(theirs).conjugate.tolist() == theirs.conjugate.tolist()


def test_layers_can_be_replaced():
    model = cg.from_torch(nn.Sequential(nn.ReLU(), nn.ReLU(), nn.ReLU()))
    del model[0]
    model[0], head = nn.Tanh(), nn.Linear(1, 1)
    setattr(model, "1", head)
    x = -torch.ones(1)
    assert_same(model(ours(x)), head(x.tanh()), 1e-6)
    assert model.to_torch()[1] is head
    model[0] = cg.nn.Sigmoid()
    with pytest.raises(cg.Error, match="`0` is a Sigmoid of ours"):
        model.to_torch()


def test_a_layer_is_found_by_either_class():
    model = cg.from_torch(nn.Sequential(nn.BatchNorm1d(1)))
    assert isinstance(model[0], nn.BatchNorm1d) and isinstance(model[0], cg.nn.BatchNorm1d)
    assert not isinstance(model[0], nn.Linear | cg.nn.Linear) and model.__class__.__name__ == "Sequential"
    cg.optim.swa_utils.update_bn([cg.full((3, 1), 5.0)], model)
    assert model[0].running_mean.item() == 5


def test_forward_can_be_wrapped():
    model = cg.from_torch(nn.Sequential(nn.ReLU()))
    inner = model[0].forward
    model[0].forward = lambda x: cg.neg(inner(x))
    assert model(cg.ones(())).item() == -1


@pytest.mark.parametrize("wrap", [lambda model: model, cg.compile])
@interpreted(passes=False)
def test_a_context_manager_of_the_models(wrap):
    model = cg.from_torch(theirs := adapted())
    run = wrap(lambda ids: model(input_ids=ids, use_cache=False).logits)
    with model.disable_adapter(), theirs.disable_adapter():
        assert_same(run(ours(IDS)), theirs(input_ids=IDS).logits, 1e-5)
    assert_same(run(ours(IDS)), theirs(input_ids=IDS).logits, 1e-5)


def test_methods_that_yield_or_make_an_optimizer():
    class Model(nn.Linear):
        def weights(self):
            yield self.weight

        def frozen(self):
            with torch.no_grad():
                yield

        def optimizer(self):
            return torch.optim.SGD(self.parameters())

    model = cg.from_torch(Model(1, 1))
    assert list(map(id, model.weights())) == [id(model.weight)]
    with pytest.raises(cg.Error, match="yields inside `no_grad`"):
        next(model.frozen())
    with pytest.raises(cg.Error, match="PyTorch's optimizers"):
        model.optimizer()
