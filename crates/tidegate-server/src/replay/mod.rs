//! `tidegate replay`: runs recorded traffic against the rules in memory, using the log's
//! timestamps.

mod args;
mod attributes;
mod comparison;
mod counts;
mod coverage;
mod format;
mod formats;
mod html;
mod json_line;
mod log;
mod report;
mod simulation;
mod skipped;
mod source;
mod suggest;
mod threshold;
mod timeline;
mod traffic;

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
pub use args::Args;
use args::Configs;
use comparison::Comparison;
use report::{Report, Summary};
use simulation::Simulation;
use skipped::Skipped;
use suggest::Suggester;
use tidegate::{Clock, Decision, Gate};
use timeline::Timeline;
use traffic::Traffic;

use crate::web::response::DecisionResponse;

/// Differs from 2, the exit code of errors, so that a CI job can distinguish the two.
const THRESHOLD_EXIT_CODE: u8 = 3;

/// The simulation of the rules, and the optional analyses that share its pass over the logs.
struct Replay {
    simulation: Simulation,
    comparison: Option<Comparison>,
    suggester: Option<Suggester>,
    timeline: Option<Timeline>,
}

impl Replay {
    fn new(args: &Args, traffic: &Traffic) -> Result<Self> {
        let Configs { new, old, to_measure } = args.load_configs()?;
        let clock = &traffic.clock;
        let comparison =
            old.map(|(name, old)| Comparison::new(name, &old, &new, clock)).transpose()?;
        let gate = comparison.as_ref().map_or_else(Gate::builder, Comparison::new_gate);
        let suggester = args
            .suggest
            .map(|percentile| Suggester::new(to_measure, percentile, clock))
            .transpose()?;
        let timeline = args.html.is_some().then(Timeline::default);
        let simulation = Simulation::new(&new, clock, gate)?;
        Ok(Self { simulation, comparison, suggester, timeline })
    }

    async fn replay_requests(
        &mut self,
        traffic: &Traffic,
        prints_decisions: bool,
        out: &mut impl Write,
    ) -> Result<Skipped> {
        let Self { simulation, comparison, suggester, timeline } = self;
        let others = [
            comparison.as_ref().map(|comparison| &comparison.old),
            suggester.as_ref().map(|suggester| &suggester.simulation),
        ];
        let simulations = others.into_iter().flatten().chain([&*simulation]);
        let policies: Vec<_> = simulations.map(|simulation| simulation.policy.clone()).collect();
        let replaying = traffic.replay_requests(&policies, async move |request| {
            let outcome = simulation.decide(request).await;
            if prints_decisions {
                write_decision(out, &outcome)?;
            }
            if let Ok(request) = request {
                let change = match comparison {
                    Some(comparison) => comparison.compare(request, simulation, &outcome).await,
                    None => None,
                };
                if let Some(suggester) = suggester {
                    suggester.measure(request).await;
                }
                if let Some(timeline) = timeline {
                    let is_allowed = outcome.as_ref().ok().map(Decision::is_allowed);
                    timeline.add(traffic.clock.now(), is_allowed, change);
                }
            }
            Ok(outcome.err())
        });
        replaying.await
    }
}

fn write_decision(out: &mut impl Write, outcome: &Result<Decision, String>) -> io::Result<()> {
    match outcome {
        Ok(decision) => serde_json::to_writer(&mut *out, &DecisionResponse::from(decision)),
        Err(error) => serde_json::to_writer(&mut *out, &serde_json::json!({ "error": error })),
    }?;
    out.write_all(b"\n")
}

impl Args {
    pub async fn run(self) -> Result<ExitCode> {
        let mut traffic = self.open_traffic()?;
        let mut replay = Replay::new(&self, &traffic)?;
        if replay.suggester.is_some() {
            traffic.sources.iter_mut().try_for_each(source::Source::make_repeatable)?;
        }
        let mut out = BufWriter::with_capacity(64 << 10, io::stdout().lock());
        let skipped = replay.replay_requests(&traffic, self.decisions, &mut out).await?;

        let summary = Summary::new(&replay.simulation, self.top);
        let against = replay.comparison.map(|comparison| {
            comparison.build_report(&replay.simulation, skipped.unreadable(), self.top)
        });
        let decided = against.as_ref().map_or(summary.requests, |against| against.requests);
        ensure!(decided > 0, "the rules could not be applied to any line\n{skipped}");
        for warning in replay.simulation.attribute_reader.list_warnings() {
            writeln!(io::stderr(), "warning: {warning}")?;
        }
        let suggested = match replay.suggester {
            Some(suggester) => Some(suggester.suggest(&traffic, self.top).await?),
            None => None,
        };
        let violations = against.as_ref().map_or_default(|against| self.find_violations(against));
        let report = Report { summary, skipped: skipped.count(), against, suggested };
        if let (Some(path), Some(timeline)) = (&self.html, &replay.timeline) {
            let page = html::render_report(&report, timeline, &traffic.sources, &violations);
            std::fs::write(path, page)
                .with_context(|| format!("cannot write {}", path.display()))?;
        }

        let printed = self.print_report(&report, &skipped, out);
        if violations.is_empty() {
            return printed.map(|()| ExitCode::SUCCESS);
        }
        // A closed pipe normally means success, but must not hide an exceeded threshold.
        violations.iter().for_each(|violation| _ = writeln!(io::stderr(), "failed: {violation}"));
        Ok(ExitCode::from(THRESHOLD_EXIT_CODE))
    }

    fn print_report(&self, report: &Report, skipped: &Skipped, mut out: impl Write) -> Result<()> {
        if self.json {
            writeln!(out, "{}", serde_json::to_string_pretty(report)?)?;
        } else if !self.decisions {
            write!(out, "{report}")?;
        }
        out.flush()?;
        Ok(write!(io::stderr(), "{skipped}")?)
    }
}
