"""`compiler`, and the containers that a compiled function takes and returns."""

import collections
import dataclasses
import types

import numpy as np
import pytest
import tokenizers
import transformers
from modes import Counted

import compiled_grad as cg

pytestmark = pytest.mark.usefixtures("without_iree")


def test_is_compiling_is_true_only_in_what_is_compiled():
    def flag(x):
        return x + cg.compiler.is_compiling()

    x, disabled = cg.zeros(1), cg.compiler.disable(flag)
    assert [f(x).item() for f in (flag, cg.vmap(flag), cg.compile(cg.vmap(flag)))] == [0, 0, 1]
    assert cg.compile(lambda x: disabled(x) * 2 + flag(x))(x) == 1 and cg.compile(disabled) is disabled
    with cg.compiler.set_stance("force_eager"):
        assert cg.compile(flag)(x) == 0


def test_reset_forgets_the_traces():
    counted = Counted(lambda x: x + 1)
    for _ in range(2):
        assert [counted.call(cg.ones(())).item() for _ in range(4)] == [2] * 4
        cg.compiler.reset()
    assert len(counted.traces) == 2


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: object

    def __getitem__(self, key):
        return getattr(self, key)


class Own(collections.abc.Mapping):
    def __init__(self, x):
        self._items = {"x": x}

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return 1


class Dotted(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


@dataclasses.dataclass
class Output(transformers.utils.ModelOutput):
    loss: object = None
    x: object = None


CONTAINERS = {
    "frozen": Frozen,
    "own mapping": Own,
    "dotted": lambda x: Dotted(x=x),
    "defaultdict": lambda x: collections.defaultdict(list, x=x),
    "chain": lambda x: collections.ChainMap({}, {"x": x}),
    "proxy": lambda x: types.MappingProxyType({"x": x}),
    "encoding": lambda x: transformers.BatchEncoding({"x": x}),
    "model output": lambda x: Output(x=x),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_container_goes_in_and_comes_out(name):
    make = CONTAINERS[name]
    counted = Counted(lambda given: make(given["x"] * 2))
    results = [counted.call(make(cg.tensor(float(i)))) for i in range(3)]
    assert [(type(x), x["x"].item()) for x in results] == [(type(make(cg.ones(()))), 2 * i) for i in range(3)]
    assert len(counted.traces) == 1


@pytest.mark.parametrize("kind", ["np", "pt"])
def test_a_tokenizers_batch(kind):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1, "c": 2}, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenize = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="a")
    table = cg.nn.Embedding.from_pretrained(cg.tensor([[1.0], [10], [100]]))

    def total(input_ids, attention_mask, **others):
        return (table(input_ids)[..., 0] * attention_mask).sum()

    counted = Counted(lambda batch: total(**batch))
    batches = (tokenize(x, padding=True, return_tensors=kind) for x in (["a b", "c"], ["c c", "b"]))
    assert [counted.call(batch).item() for batch in batches] == [111, 210] and len(counted.traces) == 1
    with pytest.raises(NotImplementedError, match="only the items"):
        cg.compile(lambda batch: batch.word_ids(0))(tokenize(["a"], return_tensors=kind))


def test_an_exported_function_takes_a_mapping_by_its_items(tmp_path):
    def double(batch):
        return batch["x"] * (1 + cg.compiler.is_exporting())

    cg.export(tmp_path / "m.vmfb", {"double": (double, (collections.UserDict(x=cg.ones(1)),))})
    assert cg.load_module(tmp_path / "m.vmfb").double({"x": np.ones(1, np.float32)}).tolist() == [2]


def test_a_distribution_goes_in_and_comes_out():
    Normal = cg.distributions.Normal
    counted = Counted(lambda prior: Normal(prior.mean * 2, prior.stddev))
    for mean in (cg.tensor(1.0, requires_grad=True), cg.tensor(3.0, requires_grad=True)):
        counted.call(Normal(mean, 1.0)).log_prob(cg.zeros(())).backward()
        assert mean.grad == -4 * mean
    assert len(counted.traces) == 1
