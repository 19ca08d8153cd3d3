"""A script that keeps PyTorch for its data sets and its published weights."""

import torch
from mirror import assert_same

import compiled_grad as cg


def test_they_are_accepted_by_a_loader_a_compiled_step_and_load_state_dict():
    torch.manual_seed(0)
    theirs, mine = torch.nn.Linear(3, 2), cg.nn.Linear(3, 2)
    mine.load_state_dict(dict(theirs.named_parameters()))
    points, labels = torch.randn(3, 4).T, torch.tensor([0, 1, 1, 0])
    loss = cg.compile(lambda x, y: cg.nn.functional.cross_entropy(mine(x), y))
    (batch,) = cg.utils.data.DataLoader(torch.utils.data.TensorDataset(points, labels), batch_size=4)
    assert all(isinstance(part, cg.Tensor) for part in batch)
    expected = torch.nn.functional.cross_entropy(theirs(points), labels)
    assert_same([loss(*batch), loss(points, labels)], [expected] * 2, 1e-6)


def test_copy_takes_one_of_any_dtype_and_strides():
    source = torch.arange(6, dtype=torch.bfloat16).view(3, 2).T.requires_grad_()
    assert cg.zeros(2, 3).copy_(source).tolist() == [[0, 2, 4], [1, 3, 5]]
