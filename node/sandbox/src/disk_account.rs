//! Deciding when to measure a sandbox's disk, and whether it must be restarted. No I/O.

/// With fewer steps than this free, the machine's disk is nearly full.
pub(crate) const MARGIN: u64 = 8;
/// With fewer than this, what is written to an image is about to be lost.
const LAST_STEPS: u64 = 2;
/// A folder that starts over its limit may grow by a step divided by this, so that it can be entered.
const GRACE_DIVISOR: u64 = 32;

/// Why a sandbox must be restarted, which ends the programs that are writing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Overrun {
    #[error("its files have outgrown its disk of {} MiB, in size or in number; delete some, or raise that with `cvm update --disk`", .0 >> 20)]
    Limit(u64),
    #[error("it was filling the machine's disk; delete some files")]
    Machine,
    #[error("the machine's disk is full, so what it writes would be lost; free some space there")]
    NoRoom,
    #[error(
        "its file system has failed, as it does when the machine's disk is full; its latest writes may be lost"
    )]
    Failed,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Kind {
    /// With its limit.
    Folder(Option<u64>),
    /// The kernel keeps it to its limit, but cannot refuse a write for which the machine has no room.
    Image,
}

/// What is known of a sandbox's share in the filling of the disk.
pub(crate) struct Account {
    step: u64,
    kind: Kind,
    /// Its least usage since it started.
    least: u64,
    /// Its usage when it was last measured.
    used: u64,
    /// Its usage before the machine's free space last went down by a step.
    baseline: u64,
    /// How much of that space has gone since the baseline, to anybody.
    taken: u64,
    /// How much has gone since it was last measured.
    unmeasured: u64,
    /// Whether the last measurement showed it as a large user that took much of what went.
    is_filling: bool,
}

impl Account {
    pub(crate) fn new(step: u64, kind: Kind, used: u64) -> Self {
        let is_filling = false;
        Self { step, kind, least: used, used, baseline: used, taken: 0, unmeasured: 0, is_filling }
    }

    pub(crate) fn note_taken(&mut self, bytes: u64) {
        self.taken = self.taken.saturating_add(bytes);
        self.unmeasured = self.unmeasured.saturating_add(bytes);
    }

    /// What goes from now on may be missed by the measurement, and so counts towards the next.
    pub(crate) fn start_measuring(&mut self) {
        self.unmeasured = 0;
    }

    fn allowed(&self) -> u64 {
        let Kind::Folder(Some(limit)) = self.kind else { return u64::MAX };
        limit.saturating_add(self.step).max(self.least + self.step / GRACE_DIVISOR)
    }

    /// How much more free space must go before the sandbox is measured. The stretches shrink as the
    /// disk fills, so that the last one tells who is filling it now.
    pub(crate) fn until_measuring(&self, free: u64) -> u64 {
        let to_margin = free.saturating_sub(MARGIN * self.step).max(self.step);
        let to_limit = self.allowed().saturating_sub(self.used).max(self.step / GRACE_DIVISOR);
        to_margin.min(to_limit).saturating_sub(self.unmeasured)
    }

    /// Whether the disk would be full before a slow measurement confirms what the last one showed.
    pub(crate) fn cannot_wait(&self, free: u64) -> bool {
        self.is_filling && self.unmeasured >= self.step && free < MARGIN * self.step / 2
    }

