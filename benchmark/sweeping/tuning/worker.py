"""Run trials, one after another: each is a run for every env and seed, and may be pruned at any evaluation."""

import statistics
import subprocess
import time

import optuna
from optuna.trial import Trial, TrialState

from ...core.configs import read_config
from ...core.console import say
from ...core.metrics import rows_with_tag
from ...reporting.run import make_curve
from ..job import Job, last_line
from .file import Search
from .study import counted_trials, next_trial, open_study

POLL_SECONDS = 0.3
PATIENCE = 3  # failed trials, and no other, before the search gives up
GRACE = 0.5  # the share of a trial's first run in which it is not pruned: early evaluations say little


class Ended(Exception):
    """A trial's end, other than its score. With no state, it was interrupted."""

    def __init__(self, state: TrialState | None, note: str) -> None:
        super().__init__(note)
        self.state = state


def evaluations(job: Job) -> list[tuple[int, float]]:
    try:
        rows = rows_with_tag((job.folder / "metrics.csv").read_bytes(), "eval/return")
    except (OSError, ValueError):  # it has only just begun
        return []
    return [(int(step), value) for step, _, value in make_curve(rows, "evaluation")] if len(rows) else []


class TrialRuns:
    def __init__(self, trial: Trial, search: Search, signals: list[int], gpu: str | None) -> None:
        self.trial = trial
        self.search = search
        self.signals = signals
        self.gpu = gpu
        self.finals: list[float] = []  # the score of each finished run
        self.reported = 0  # evaluations so far, over all the runs

    def score(self) -> float:
        for job in self.search.jobs(self.trial.params):
            self.run(job)
            self.finals.append(self.search.score(job, evaluations(job)[-1][1]))
        return statistics.fmean(self.finals)

    def run(self, job: Job) -> None:
        if job.is_finished():
            self.report(job, self.reported)
            return
        earlier = self.reported
        process = job.start(self.gpu)
        try:
            while process.poll() is None and not self.signals:
                time.sleep(POLL_SECONDS)
                self.report(job, earlier)
        finally:
            self.stop(process)
        if self.signals:
            raise Ended(None, "interrupted")
        if process.returncode:
            cause = last_line(job.log)
            if "NaN or infinite" in cause:  # as pruned, the sampler learns to keep away from it
                raise Ended(TrialState.PRUNED, "diverged")
            raise Ended(TrialState.FAIL, f"failed: {cause} (see {job.log})")
        job.mark_finished()
        self.report(job, earlier)

    def stop(self, process: subprocess.Popen[bytes]) -> None:
        """The run saves a checkpoint, unless a second signal comes."""
        process.terminate()
        while process.poll() is None:
            if len(self.signals) > 1:
                process.kill()
            time.sleep(0.05)

    def report(self, job: Job, earlier: int) -> None:
        """Each new evaluation, averaged with the finished runs. `earlier` is how many those had."""
        for step, value in evaluations(job)[self.reported - earlier :]:
            self.trial.report(statistics.fmean([*self.finals, self.search.score(job, value)]), self.reported)
            self.reported += 1
            if (self.finals or step > GRACE * budget(job)) and self.trial.should_prune():
                raise Ended(TrialState.PRUNED, "pruned")


def budget(job: Job) -> int:
    return read_config(job.folder)["args"]["total_timesteps"]


def is_hopeless(study: optuna.Study) -> bool:
    ended = [trial.state for trial in counted_trials(study) if trial.state.is_finished()]
    return len(ended) >= PATIENCE and set(ended) == {TrialState.FAIL}


def work(search: Search, signals: list[int], gpu: str | None = None) -> None:
    """Until there are enough trials, a signal comes, or every trial fails."""
    study = open_study(search)
    while not signals:
        with next_trial(study, search) as trial:
            if trial is None:
                return
            try:
                score = TrialRuns(trial, search, signals, gpu).score()
                note = f"score {score:.4g}"
                study.tell(trial, score)
            except Ended as ending:
                note = str(ending)
                if ending.state is not None:
                    trial.set_user_attr("note", note)
                    study.tell(trial, state=ending.state)
        flags = " ".join(f"{name}={shown(value)}" for name, value in search.flags(trial.params).items())
        say(f"trial {trial.number}: {flags}: {note}")
        if is_hopeless(study):
            return


def shown(value: object) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)
