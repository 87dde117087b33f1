"""One search: runs schedules until one fails or the budget is spent, then shrinks and explains."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from math import inf

from racecheck.errors import UsageError
from racecheck.explore.control import Control
from racecheck.explore.narrate import Labeller, Narrator
from racecheck.explore.options import DEFAULT_SECONDS, Options
from racecheck.explore.primitives.clocks import real_seconds as _clock
from racecheck.explore.runtime import Runtime
from racecheck.explore.shrink import Shrinker
from racecheck.explore.strategies.auto import Portfolio
from racecheck.explore.strategies.base import Strategy
from racecheck.explore.strategies.dpor import Dpor
from racecheck.explore.strategies.replay import Replay, Switch, switches_of
from racecheck.explore.tasks import Failure
from racecheck.explore.tokens import Token, subject_of
from racecheck.findings.model import Exploration, Finding

SECONDS_TO_SHRINK = 2.0
SECONDS_BETWEEN_PROGRESS = 5.0
TRIES = 8
"""How often a schedule of an unsteady test is run before it is taken not to fail."""
WARM_UPS = 2
LEAST_PATIENCE = 2.0
"""The seconds that one schedule may take, however small the budget."""
SCHEDULES_IN_HAND = 3
"""Before a timeout, there must be time to run one more schedule, and to confirm and draw its failure."""
SHARE_TO_SEARCH, SHARE_TO_SHRINK = 0.6, 0.8
"""Of the time until a timeout."""


class StaleToken(UsageError):
    """A replay token that no longer fits the code."""


@dataclass
class Result:
    """What a search found, and how much it covered."""

    schedules: int = 0
    """Every run that the search started, abandoned ones too, but not those that shrank a failure."""
    exhaustive: bool = False
    """Whether every distinct schedule was covered."""
    findings: list[Finding] = field(default_factory=list)
    strategy: str = "auto"
    seconds: float = 0.0
    notes: list[str] = field(default_factory=list)
    """What escaped control, and why the search is not exhaustive."""

    def exploration(self, test: str | None = None) -> Exploration:
        return Exploration(
            test, self.strategy, self.schedules, self.exhaustive, self.seconds, tuple(self.notes)
        )


class Search:
    """Searches `body`, which must be instrumented already. Run it inside `with search.control:`.

    `subject` ties tokens to one test. `reset=False` suits a body that builds all its own state, and
    is much cheaper to start. With `races`, the detector must be on, and its findings in every schedule
    are collected. `on_schedule` sees each schedule that the search proper ran and that passed.
    """

    def __init__(
        self,
        body: Callable[[], object],
        options: Options,
        *,
        cleanup: Callable[[], object] | None = None,
        subject: str = "",
        reset: bool = True,
        races: bool = False,
        interrupts: tuple[type[BaseException], ...] = (),
        try_first: str | None = None,
        shrink_seconds: float = SECONDS_TO_SHRINK,
        replay_command: Callable[[str], str] = "racecheck.explore(..., replay={!r})".format,
        label: Labeller | None = None,
        portfolio: Portfolio | None = None,
        before_schedule: Callable[[], object] | None = None,
        on_schedule: Callable[[Runtime], object] | None = None,
        progress: Callable[[int, float], object] | None = None,
    ) -> None:
        self._body, self._cleanup, self._options = body, cleanup, options
        self._races, self._label, self._shrink_seconds = races, label, shrink_seconds
        self._before_schedule, self._on_schedule, self._progress = before_schedule, on_schedule, progress
        self._replay_command = replay_command
        self._replaying = options.replay is not None
        self._portfolio = portfolio or Portfolio(options.strategy, options.seed or 0)
        self._token = Token((), subject_of(subject), (options.seed or 0) % 2**32, round(options.skip, 3))
        given = Token.parse(options.replay or try_first) if options.replay or try_first else None
        if given and self._replaying:
            self._token = given
        elif given and (given.seed, given.skip) != (self._token.seed, self._token.skip):
            given = None
        self._opening = Replay(given.switches) if given else self._portfolio.next()
        self._narrator: Narrator | None = None
        self._passing: list[Switch] | None = None
        self._unrepeatable: Finding | None = None
        self._race_keys: set[object] = set()
        self._warm_ups = 0
        self._began = self._schedule_began = _clock()
        self._schedule_took = 0.0
        self._timeout = (self._began, inf)
        self.control = Control(
            reset=reset,
            skip=self._token.skip,
            seed=self._token.seed,
            interrupts=interrupts,
            whole_signals=given.whole_signals if given else portfolio is None,
        )
        self._seconds = options.seconds or (inf if options.schedules else DEFAULT_SECONDS)
        self.result = Result(strategy="replay" if self._replaying else options.strategy)
        self.failure: Failure | None = None
        """The failure that is reported, with its exception."""
        self.escape: str | None = None
        """Why not even one schedule could run under control. The caller should run the body plainly."""

    def begin(self, dormant: bool = False) -> Runtime:
        """Start the first schedule, for a caller that runs its parts itself and hands it to `run`."""
        return self._begin(self._opening, self._replaying, dormant)

    def end_within(self, seconds: float) -> None:
        """Fit the search into the time that the test has left, whatever the budget."""
        self._schedule_began = _clock()  # Wider fixtures will not be set up again.
        self._timeout = (self._schedule_began, seconds)
        if runtime := self.control.runtime:
            runtime.overrun.times_out_in(seconds)

    def _has_time(self, share: float, schedules: int = SCHEDULES_IN_HAND) -> bool:
        since, seconds = self._timeout
        spent = _clock() - since
        return spent < share * seconds and spent + schedules * self._schedule_took < 0.9 * seconds

    def run(self, first: Runtime | None = None) -> Result:
        runtime = self._end(first) if first else self._schedule(self._opening, self._replaying)
        self.result.schedules = 1
        if runtime.escape or (
            runtime.failure
            and runtime.failure.in_cleanup
            and not runtime.deviations
            and runtime.failure.exception
        ):
            self.escape = (
                runtime.escape
                or f"its cleanup fails under control: {runtime.failure and runtime.failure.message}"
            )
            self.result.strategy = "none"
            self.note(f"run once, on real threads, because {self.escape}")
        elif self._replaying:
            self._replay(runtime)
        else:
            self._search(runtime)
        self.result.seconds = round(_clock() - self._began, 3)
        return self.result

    def note(self, text: str) -> None:
        if text not in self.result.notes:
            self.result.notes.append(text)

    def _begin(self, strategy: Strategy, narrated: bool, dormant: bool = False) -> Runtime:
        self._narrator = Narrator(self._label) if narrated else None
        # A schedule that is repeated has been seen to end, and must end again.
        is_new = not isinstance(strategy, Replay)
        self.control.patience_seconds = max(self._seconds, LEAST_PATIENCE) if is_new else inf
        wary = isinstance(strategy, Dpor) and not self.result.notes
        if self.result.notes:
            self.control.call_watch.stop()
        runtime = self.control.begin(strategy, self._narrator, dormant, wary)
        self._schedule_began = _clock()
        if is_new:
            runtime.overrun.times_out_in(sum(self._timeout) - self._schedule_began)
        if self._narrator:
            self._narrator.runtime = runtime
        return runtime

    def _end(self, runtime: Runtime) -> Runtime:
        self.control.end(runtime, self._cleanup)
        if self._races:
            self._collect_races(runtime)
        self._schedule_took = _clock() - self._schedule_began
        return runtime

    def _schedule(self, strategy: Strategy, narrated: bool = False) -> Runtime:
        if self._before_schedule:
            self._before_schedule()
        runtime = self._begin(strategy, narrated)
        runtime.call(self._body)
        return self._end(runtime)

    def _collect_races(self, runtime: Runtime) -> None:
        from racecheck.detect.detector import detector

        for finding in detector.findings():
            key = (
                finding.kind,
                finding.severity,
                frozenset((each.file, each.line) for each in finding.accesses),
            )
            if key not in self._race_keys:
                self._race_keys.add(key)
                self.result.findings.append(self._with_token(finding, switches_of(runtime)))
        detector.checkpoint()

    def _with_token(self, finding: Finding, switches: list[Switch]) -> Finding:
        whole = self.control.used_signals
        token = str(replace(self._token, switches=tuple(switches), whole_signals=whole))
        cure = f"{finding.cure} To run this schedule again:\n{self._replay_command(token)}"
        return replace(finding, replay=token, cure=cure.lstrip())

    # Searching.

    def _search(self, runtime: Runtime) -> None:
        options, result = self._options, self.result
        # The first schedule is the test's ordinary run, with its imports, and is not charged.
        began = _clock()
        next_progress = SECONDS_BETWEEN_PROGRESS
        strategy = self._opening
        while self._goes_on_after(strategy, runtime):
            elapsed = _clock() - began
            if elapsed >= self._seconds or result.schedules == options.schedules:
                self.note("the budget was spent, and other schedules may still fail")
                break
            # The first schedule's time says little, since it includes imports.
            if not self._has_time(SHARE_TO_SEARCH, SCHEDULES_IN_HAND if result.schedules > 1 else 1):
                self.note(
                    "the search was cut short to fit the test's timeout, and other schedules may still fail"
                )
                break
            if self._progress and elapsed >= next_progress:
                next_progress = elapsed + SECONDS_BETWEEN_PROGRESS
                self._progress(result.schedules, elapsed)
            strategy = self._portfolio.next()
            result.schedules += 1
            runtime = self._schedule(strategy)
        if self._unrepeatable and not self.failure:
            result.findings.append(self._unrepeatable)

    def _goes_on_after(self, strategy: Strategy, runtime: Runtime) -> bool:
        for limit in runtime.limits:
            self.note(limit)
        if runtime.escape:
            self.note(f"the search stopped because in one schedule {runtime.escape}")
            return False
        if runtime.failure:
            return not self._explain(runtime)
        if self._passing is None:
            self._passing = switches_of(runtime)
        if self._on_schedule:
            self._on_schedule(runtime)
        if self._races and any(finding.severity == "error" for finding in self.result.findings):
            return False
        if len(runtime.tasks) == 1 and self.result.schedules == 1:
            self.result.exhaustive = not self.result.notes
            return False
        self._portfolio.passed(strategy, runtime)
        return not (isinstance(strategy, Dpor) and strategy.finished) or self._goes_on_without(
            strategy, runtime
        )

    def _goes_on_without(self, dpor: Dpor, runtime: Runtime) -> bool:
        if dpor.diverged_at is not None:
            self._token = replace(self._token, unsteady=True)
            self._warm_ups += 1
            if self._warm_ups in (1, WARM_UPS + 1):
                self.note(self._describe_divergence(dpor, runtime))
            if self._warm_ups <= WARM_UPS:
                self._portfolio.restart()
                return True
        elif dpor.gave_up and self._options.strategy == "dpor":
            self.note("a schedule has too many races for dpor, so schedules were sampled instead")
        self.result.exhaustive = dpor.complete and not self.result.notes
        if not dpor.complete and dpor.diverged_at is None and not dpor.gave_up:
            self.note("some orders that dpor planned could not be followed, so schedules were sampled too")
        # Sampling cannot add to a complete search unless something was missed.
        return not self.result.exhaustive and not (dpor.complete and self._options.strategy == "dpor")

    def _describe_divergence(self, dpor: Dpor, runtime: Runtime) -> str:
        index = dpor.diverged_at or 0
        self._schedule(Replay(switches_of(runtime)), narrated=True)
        assert self._narrator
        where = f"first at step {index + 1}, after {self._narrator.describe(index - 1)}"
        if self._warm_ups == 1:
            return (
                f"the test is not deterministic: two runs of one schedule differed, {where}."
                " Look for hash order, randomness, real I/O, or a cache that only the first run fills"
            )
        return f"runs kept differing, {where}, so schedules were sampled instead"

    # Failures.

    def _explain(self, failed: Runtime) -> bool:
        """Shrink and report a failure. Returns whether that settles the search."""
        assert failed.failure
        if self._is_spoilt(failed):
            return True
        first = self._token if self.result.schedules == 1 else None
        deadline = _clock() + self._shrink_seconds
        shrunk = Shrinker(
            failed, self._schedule, lambda: _clock() < deadline and self._has_time(SHARE_TO_SHRINK)
        ).shrink()
        for switches in (shrunk, switches_of(failed)):
            for _ in range(TRIES):
                if not self._has_time(1, 1):
                    self._token = first or self._token
                    return self._report_undrawn(
                        failed, "the test's timeout left no time to draw the schedule"
                    )
                again = self._schedule(Replay(switches), narrated=True)
                if again.failure and again.failure.signature == failed.failure.signature:
                    return self._report(again)
                self._token = replace(self._token, unsteady=True)
        if first:
            # Only that run began from the true state, as a replay in a new process will.
            self._token = first
            self.control.give_up_on_reset()
            return self._report_undrawn(
                failed,
                "the first schedule failed and did not fail alike again in this process, so it is not drawn",
            )
        self.note("the test is not deterministic: a schedule failed, and passed when it was run again")
        self._unrepeatable = self._unrepeatable or self._finding(failed.failure, switches_of(failed))
        return False

    def _is_spoilt(self, failed: Runtime) -> bool:
        """Whether the test now fails in the schedule that it passed in at first."""
        assert failed.failure
        if self._passing is None or not all(self._schedule(Replay(self._passing)).failure for _ in range(3)):
            return False
        self.control.give_up_on_reset()
        self.note(
            "the test cannot be repeated, so it was not searched: a schedule that passed fails when it"
            f" runs again ({failed.failure.message.splitlines()[0]}). It keeps state that we cannot reset,"
            " in a file or in code that is not instrumented"
        )
        return True

    def _report(self, runtime: Runtime) -> bool:
        assert runtime.failure and self._narrator
        self.failure = runtime.failure
        finding = self._finding(runtime.failure, switches_of(runtime))
        self.result.findings.insert(0, replace(finding, schedule=self._narrator.steps()))
        return True

    def _report_undrawn(self, failed: Runtime, why: str) -> bool:
        assert failed.failure
        self.failure = failed.failure
        self.result.findings.insert(0, self._finding(failed.failure, switches_of(failed)))
        self.note(why)
        return True

    def _finding(self, failure: Failure, switches: list[Switch]) -> Finding:
        finding = Finding(failure.kind, "error", failure.location, failure.message, failure.accesses)
        return self._with_token(finding, switches)

    def _replay(self, runtime: Runtime) -> None:
        replay = self._opening
        assert isinstance(replay, Replay)
        for _ in range(TRIES - 1):
            if runtime.failure or (replay.first_missed() is None and not self._token.unsteady):
                break
            runtime = self._schedule(replay, narrated=True)
            self.result.schedules += 1
        assert self._narrator
        missed = replay.first_missed()
        if missed is not None:
            switch = replay.switches[missed]
            names = {task.number: task.name for task in runtime.tasks}
            source, to = (
                names.get(each, f"thread {each}, which never started") for each in (switch.thread, switch.to)
            )
            agreed = self._narrator.describe(replay.last_made_at - 1) if missed else "the start of the test"
            diagnosis = (
                "the replay token no longer fits the code: the first step that differed is switch"
                f" {missed + 1} of {len(replay.switches)}, from {source} to {to}, whose place never came."
                f" The run agreed with the token up to {agreed}. Either the code has changed or the test is"
                " not deterministic; search again for a new token"
            )
            if not runtime.failure:
                raise StaleToken(diagnosis)
            self.note(diagnosis)
        if runtime.failure:
            self._report(runtime)
        else:
            self.note("only the replayed schedule was run, and it passed")
