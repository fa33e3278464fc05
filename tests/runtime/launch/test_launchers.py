"""Tasks of srun and mpirun. Real processes get the variables that those launchers would set."""

import os
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import dscc
from dscc.cli import app
from dscc.runtime.comm.rendezvous import Route, reachable_address
from dscc.runtime.spec.errors import DsccError, RunError
from dscc.runtime.system.launchers import current_task, first_host, meeting_place
from tests.commands.test_cli import SHORT, TINY, metrics
from tests.models.tiny import LM
from tests.support.harness import compiled, run_program, run_ranks, sgd_config, share, tokens

TORCHRUNS = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def sbatch(tasks=4):
    job = {"SLURM_JOB_ID": os.getppid(), "SLURM_JOB_NODELIST": "gpu[08-11]", "SLURM_SUBMIT_DIR": "/"}
    return job | {"SLURM_NTASKS": tasks, "SLURM_PROCID": 0, "SLURM_LOCALID": 0}


def srun(rank, world, hosts="localhost", nodes=1, step=0):
    own = {"SLURM_STEP_ID": step, "SLURM_STEP_NUM_TASKS": world, "SLURM_PROCID": rank}
    where = {"SLURM_STEP_NODELIST": hosts, "SLURM_STEP_NUM_NODES": nodes, "SLURM_LOCALID": rank % (world // nodes)}
    return sbatch(world) | own | where


def mpi(prefix, rank, world, local_world=None):
    local_world = local_world or world
    values = {"RANK": rank, "SIZE": world, "LOCAL_RANK": rank % local_world, "LOCAL_SIZE": local_world}
    return {f"{prefix}_COMM_WORLD_{name}": value for name, value in values.items()}


open_mpi, mvapich = partial(mpi, "OMPI"), partial(mpi, "MV2")


def hydra(rank, world):
    return {"PMI_RANK": rank, "PMI_SIZE": world, "MPI_LOCALRANKID": rank, "MPI_LOCALNRANKS": world}


def torchrun(rank, world):
    return {"RANK": rank, "WORLD_SIZE": world, "LOCAL_RANK": rank, "TORCHELASTIC_RUN_ID": "none"}


@pytest.fixture
def under(monkeypatch):
    def task(variables):
        monkeypatch.setattr(os, "environ", {name: str(value) for name, value in variables.items()})
        return current_task()

    yield task
    monkeypatch.undo()


TASKS = {
    "nothing": ({}, None),
    "srun": (srun(5, 8, "gpu[1-2]", 2), (5, 8, 1)),
    "a step of part of a job": (srun(1, 2) | {"SLURM_NTASKS": 8}, (1, 2, 1)),
    "srun with PMI": (srun(3, 4, "gpu[1-2]", 2) | {"PMI_RANK": 3, "PMI_SIZE": 4, "PMIX_RANK": 3}, (3, 4, 1)),
    "a container": ({"SLURM_PROCID": 0, "SLURM_NTASKS": 2, "MASTER_ADDR": "gpu1"}, (0, 2, None)),
    "a batch script": (sbatch(), None),
    "a batch script with exports": (sbatch() | {"MASTER_ADDR": "gpu08", "WORLD_SIZE": 4}, None),
    "salloc": ({"SLURM_JOB_ID": 7, "SLURM_NTASKS": 4}, None),
    "salloc's interactive step": (srun(0, 4, step=4294967290), None),
    "the only task of srun": (srun(0, 1) | {"SLURM_NTASKS": 8}, None),
    "the only task of mpirun": (sbatch() | open_mpi(0, 1), None),
    "srun torchrun": (srun(1, 2) | torchrun(5, 16), (5, 16, 5)),
    "srun torchrun, each by itself": (srun(1, 2) | torchrun(0, 1), (0, 1, 0)),
    "mpirun torchrun": (open_mpi(0, 1) | torchrun(1, 2), (1, 2, 1)),
    "a wrapper that agrees": (srun(3, 4, "gpu[1-2]", 2) | {"RANK": 3, "WORLD_SIZE": 4}, (3, 4, 1)),
    "mpirun from a batch script": (sbatch() | open_mpi(3, 4, 2), (3, 4, 1)),
    "mpirun through its daemon's step": (srun(1, 2) | hydra(3, 4), (3, 4, 3)),
    "MVAPICH": (mvapich(2, 4, 2) | {"PMI_RANK": 2, "PMI_SIZE": 4}, (2, 4, 0)),
    "DeepSpeed's runner on PMIx": ({"PMIX_RANK": 3, "PALS_LOCAL_RANKID": 1, "WORLD_SIZE": 4}, (3, 4, 1)),
}


@pytest.mark.parametrize(("variables", "expected"), TASKS.values(), ids=TASKS)
def test_a_process_knows_whether_it_is_a_rank_and_which(variables, expected, under):
    task = under(variables)
    assert (task and (task.rank, task.world, task.local_rank)) == expected


def test_a_command_typed_under_srun_pty_is_no_rank():
    script = "from dscc.runtime.system.launchers import launched; raise SystemExit(10 + launched())"
    variables = os.environ | {name: str(x) for name, x in (srun(0, 4) | {"SLURM_PTY_PORT": 1}).items()}
    ends = os.openpty()
    run = partial(subprocess.run, [sys.executable, "-c", script], env=variables, stdin=ends[1], timeout=60)
    statuses = run().returncode, run(start_new_session=True).returncode
    for end in ends:
        os.close(end)
    assert statuses == (10, 11)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (srun(1, 2) | {"SLURM_PROCID": "one"}, "SLURM_PROCID must be a whole number from 0, not 'one'"),
        (open_mpi(2, 2), "OMPI_COMM_WORLD_RANK must be a whole number from 0 to 1"),
        ({"RANK": 0, "WORLD_SIZE": 0}, "WORLD_SIZE must be a whole number from 1"),
        ({"PMI_RANK": 1}, "PMI_SIZE is not set"),
        ({"PMIX_RANK": 1}, "WORLD_SIZE is not set"),
        (srun(1, 2) | {"RANK": 0, "WORLD_SIZE": 2}, "RANK is 0, but srun has started this process as task 1 of 2"),
        (hydra(1, 2) | {"RANK": 0, "WORLD_SIZE": 1, "LOCAL_RANK": 0}, "WORLD_SIZE is 1, but MPICH"),
        (srun(1, 2) | {"MASTER_PORT": 70000}, "MASTER_PORT must be a whole number from 1 to 65535"),
        (srun(1, 2) | {"MASTER_ADDR": "gpu[1-2]"}, "MASTER_ADDR must be one host"),
        (srun(1, 2, "gpu[1-", 2), "cannot read Slurm's list of hosts"),
        (srun(1, 2, "b,a", 2) | {"SLURM_DISTRIBUTION": "arbitrary"}, "MASTER_ADDR does not tell it"),
        (sbatch() | open_mpi(1, 4, 2), "mpirun -x MASTER_ADDR=HOST"),
    ],
)
def test_variables_that_make_no_sense_are_refused(variables, message, under, monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(DsccError, match=message):
        meeting_place(under(variables))


@pytest.mark.parametrize(
    ("hosts", "first"),
    [
        ("gpu[08-11,14]", "gpu08"),
        ("a.b-c,gpu[1-2]", "a.b-c"),
        ("r[2,4-5]n[007-009]-ib,fat1", "r2n007-ib"),
        ("ip-10-0-1-[5,17]", "ip-10-0-1-5"),
    ],
)
def test_the_first_host_of_a_slurm_list(hosts, first):
    assert first_host(hosts) == first


def test_the_tasks_of_a_launch_meet_at_one_place_and_other_launches_elsewhere(under):
    def place(variables):
        return meeting_place(under(variables | {"SLURM_JOB_ID": variables.get("job", 41)}))

    assert place(srun(0, 4, "gpu[08-09]", 2)) == place(srun(3, 4, "gpu[08-09]", 2))
    assert place(srun(3, 4, "gpu[08-09]", 2))[0] == "gpu08"
    launches = [srun(0, 2), srun(0, 2, step=1), srun(0, 2) | {"job": 42}]
    launches += [open_mpi(0, 2) | {"PMIX_NAMESPACE": name} for name in (1, 2)]
    assert {host for host, _ in map(place, launches)} == {"127.0.0.1"}
    assert len(set(map(place, launches))) == len(launches)
    assert place(srun(1, 2) | {"MASTER_ADDR": "head", "MASTER_PORT": 1234}) == ("head", 1234)
    assert place(open_mpi(1, 4, 2) | {"MASTER_ADDR": "head"}) == ("head", 29500)


def test_a_master_whose_name_leads_to_its_loopback_listens_where_the_others_reach_it():
    beside, afar = Route("127.0.0.1", "127.0.1.1"), Route("192.0.2.2", "192.0.2.1")
    assert [reachable_address([beside, afar], rank) for rank in range(2)] == ["192.0.2.1", "192.0.2.2"]
    assert reachable_address([beside, beside], 1) == "127.0.0.1"


def become(launcher):
    """From a rank of dscc's own launcher to a task of another."""
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    for name in TORCHRUNS:
        del os.environ[name]
    os.environ |= {name: str(value) for name, value in launcher(rank, world).items()}


def command_under(launcher, *arguments):
    become(launcher)
    with pytest.raises(SystemExit) as end:
        app(list(map(str, arguments)), prog_name="dscc")
    return end.value.code


def test_the_tasks_of_srun_train_one_run(tmp_path, capfd):
    train = "train", TINY, "--plan", "tp1", *SHORT, "--out"
    assert run_ranks(partial(command_under, srun, *train, tmp_path / "joined"), 2) == [0, 0]
    out = capfd.readouterr().out
    assert out.count("on 2 ranks") == 1 and out.count("step 3/3") == 1
    assert run_ranks(partial(command_under, torchrun, *train, tmp_path / "alone"), 1) == [0]
    assert metrics(tmp_path / "joined", "loss") == pytest.approx(metrics(tmp_path / "alone", "loss"), rel=1e-4)

    assert run_ranks(partial(command_under, srun, "export", tmp_path / "joined", "-o", tmp_path / "out"), 2) == [0, 0]
    assert capfd.readouterr().out.count("wrote step 3") == 1


def test_the_only_task_of_mpirun_starts_its_own_ranks(ranks, monkeypatch, capfd):
    for name, value in (sbatch() | open_mpi(0, 1)).items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(SystemExit) as end:
        app(["train", str(TINY), "--plan", "tp2", "--steps", "1", "--seq-len", "4"], prog_name="dscc")
    assert end.value.code == 0 and "on 2 ranks" in capfd.readouterr().out


def step_under(launcher, program):
    become(launcher)
    module = program.module()
    engine = dscc.initialize(program, config=sgd_config())
    return module.dp_size, engine.rank, str(engine.device), engine.train_batch(share(engine, tokens())).item()


def only_pmi(rank, world):
    return {"PMI_RANK": rank, "PMI_SIZE": world, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": os.environ["FREE_PORT"]}


@pytest.fixture
def port(monkeypatch):
    """Bound, so that nothing else is given it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        monkeypatch.setenv("FREE_PORT", str(holder.getsockname()[1]))
        yield holder


@pytest.mark.cuda
@pytest.mark.parametrize("launcher", [hydra, only_pmi])
def test_the_tasks_of_mpirun_train_together_from_python_on_a_device_each(launcher, port):
    torch.manual_seed(0)
    loss = pytest.approx(LM()(**tokens()).item(), rel=1e-5)
    results = run_program(partial(step_under, launcher), compiled(LM, "dp2"), LM)
    assert results == [(2, 0, "cuda:0", loss), (2, 1, "cuda:1", loss)]


def step_seeing_one_gpu(uuids, program):
    torch.cuda.device_count = lambda: 1
    torch.cuda.get_device_properties().uuid = uuids[int(os.environ["RANK"])]
    return step_under(open_mpi, program)[2]


@pytest.mark.cuda
def test_a_task_that_is_shown_one_gpu_takes_it_unless_it_is_anothers(standin):
    program = compiled(LM, "dp2zero3")
    assert run_program(partial(step_seeing_one_gpu, "ab"), program, LM) == ["cuda:0", "cuda:0"]
    with pytest.raises(DsccError, match="ranks 0 and 1 would share the GPU a"):
        run_program(partial(step_seeing_one_gpu, "aa"), program, LM)


def first_of_two(rank, world):
    return only_pmi(0, 2) | {"DSCC_TIMEOUT": 1}


def rankless(rank, world):
    return {"WORLD_SIZE": 2}


def test_a_task_without_its_peers_never_trains_alone(port):
    program = compiled(LM, "tp1")
    with pytest.raises(RunError, match=r"the 2 ranks did not all meet at 127\.0\.0\.1"):
        run_program(partial(step_under, first_of_two), program, LM)
    with pytest.raises(DsccError, match="WORLD_SIZE is 2, but nothing tells this process its rank"):
        run_program(partial(step_under, rankless), program, LM)
    port.listen()
    with pytest.raises(DsccError, match=r"cannot listen on port \d+, which is in use"):
        run_program(partial(step_under, first_of_two), program, LM)


def test_only_the_launchers_file_reads_the_ranks_variables():
    files = (file for layer in ("dscc", "compiler", "runtime") for file in (TINY.parents[2] / layer).rglob("*.py"))
    reads = [f'{call}"{name}"' for name in ("RANK", "WORLD_SIZE") for call in ("environ.get(", "environ[", "getenv(")]
    assert [file.name for file in files if any(read in Path.read_text(file) for read in reads)] == []
