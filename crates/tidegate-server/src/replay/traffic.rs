//! One pass over the logs, in chronological order.

use std::io;
use std::sync::Arc;

use anyhow::{Result, bail};
use indicatif::{ProgressBar, ProgressStyle};
use tidegate::policy::Policy;
use tidegate::{Check, Clock, ManualClock, Millis};

use super::attributes::{AttributeReader, reads_headers};
use super::formats::{Content, CustomFormat, LineParser, LoggedRequest};
use super::json_line::{parse_check_time, read_logged_check};
use super::log::Log;
use super::skipped::Skipped;
use super::source::Source;

const OUT_OF_ORDER: &str = "the line is more than five minutes out of order; sort the log by time";

pub struct Traffic {
    pub sources: Vec<Source>,
    /// The clock, which is set to the time of the current request.
    pub clock: ManualClock,
    pub format: Option<CustomFormat>,
    pub shows_progress: bool,
}

#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub input: Input<'a>,
    pub status: Option<u16>,
}

#[derive(Clone, Copy)]
pub enum Input<'a> {
    Check(&'a Check<'a>),
    /// Its attributes depend on the `identity` section of the rules.
    Logged(&'a LoggedRequest),
}

impl Traffic {
    /// Calls `on_request` with each request, or with the error of an unreadable line. A request has
    /// the fields that `policies` read. `on_request` returns a cause if the line counts as skipped.
    pub async fn replay_requests(
        &self,
        policies: &[Arc<Policy>],
        mut on_request: impl AsyncFnMut(Result<Request<'_>, &str>) -> io::Result<Option<String>>,
    ) -> Result<Skipped> {
        let reads_headers = policies.iter().any(|policy| reads_headers(policy));
        let create_parser =
            || LineParser::new(self.format.clone(), reads_headers, parse_check_time);
        // A client that is unknown under one policy must not look like a changed decision.
        let compared_policies = if policies.len() > 1 { policies } else { &[] };
        let readers = Vec::from_iter(compared_policies.iter().cloned().map(AttributeReader::new));

        let progress = self.create_progress_bar()?;
        let mut skipped = Skipped::default();
        let logs = self.sources.iter().map(|source| Log::open(source, create_parser(), &progress));
        let mut logs = logs.collect::<Result<Vec<_>>>()?;
        self.clock.set(Millis(0));
        // Logs are merged by time, so rotated files and several servers' may come in any order.
        while let Some(log) = Log::find_earliest(&mut logs, &mut skipped)? {
            let Some(line) = log.take_line() else { break };
            let is_in_order = line.time >= self.clock.now();
            if is_in_order {
                self.clock.set(line.time);
            }
            let parsed_check;
            let mut count = 1;
            let request = match &line.content {
                _ if !is_in_order => Err(OUT_OF_ORDER.to_owned()),
                Content::Check(text) => {
                    parsed_check = read_logged_check(text.as_bytes());
                    parsed_check.as_ref().map_err(String::clone).map(|(check, fields)| {
                        count = fields.count;
                        Request { input: Input::Check(check), status: fields.status }
                    })
                }
                Content::Request(logged) => (readers.iter())
                    .try_for_each(|reader| reader.resolve(logged).map(drop))
                    .map(|()| Request { input: Input::Logged(logged), status: logged.status }),
            };
            let request = request.as_ref().copied().map_err(String::as_str);
            let mut last_cause = None;
            for _ in 0..count {
                last_cause = on_request(request).await?;
                // With several policies, a request that is invalid under one may be valid under
                // another.
                if last_cause.is_some() && policies.len() == 1 {
                    break;
                }
            }
            let add = if request.is_ok() { Skipped::add } else { Skipped::add_unreadable };
            last_cause
                .into_iter()
                .for_each(|cause| add(&mut skipped, &log.name, line.number, cause));
        }
        progress.finish_and_clear();
        if let Some(Log { name, .. }) = logs.iter().find(|log| !log.has_readable_line()) {
            bail!("{name} is empty, or has no line of an access log or of JSON Lines\n{skipped}");
        }
        Ok(skipped)
    }

    /// Creates the progress bar, which is drawn only on a terminal.
    fn create_progress_bar(&self) -> Result<ProgressBar> {
        if !self.shows_progress {
            return Ok(ProgressBar::hidden());
        }
        let (bar, template) = match self.sources.iter().map(|source| source.size).sum() {
            Some(bytes) => (
                ProgressBar::new(bytes),
                "Replaying {wide_bar} {bytes} of {total_bytes}, {eta} left",
            ),
            None => (ProgressBar::no_length(), "Replaying {spinner} {bytes}"),
        };
        Ok(bar.with_style(ProgressStyle::with_template(template)?))
    }
}
