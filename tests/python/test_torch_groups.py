import muster
import pytest
import torch
import torch.distributed as dist
from muster import _groups
from ranks import on_ranks, world
from torch.distributed.device_mesh import init_device_mesh


def mean_rank(group):
    return muster.aggregate_loss(torch.tensor(float(dist.get_rank())), 1, group).item()


@on_ranks(4)
def test_each_group_of_a_mesh_is_its_own_and_errors_give_ranks_in_the_job(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "ep"))
    assert mean_rank(mesh.get_group("dp")) == [1, 2, 1, 2][rank]
    assert mean_rank(mesh.get_group("ep")) == [0.5, 0.5, 2.5, 2.5][rank]
    experts = muster.ExpertParallel(2, mesh.get_group("ep"))
    with pytest.raises(muster.ArgumentError, match=f"on rank {rank | 1}:"):
        experts.dispatch(torch.ones(1, 1), torch.tensor([[7 * (rank % 2)]]), torch.ones(1, 1))


@on_ranks(3)
def test_only_the_members_take_part(rank):
    group = dist.new_group([0, 2])
    if rank == 1:
        with pytest.raises(muster.ArgumentError, match="that this rank is in"):
            mean_rank(group)
    else:
        assert mean_rank(group) == 1


@on_ranks(3)
def test_keys_left_in_the_store_by_an_earlier_start_do_no_harm(rank):
    for _ in range(3):
        assert mean_rank(world()) == 1
        _groups._of_torch.clear()
