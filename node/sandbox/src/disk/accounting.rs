//! Deciding when to measure a sandbox's disk, and whether to restart the sandbox. No I/O.
//!
//! Thresholds are counted in *steps*. A step is 32 MiB, or a 64th of a smaller machine's disk.

/// With fewer than this many steps free, the machine's disk is nearly full.
pub(crate) const MARGIN: u64 = 8;
/// With fewer than this many steps free, writes to an image are about to be lost.
const CRITICAL_MARGIN: u64 = 2;
/// A folder that starts over its limit may still grow by this fraction of a step, so that the owner
/// can enter the sandbox and delete files.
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
    /// A folder, and its limit.
    Folder(Option<u64>),
    /// The kernel enforces an image's limit, but cannot refuse a write when the machine is full.
    Image,
}

/// Tracks how much of the machine's lost free space one sandbox is responsible for.
pub(crate) struct Account {
    step: u64,
    kind: Kind,
    /// The sandbox's lowest usage since it started.
    lowest: u64,
    /// The sandbox's usage at the last measurement.
    used: u64,
    /// The sandbox's usage before the machine's free space last fell by a step.
    baseline: u64,
    /// The free space that any program on the machine has consumed since the baseline.
    consumed: u64,
    /// The free space that has been consumed since the last measurement started.
    unmeasured: u64,
    /// Whether the last measurement showed a large sandbox that caused much of the consumption.
    is_filling: bool,
}

impl Account {
    pub(crate) fn new(step: u64, kind: Kind, used: u64) -> Self {
        let is_filling = false;
        Self {
            step,
            kind,
            lowest: used,
            used,
            baseline: used,
            consumed: 0,
            unmeasured: 0,
            is_filling,
        }
    }

    pub(crate) fn record_consumed(&mut self, bytes: u64) {
        self.consumed = self.consumed.saturating_add(bytes);
        self.unmeasured = self.unmeasured.saturating_add(bytes);
    }

    /// A running measurement may miss new writes, so they count towards the next measurement.
    pub(crate) fn start_measuring(&mut self) {
        self.unmeasured = 0;
    }

    /// The usage above which a folder has overrun its limit.
    fn allowed(&self) -> u64 {
        let Kind::Folder(Some(limit)) = self.kind else { return u64::MAX };
        limit.saturating_add(self.step).max(self.lowest + self.step / GRACE_DIVISOR)
    }

    /// How many more bytes may be consumed before the next measurement. The gaps shrink as the disk
    /// fills, so that the last measurement shows which sandbox is filling it now.
    pub(crate) fn until_measuring(&self, free: u64) -> u64 {
        let to_margin = free.saturating_sub(MARGIN * self.step).max(self.step);
        let to_limit = self.allowed().saturating_sub(self.used).max(self.step / GRACE_DIVISOR);
        to_margin.min(to_limit).saturating_sub(self.unmeasured)
    }

    /// Whether to stop the sandbox at once. The last measurement showed that it was filling the
    /// disk, and the disk would be full before a slow measurement could confirm that.
    pub(crate) fn cannot_wait(&self, free: u64) -> bool {
        self.is_filling && self.unmeasured >= self.step && free < MARGIN * self.step / 2
    }

    /// Records a measurement. `largest` returns the highest usage among the other sandboxes.
    pub(crate) fn record_usage(
        &mut self,
        used: u64,
        free: u64,
        largest: impl FnOnce() -> u64,
    ) -> Option<Overrun> {
        let grown = used.saturating_sub(self.baseline);
        let is_writing = grown >= self.step / 4;
        self.is_filling = is_writing
            && grown >= self.consumed / 4
            && used >= MARGIN * self.step
            && used >= largest() / 2;
        self.used = used;
        self.lowest = self.lowest.min(used);
        if self.consumed >= self.step || grown >= self.step || used < self.baseline {
            self.baseline = used;
            self.consumed = 0;
        }
        match self.kind {
            Kind::Folder(Some(limit)) if used > self.allowed() => Some(Overrun::Limit(limit)),
            _ if self.is_filling && free < MARGIN * self.step => Some(Overrun::Machine),
            Kind::Image if is_writing && free < CRITICAL_MARGIN * self.step => {
                Some(Overrun::NoRoom)
            }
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

    /// Consumes 100,000 free bytes, 8 at a time. `own(free)` is the sandbox's share of each 8.
    fn fill(kind: Kind, used: u64, largest: u64, own: fn(u64) -> u64) -> Outcome {
        let mut account = Account::new(STEP, kind, used);
        let mut outcome = Outcome { overrun: None, free: 100_000, used, measurements: 0 };
        while outcome.overrun.is_none() && outcome.free > 0 {
            outcome.free -= 8;
            outcome.used += own(outcome.free);
            account.record_consumed(8);
            if account.until_measuring(outcome.free) == 0 {
                outcome.measurements += 1;
                account.start_measuring();
                outcome.overrun = account.record_usage(outcome.used, outcome.free, || largest);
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
        assert!((1..CRITICAL_MARGIN * STEP).contains(&image.free));
        assert_eq!(fill(Kind::Image, 5000, 90_000, |_| 0).overrun, None);
    }

    #[test]
    fn a_slow_measurement_is_not_awaited_for_the_sandbox_that_was_filling_the_machine() {
        for (used, is_stopped) in [(50_000, true), (100, false)] {
            let mut account = Account::new(STEP, UNLIMITED, 0);
            account.record_consumed(50_000);
            assert_eq!(account.record_usage(used, 50_000, || 0), None);
            account.start_measuring();
            account.record_consumed(49_000);
            assert!(!account.cannot_wait(5000));
            assert_eq!(account.cannot_wait(1000), is_stopped);
        }
    }
}
