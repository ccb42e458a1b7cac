"""What `endospore run` makes of Slurm's variables. tests/cluster has it on a real Slurm."""

import os
import socket
import threading

import pytest

from endospore.cli import main, slurm
from endospore.errors import UsageError
from endospore.launcher import agent
from endospore.launcher.launch_config import Rendezvous
from endospore.launcher.launcher_messages import Join
from endospore.launcher.membership import Membership
from tests.docs.pages import ROOT, blocks

STEP = {
    "SLURM_JOB_ID": "812",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NODELIST": "gpu[08-10]",
    "SLURMD_NODENAME": "gpu09",
    "SLURM_STEP_NUM_TASKS": "3",
    "SLURM_GTIDS": "1",
    "SLURM_LOCALID": "0",
    "SLURM_GPUS_ON_NODE": "4",
    "CUDA_VISIBLE_DEVICES": "0,1,2,3",
    "ENDOSPORE_TOKEN": "known only to the tests",
}


@pytest.fixture
def configured(monkeypatch):
    """Returns the configuration that these flags give in `STEP`, or the status if there is none."""

    def resolve(name, *_):
        if not name.startswith("gpu"):
            raise socket.gaierror

    def configure(*flags, **variables):
        found = []
        monkeypatch.setattr(agent, "launch", lambda config, **_: found.append(config))
        monkeypatch.setattr(os, "environ", {k: v for k, v in (STEP | variables).items() if v is not None})
        status = main(["run", *flags, __file__])
        return found[0] if found else status

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    return configure


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("node-1.example", "node-1.example"),
        ("a7,gpu[08-10,15],b", "a7 gpu08 gpu09 gpu10 gpu15 b"),
        ("n[9-10]", "n9 n10"),
        ("r[1-2]n[01,03]-ib", "r1n01-ib r1n03-ib r2n01-ib r2n03-ib"),
    ],
)
def test_node_lists_are_expanded(text, names):
    assert slurm.expand_nodes(text) == tuple(names.split())


@pytest.mark.parametrize("text", ["", "n[1-", "n[]", "n[3-1]", "a,,b", "n[1-999999999999]"])
def test_a_bad_node_list_is_named(text):
    with pytest.raises(UsageError, match="SLURM_STEP_NODELIST"):
        slurm.expand_nodes(text)


def test_the_step_gives_nodes_ranks_gpus_endpoint_and_id(configured):
    config, head = configured(), configured(SLURMD_NODENAME="gpu08")
    meeting = config.rendezvous
    assert (config.workers, config.run_id, meeting.least_nodes, meeting.most_nodes) == (
        4,
        "slurm-812.0",
        3,
        3,
    )
    assert (meeting.endpoint[0], meeting.node_rank, meeting.is_head) == ("gpu08", 1, False)
    assert head.rendezvous.is_head and (head.rendezvous.endpoint, head.token) == (
        meeting.endpoint,
        config.token,
    )
    assert configured(CUDA_VISIBLE_DEVICES="2").workers == configured(SLURM_GPUS_ON_NODE=None).workers == 1


def test_jobs_steps_and_requeues_meet_apart_and_a_requeue_keeps_the_id(configured):
    changes = {}, {"SLURM_RESTART_COUNT": "1"}, {"SLURM_STEP_ID": "1"}, {"SLURM_JOB_ID": "813"}
    configs = [configured(**change) for change in changes]
    assert len({config.rendezvous.endpoint for config in configs}) == 4
    assert [config.run_id for config in configs] == ["slurm-812.0"] * 2 + ["slurm-812.1", "slurm-813.0"]


def test_flags_and_their_variables_override_the_step(configured):
    config = configured("--nnodes=1", "--master-port=999", PET_NPROC_PER_NODE="2", PET_RDZV_ID="mine")
    assert (config.workers, config.run_id, config.rendezvous.endpoint) == (2, "mine", ("gpu08", 999))
    assert config.rendezvous.most_nodes == 1 and config.rendezvous.has_peers
    named = configured("--rdzv-endpoint=other:7").rendezvous
    assert (named.endpoint, named.most_nodes, named.is_head) == (("other", 7), 3, None)
    assert configured("--nnodes=2:8").rendezvous.most_nodes == 3
    assert configured().rendezvous.patience_s(have_met=True) == 15
    assert configured("--rdzv-conf=join_timeout=99").rendezvous.patience_s(have_met=True) == 99


@pytest.mark.parametrize(
    ("flags", "variables"),
    [
        (["--standalone"], {}),
        (["--nnodes=1", "--rdzv-endpoint=localhost:0", "--start-method=spawn"], {}),
        ([], {"SLURM_STEP_NODELIST": None}),
        ([], {"SLURM_STEP_ID": "4294967290"}),
        ([], {"SLURMD_NODENAME": "gpu77"}),
    ],
)
def test_outside_a_step_or_with_a_meeting_of_its_own_nothing_comes_from_slurm(configured, flags, variables):
    config = configured(*flags, **variables)
    assert (config.workers, config.rendezvous) == (1, Rendezvous()) and "slurm" not in config.run_id


def test_what_cannot_work_is_refused_with_the_cause(configured, capsys):
    assert configured("--nnodes=4") == 2 and "started this on 3" in capsys.readouterr().err
    assert configured(SLURM_JOB_ID="x") == 2 and "SLURM_JOB_ID" in capsys.readouterr().err
    assert configured("--status-file=/no/such/folder") == 2 and "--status-file" in capsys.readouterr().err


@pytest.mark.parametrize("confined", [False, True])
def test_the_first_task_takes_the_gpus_of_the_others_if_it_can_reach_them(configured, capsys, confined):
    variables = {"SLURM_JOB_ID": str(os.getpid()), "SLURM_STEP_NUM_TASKS": "6", "SLURM_GTIDS": "2,3"}
    share = b'{"task":1,"cpus":[],"gpus":["5"],"devices":{"CUDA_VISIBLE_DEVICES":["%d"]}}\n' % (not confined)

    def second_task():
        with socket.socket(socket.AF_UNIX) as channel:
            while channel.connect_ex(f"\0endospore-slurm-{os.getpid()}.0-0-1"):
                threading.Event().wait(0.01)
            channel.sendall(share)

    threading.Thread(target=second_task, daemon=True).start()
    config = configured(**variables, SLURM_STEP_GPUS="4", CUDA_VISIBLE_DEVICES="0")
    if confined:
        assert config == 2 and "--gpu-bind=none" in capsys.readouterr().err
    else:
        assert (config.workers, os.environ["CUDA_VISIBLE_DEVICES"]) == (2, "0,1")


def test_the_last_nodes_stand_by_and_replace_any_and_nobody_else_is_waited_for(configured):
    members = Membership(configured("--nnodes=2").rendezvous, now=0)
    for index in (0, 2, 1):
        assert members.verdict(now=1) == "keep"
        members.add(Join(f"node {index}", "", 4, index, ("host", index)), now=0)
    assert members.verdict(now=1) == "form"
    members.form()
    assert [join.node_rank for join in members.placed] == [0, 1]
    members.remove("node 1", now=100)
    assert members.fill_vacancies() and [join.node_rank for join in members.placed] == [0, 2]
    members.remove("node 2", now=200)
    assert [members.verdict(now) for now in (214, 215)] == ["keep", "give-up"]


def test_the_batch_script_in_the_docs_is_the_one_that_is_tested():
    script = (ROOT / "examples" / "slurm" / "train.sbatch").read_text()
    assert ("sh", script) in blocks(ROOT / "docs" / "slurm.md", "sh")
