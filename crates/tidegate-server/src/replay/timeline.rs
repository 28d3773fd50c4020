//! Decisions over time, in a bounded number of columns that widen as the log goes on.

use tidegate::Millis;

use super::comparison::Change;

const MAX_COLUMNS: u64 = 120;
/// The column widths in seconds. Each divides the next, so columns merge exactly. Beyond the last,
/// they double.
const WIDTHS: [u64; 10] = [1, 5, 30, 60, 300, 900, 3_600, 10_800, 21_600, 86_400];

#[derive(Clone, Copy, Default)]
pub struct Column {
    pub allowed: u64,
    pub refused: u64,
    /// Indexed by [`Change`].
    pub changes: [u64; 2],
}

pub struct Timeline {
    pub width_s: u64,
    /// The first and last requests' times, in epoch seconds.
    pub span_s: (u64, u64),
    pub columns: Vec<Column>,
}

impl Default for Timeline {
    fn default() -> Self {
        Self { width_s: WIDTHS[0], span_s: (0, 0), columns: Vec::new() }
    }
}

impl Timeline {
    /// Records a request. `time` must not decrease. `is_allowed` is `None` for a skipped line.
    pub fn add(&mut self, time: Millis, is_allowed: Option<bool>, change: Option<Change>) {
        let second = time.0 / 1_000;
        self.span_s = (if self.columns.is_empty() { second } else { self.span_s.0 }, second);
        while self.index_of(second) >= MAX_COLUMNS as usize {
            self.widen();
        }
        let column = self.column_at(second);
        column.allowed += u64::from(is_allowed == Some(true));
        column.refused += u64::from(is_allowed == Some(false));
        if let Some(change) = change {
            column.changes[change as usize] += 1;
        }
    }

    /// Returns the start of each column, in epoch seconds.
    pub fn starts(&self) -> impl Iterator<Item = u64> + use<> {
        let width = self.width_s;
        (self.span_s.0 / width..).map(move |index| index * width).take(self.columns.len())
    }

    fn index_of(&self, second: u64) -> usize {
        (second / self.width_s - self.span_s.0 / self.width_s) as usize
    }

    fn column_at(&mut self, second: u64) -> &mut Column {
        let index = self.index_of(second);
        self.columns.resize(index + 1, Column::default());
        &mut self.columns[index]
    }

    fn widen(&mut self) {
        let narrow = self.starts().zip(std::mem::take(&mut self.columns));
        self.width_s =
            WIDTHS.into_iter().find(|&width| width > self.width_s).unwrap_or(2 * self.width_s);
        for (start, Column { allowed, refused, changes }) in narrow {
            let wide = self.column_at(start);
            wide.allowed += allowed;
            wide.refused += refused;
            wide.changes = [0, 1].map(|change| wide.changes[change] + changes[change]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn widened_columns_preserve_the_count_of_each_interval() {
        let mut timeline = Timeline::default();
        // One request per second, from ten minutes past an hour until four days later.
        for second in 600..4 * 86_400 {
            let time = Millis((1_800_000_000 + second) * 1_000);
            timeline.add(time, Some(second % 60 > 0), None);
        }
        assert_eq!((timeline.width_s, timeline.starts().next()), (3_600, Some(1_800_000_000)));
        let counts: Vec<_> =
            timeline.columns.iter().map(|column| (column.allowed, column.refused)).collect();
        assert_eq!(counts, [vec![(2_950, 50)], vec![(3_540, 60); 95]].concat());

        timeline.add(Millis::LATEST, Some(false), None);
        assert!(timeline.columns.len() <= MAX_COLUMNS as usize);
        assert_eq!(timeline.columns[0].refused, 5_750);
    }
}
