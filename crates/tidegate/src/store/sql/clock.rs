//! The database's clock, with brief steps filtered out.

use std::sync::Mutex;
use std::time::Duration;

use crate::clock::{Millis, STEP_CONFIRMATION, Sample, StepFilter, read_uptime};
use crate::lock;
use crate::store::Counters;

/// One node's view of the database's clock.
#[derive(Default)]
pub struct DatabaseClock(Mutex<StepFilter>);

impl DatabaseClock {
    /// Returns the time at which to apply transactions to `counters`, which were read at
    /// `database_time`.
    ///
    /// Nodes must not alternate between two times on one counter. So a step is also accepted as soon
    /// as a counter shows that another node has accepted it.
    pub fn filter_time(&self, database_time: Millis, counters: &Counters) -> Millis {
        let mut filter = lock(&self.0);
        let sample = Sample { wall: Duration::from_millis(database_time.0), uptime: read_uptime() };
        let filtered = filter.filter_sample(sample);
        let is_after_step = |written_at: Millis| {
            let written_at = Duration::from_millis(written_at.0);
            written_at.abs_diff(sample.wall) < written_at.abs_diff(filtered).min(STEP_CONFIRMATION)
        };
        if filtered != sample.wall && counters.write_times().any(is_after_step) {
            return to_millis(filter.accept_sample(sample));
        }
        to_millis(filtered)
    }

    /// Estimates the filtered time without a query. Returns the epoch before the first reading.
    pub fn estimate_time(&self) -> Millis {
        to_millis(lock(&self.0).estimate_time(read_uptime()).unwrap_or_default())
    }
}

fn to_millis(since_epoch: Duration) -> Millis {
    Millis(since_epoch.as_millis() as u64)
}
