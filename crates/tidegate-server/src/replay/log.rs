//! Reads the lines of one log in chronological order.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, BufRead, BufReader, Read};
use std::rc::Rc;

use anyhow::{Context, Result};
use flate2::bufread::MultiGzDecoder;
use indicatif::ProgressBar;
use tidegate::Millis;

use super::formats::{Content, Entry, LineParser};
use super::skipped::Skipped;
use super::source::Source;
use crate::web::request::MAX_BODY_BYTES;

/// The reordering window. Servers log a request when it ends, but with its start time.
const REORDER_MS: u64 = 5 * 60_000;
const BUFFER_BYTES: usize = 128 << 10;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

pub struct Line {
    pub number: u64,
    pub time: Millis,
    pub content: Content,
}

pub struct Log {
    pub name: Rc<str>,
    /// `None` after the end of the log.
    source: Option<Box<dyn BufRead>>,
    buffer: Vec<u8>,
    lines_read: u64,
    parser: LineParser,
    /// The reordering buffer. Lines with equal times keep their order.
    pending: BTreeMap<Millis, VecDeque<Line>>,
    /// The times of the last two readable lines. The earlier one is used, so a single wrong date is
    /// harmless.
    last_times: [Option<Millis>; 2],
}

impl Log {
    pub fn open(source: &Source, parser: LineParser, progress: &ProgressBar) -> Result<Self> {
        let name = source.name.clone();
        let open = || {
            let raw = progress.wrap_read(source.reader()?);
            let mut plain = BufReader::with_capacity(BUFFER_BYTES, raw);
            io::Result::<Box<dyn BufRead>>::Ok(if plain.fill_buf()?.starts_with(&GZIP_MAGIC) {
                Box::new(BufReader::with_capacity(BUFFER_BYTES, MultiGzDecoder::new(plain)))
            } else {
                Box::new(plain)
            })
        };
        let source = Some(open().with_context(|| format!("cannot read {name}"))?);
        Ok(Self {
            name,
            source,
            buffer: Vec::new(),
            lines_read: 0,
            parser,
            pending: BTreeMap::new(),
            last_times: [None; 2],
        })
    }

    /// Returns the log with the earliest next line, or `None` if all logs have ended.
    pub fn find_earliest<'a>(
        logs: &'a mut [Self],
        skipped: &mut Skipped,
    ) -> Result<Option<&'a mut Self>> {
        for log in logs.iter_mut() {
            log.read_ahead(skipped).with_context(|| format!("cannot read {}", log.name))?;
        }
        Ok(logs.iter_mut().filter(|log| !log.pending.is_empty()).min_by_key(|log| log.next_time()))
    }

    pub fn take_line(&mut self) -> Option<Line> {
        let mut first = self.pending.first_entry()?;
        let line = first.get_mut().pop_front();
        if first.get().is_empty() {
            first.remove();
        }
        line
    }

    pub fn has_readable_line(&self) -> bool {
        self.last_times[1].is_some()
    }

    fn next_time(&self) -> Option<Millis> {
        self.pending.first_key_value().map(|(&time, _)| time)
    }

    /// Reads until the first buffered line is outside the reordering window.
    fn read_ahead(&mut self, skipped: &mut Skipped) -> io::Result<()> {
        while self
            .next_time()
            .is_none_or(|next| Some(next + REORDER_MS) > self.last_times[0].min(self.last_times[1]))
        {
            let Some(source) = &mut self.source else { break };
            self.buffer.clear();
            if source.take(MAX_BODY_BYTES as u64 + 1).read_until(b'\n', &mut self.buffer)? == 0 {
                self.source = None;
                if self.parser.has_incomplete_line() {
                    let cause = "the log ends in the middle of a split line".into();
                    skipped.add_unreadable(&self.name, self.lines_read, cause);
                }
                break;
            }
            self.lines_read += 1;
            let line = if self.buffer.len() <= MAX_BODY_BYTES || self.buffer.ends_with(b"\n") {
                self.parse()
            } else {
                source.skip_until(b'\n')?;
                Err("the line is longer than 1 MiB".to_owned())
            };
            match line {
                Ok(None) => {}
                Ok(Some(line)) => {
                    self.last_times = [self.last_times[1], Some(line.time)];
                    self.pending.entry(line.time).or_default().push_back(line);
                }
                Err(cause) => skipped.add_unreadable(&self.name, self.lines_read, cause),
            }
        }
        Ok(())
    }

    /// Parses the line in `buffer`. Returns `None` if it is not a request and not an error.
    fn parse(&mut self) -> Result<Option<Line>, String> {
        let text = str::from_utf8(&self.buffer)
            .map_or_else(|_| String::from_utf8_lossy(&self.buffer), Into::into);
        let Some(Entry { time_ms, content }) = self.parser.parse(&text)? else { return Ok(None) };
        let time = u64::try_from(time_ms).ok().map(Millis).filter(|&time| time <= Millis::LATEST);
        let time = time.ok_or("the time is not between the years 1970 and 2527")?;
        Ok(Some(Line { number: self.lines_read, time, content }))
    }
}
