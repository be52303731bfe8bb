"""PyTorch's tensors in recycled shared memory, with its own sharing as the control."""

import sys
from pathlib import Path

import pytest

from support import COMMAND, python

pytestmark = pytest.mark.torch

CASES = str(Path(__file__).with_name("sharing_cases.py"))
RUN = [COMMAND, "run", "--"]


def run_cases(how, *cases, launcher=(), before=(), env=None):
    command = [sys.executable, *before, CASES, how, *cases]
    return python(f"import os; os.execv({sys.executable!r}, {command})", launcher, env).split()


@pytest.mark.parametrize("how", ["plain", "install", "run"])
def test_it_behaves_as_pytorchs_sharing_does(how):
    assert len(run_cases(how, "like_pytorch", launcher=RUN if how == "run" else ())) == 7


def test_memory_is_reused_and_given_back():
    assert len(run_cases("install", "ours")) == 8


def test_the_ranks_of_torchrun_use_it():
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    quiet = {"OMP_NUM_THREADS": "1"}
    case = "a_collate_of_its_own_gets_zeros"
    assert "".join(run_cases("run", case, launcher=RUN, before=torchrun, env=quiet)) == case * 2


def test_it_can_be_turned_off():
    off = {"TENSALLOC_SHARING": "off"}
    cases = ["a_collate_of_its_own_gets_zeros", "a_tensor_over_a_shared_storage_is_not_moved"]
    assert run_cases("plain", *cases, launcher=RUN, env=off) == cases


def test_it_waits_for_pytorch_and_stands_aside_from_one_that_it_cannot_verify():
    python("""
import sys, pytest, tensalloc
from multiprocessing.reduction import ForkingPickler

assert tensalloc.install().sharing and "torch" not in sys.modules
tensalloc._native.knows_torch = lambda *_: False
with pytest.warns(tensalloc.InstallWarning, match="left torch.multiprocessing alone"):
    import torch
with pytest.warns(tensalloc.InstallWarning):
    report = tensalloc.install()
assert not report.sharing and "torch.multiprocessing" in report.skipped
tensor = ForkingPickler.loads(ForkingPickler.dumps(torch.ones(3)))
assert tensor.sum() == 3 and tensor.untyped_storage()._get_shared_fd() > 0
""")