    /// Takes in a measurement. `largest` gives the most that another sandbox uses.
    pub(crate) fn settle(
        &mut self,
        used: u64,
        free: u64,
        largest: impl FnOnce() -> u64,
    ) -> Option<Overrun> {
        let grown = used.saturating_sub(self.baseline);
        let is_writing = grown >= self.step / 4;
        self.is_filling = is_writing
            && grown >= self.taken / 4
            && used >= MARGIN * self.step
            && used >= largest() / 2;
        self.used = used;
        self.least = self.least.min(used);
        if self.taken >= self.step || grown >= self.step || used < self.baseline {
            self.baseline = used;
            self.taken = 0;
        }
        match self.kind {
            Kind::Folder(Some(limit)) if used > self.allowed() => Some(Overrun::Limit(limit)),
            _ if self.is_filling && free < MARGIN * self.step => Some(Overrun::Machine),
            Kind::Image if is_writing && free < LAST_STEPS * self.step => Some(Overrun::NoRoom),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: u64 = 320;
    const UNLIMITED: Kind = Kind::Folder(None);

    struct Outcome {
        overrun: Option<Overrun>,
        free: u64,
        used: u64,
        measurements: usize,
    }

    /// Takes 100,000 free bytes 8 at a time, of which the sandbox writes what `own` says.
    fn fill(kind: Kind, used: u64, largest: u64, own: fn(u64) -> u64) -> Outcome {
        let mut account = Account::new(STEP, kind, used);
        let mut outcome = Outcome { overrun: None, free: 100_000, used, measurements: 0 };
        while outcome.overrun.is_none() && outcome.free > 0 {
            outcome.free -= 8;
            outcome.used += own(outcome.free);
            account.note_taken(8);
            if account.until_measuring(outcome.free) == 0 {
                outcome.measurements += 1;
                account.start_measuring();
                outcome.overrun = account.settle(outcome.used, outcome.free, || largest);
            }
        }
        outcome
    }

    #[test]
    fn a_folder_is_stopped_just_past_its_limit_and_one_that_starts_past_it_may_write_a_little() {
        let folder = Kind::Folder(Some(10_000));
        let first = fill(folder, 0, 0, |_| 8);
        assert_eq!(first.overrun, Some(Overrun::Limit(10_000)));
        assert!((10_000 + STEP..10_000 + 2 * STEP).contains(&first.used));
        let after_restarts = (0..10).fold(first.used, |used, _| fill(folder, used, 0, |_| 8).used);
        assert!(after_restarts < first.used + STEP);
        assert_eq!(fill(folder, first.used, 0, |free| u64::from(free > 99_950)).overrun, None);
    }

    #[test]
    fn only_the_sandbox_that_is_filling_the_machine_is_stopped_and_before_that_is_full() {
        let filler = fill(UNLIMITED, 0, 0, |_| 8);
        assert!(filler.overrun == Some(Overrun::Machine) && filler.free > 6 * STEP);
        let wrote_earlier = fill(UNLIMITED, 0, 0, |free| if free > 20_000 { 8 } else { 0 });
        assert!(wrote_earlier.overrun.is_none() && wrote_earlier.measurements < 20);
    }

    #[test]
    fn a_small_user_may_write_in_the_margin_until_its_writes_would_be_lost() {
        let in_margin = |free| if free < MARGIN * STEP { 8 } else { 0 };
        assert_eq!(fill(UNLIMITED, 5000, 90_000, in_margin).overrun, None);
        assert_eq!(fill(UNLIMITED, 50_000, 90_000, in_margin).overrun, Some(Overrun::Machine));
        let image = fill(Kind::Image, 5000, 90_000, in_margin);
        assert_eq!(image.overrun, Some(Overrun::NoRoom));
        assert!((1..LAST_STEPS * STEP).contains(&image.free));
        assert_eq!(fill(Kind::Image, 5000, 90_000, |_| 0).overrun, None);
    }

    #[test]
    fn a_slow_measurement_is_not_awaited_for_the_sandbox_that_was_filling_the_machine() {
        for (used, is_stopped) in [(50_000, true), (100, false)] {
            let mut account = Account::new(STEP, UNLIMITED, 0);
            account.note_taken(50_000);
            assert_eq!(account.settle(used, 50_000, || 0), None);
            account.start_measuring();
            account.note_taken(49_000);
            assert!(!account.cannot_wait(5000));
            assert_eq!(account.cannot_wait(1000), is_stopped);
        }
    }
}
