"""Decides when a group's probes are attached, so that they cost no more than their budget.

A program that returns early still pays for the trap, so only detaching saves anything. This is a
token bucket of seconds: it fills at the budget's rate and hits drain it. A debt is repaid in full,
so the budget holds in the long run however late the agent looks.
"""

_BURST_SECONDS = 10.0  # A quiet group may save up this many seconds' allowance.
CYCLE_SECONDS = 0.4  # A hot group is attached about this often: once or more in every window.
_LONGEST_CHECK = 5.0  # The kernel wakes the agent sooner if the budget is spent.
_IDLE_CHECK = 60.0
_RESTED_SECONDS = 2.0  # The allowance with which a group comes back from a rest.
_NEGLIGIBLE = 0.0001  # Of the process's time. Such a group costs less attached than in looks.
_SHORTEST_CHECK = 0.002
_CHECK_IN_DEBT = 0.25  # No alarm is set then, and `shortest` may be lowered meanwhile.
_ATTACH_COST = 0.0002  # Patching the code and flushing the TLB also take the job's time.


class Budget:
    def __init__(
        self, share: float, shortest_exposure: float, now: float, cycle: float = CYCLE_SECONDS
    ) -> None:
        self._share, self._cycle = share, cycle
        self.shortest = shortest_exposure
        self._balance = share * _BURST_SECONDS
        self._checked_at = self._attached_at = self.next_check = now
        self._spending = 0.0  # Seconds per second, while attached.
        self._spent = 0.0  # Since it was attached.
        self.attached, self.is_resting = True, False

    @property
    def spare(self) -> float:
        """What hits may cost before `settle` is due again, or 0 if only `next_check` counts."""
        must_stay = self._checked_at - self._attached_at < self.shortest
        return 0.0 if must_stay and self._balance <= 0 else max(self._balance, _ATTACH_COST)

    @property
    def is_hot(self) -> bool:
        return self._spending > _NEGLIGIBLE

    def settle(self, cost: float, now: float, *, may_rest: bool = False) -> None:
        """Charges what hits cost since the last call, then updates `attached` and `next_check`."""
        elapsed, self._checked_at = now - self._checked_at, now
        earning = min(elapsed, _LONGEST_CHECK) if self.attached else elapsed
        self._balance += self._share * earning - cost
        self._spent += cost
        if self.attached and now > self._attached_at:
            # Over the whole stretch: the last check may have fallen inside a burst.
            self._spending = self._spent / (now - self._attached_at)
        restart = max(self._share * self._cycle, self._spending * self.shortest) + _ATTACH_COST
        saving = _RESTED_SECONDS if self.is_resting else _BURST_SECONDS
        self._balance = min(self._balance, max(self._share * saving, restart))
        self.is_resting = may_rest and self.is_hot
        if self.is_resting:
            self.attached = False
        elif self.attached:
            self.attached = self._balance > 0 or now - self._attached_at < self.shortest
        elif self._balance >= restart:
            self._balance -= _ATTACH_COST
            self.attached, self._attached_at, self._spent = True, now, 0.0

        is_idle = self.attached and not self._spent and now - self._attached_at > _BURST_SECONDS
        if self.is_resting or is_idle:
            wait = _IDLE_CHECK - now % _IDLE_CHECK
        elif not self.attached:
            wait = min((restart - self._balance) / self._share, _LONGEST_CHECK)
        elif self.spare:
            wait = _LONGEST_CHECK - now % _LONGEST_CHECK  # All quiet groups share one wake-up.
        else:
            wait = min(self._attached_at + self.shortest - now, _CHECK_IN_DEBT)
        self.next_check = now + max(wait, _SHORTEST_CHECK)
