//! The lines that a replay could not use.

use std::fmt;

use crate::base::format::format_quantity;

const MAX_CAUSES: usize = 10;
const MAX_LINES_PER_CAUSE: usize = 5;

#[derive(Default)]
pub struct Skipped {
    count: u64,
    /// The part of `count` that was not evaluated by any rules.
    unreadable: u64,
    causes: Vec<Cause>,
}

struct Cause {
    log: String,
    text: String,
    count: u64,
    first_lines: Vec<u64>,
}

impl Skipped {
    pub fn add_unreadable(&mut self, log: &str, line: u64, text: String) {
        self.unreadable += 1;
        self.add(log, line, text);
    }

    pub fn add(&mut self, log: &str, line: u64, text: String) {
        self.count += 1;
        let known = self.causes.iter().position(|cause| cause.log == log && cause.text == text);
        match known {
            Some(index) => {
                let cause = &mut self.causes[index];
                cause.count += 1;
                cause
                    .first_lines
                    .insert(cause.first_lines.partition_point(|&other| other < line), line);
                cause.first_lines.truncate(MAX_LINES_PER_CAUSE);
            }
            None if self.causes.len() < MAX_CAUSES => {
                self.causes.push(Cause {
                    log: log.to_owned(),
                    text,
                    count: 1,
                    first_lines: vec![line],
                });
            }
            None => {}
        }
    }

    pub fn unreadable(&self) -> u64 {
        self.unreadable
    }

    pub fn count(&self) -> u64 {
        self.count
    }
}

impl fmt::Display for Skipped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.count > 0 {
            writeln!(f, "Skipped {}:", format_quantity(self.count, "line"))?;
        }
        for Cause { log, text, count, first_lines } in &self.causes {
            let lines: Vec<_> = first_lines.iter().map(u64::to_string).collect();
            write!(f, "  {log}:{}", lines.join(", "))?;
            if let more @ 1.. = count - first_lines.len() as u64 {
                write!(f, " and {more} more")?;
            }
            writeln!(f, ": {}", super::format::escape_unprintable(text))?;
        }
        match self.count - self.causes.iter().map(|cause| cause.count).sum::<u64>() {
            0 => Ok(()),
            others => writeln!(f, "  and {others} more, for other causes"),
        }
    }
}
