"""One task of a sweep's Slurm array: run a job, and requeue it if Slurm cut it short. Started by sweeping/slurm.py."""

import os
import re
import shlex
import signal
import socket
import time
from pathlib import Path

from ..core.console import say
from .job import STOP_SIGNALS, Job, SweepError, caught_signals
from .slurm import read_plan, slurm


def should_requeue(task: str, signals: list[int]) -> bool:
    """Pre-emption and scancel both send SIGTERM, so only the job's record tells them apart."""
    record = slurm("scontrol", "show", "job", task)
    out_of_time = signal.SIGUSR1 in signals and "JobState=RUNNING" in record
    return out_of_time or bool(re.search(r"\bReason=TimeLimit|\bPreemptTime=(?!None)", record))


def has_ranks(job: Job) -> bool:
    return int(os.environ.get("SLURM_NTASKS", 1)) > 1 and b"DistributedRun" in job.script.read_bytes()


def rank_launcher() -> list[str]:
    """srun starts the ranks, with the variables that torchrun would set. Rank 0 is on this node, the job's first."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    cpus = os.environ.get("SLURM_CPUS_PER_TASK", "1")  # srun does not inherit it
    rank = "RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS"
    meeting = f"MASTER_ADDR={shlex.quote(socket.gethostname())} MASTER_PORT={port}"
    program = f'export {rank} {meeting}; exec "$@"'
    return ["srun", "--kill-on-bad-exit", f"--cpus-per-task={cpus}", "sh", "-c", program, "sh"]


def main(plan: Path) -> int:
    index = os.environ["SLURM_ARRAY_TASK_ID"]
    task = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{index}"  # the last task's own job id stands for the whole array
    with caught_signals(*STOP_SIGNALS) as signals:
        job = read_plan(plan)[int(index)]
        say(f"{job}, log: {job.log}")
        launcher = rank_launcher() if has_ranks(job) else []
        process = job.start(launcher=launcher)
        while process.poll() is None and not signals:
            time.sleep(0.2)
        stop = signal.SIGUSR1 if launcher else signal.SIGTERM  # srun passes on the first, and kills at the second
        process.send_signal(stop)  # the script saves a checkpoint, unless it has ended already
        status = process.wait()
        if status == 0:
            job.mark_finished()
            return 0
        say(f"exit status {status}")
        try:
            if signals and should_requeue(task, signals):
                slurm("scontrol", "requeue", task)
        except SweepError as error:  # as when Slurm has requeued it already
            say(str(error))
    return status if status > 0 else 128 - status
