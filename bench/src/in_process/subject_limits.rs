//! The cost of a check whose subject has a plan or an override, relative to the same check on a
//! database with no subjects. Subjects are stored in SQLite, and are cached before timing starts.

use anyhow::{Result, ensure};
use tidegate::{Check, Subject};
use tidegate_bench::{BenchmarkCase, format_key, measure_medians, print_table_header};
use tokio::runtime::Runtime;

use crate::gate::{build_gate, build_runtime, build_timed_case, format_sqlite_settings};

const USER_COUNT: usize = 10_000;
const REQUEST_COUNT: usize = 100_000;
const BASE_LIMIT: u64 = 1_000_000;
const PLAN_LIMIT: u64 = 2_000_000;
const MIN_OVERRIDE_LIMIT: u64 = 3_000_000;

/// Where each user's limit comes from.
#[derive(Clone, Copy)]
enum LimitSource {
    Rule,
    Plan,
    Override,
}

impl LimitSource {
    fn hourly_limit(self, user_index: usize) -> u64 {
        match self {
            Self::Rule => BASE_LIMIT,
            Self::Plan => PLAN_LIMIT,
            // Overrides are negotiated individually, so no two are equal.
            Self::Override => MIN_OVERRIDE_LIMIT + user_index as u64,
        }
    }

    fn build_subject(self, user_index: usize) -> Option<Subject> {
        let limit = format!("{}/1h", self.hourly_limit(user_index));
        match self {
            Self::Rule => None,
            Self::Plan => Some(Subject::on_plan("pro")),
            Self::Override => Some(Subject::default().with_override("api", [limit])),
        }
    }
}

struct Request {
    user_index: usize,
    user: String,
}

impl Request {
    fn new(user_index: usize) -> Self {
        Self { user_index, user: format_key(user_index) }
    }
}

fn build_case<'a>(
    runtime: &'a Runtime,
    source: LimitSource,
    requests: &'a [Request],
) -> Result<BenchmarkCase<'a>> {
    let directory = tempfile::tempdir()?;
    let yaml = format!(
        "{}\nrules: [{{ name: api, by: user, limit: {BASE_LIMIT}/1h, plans: {{ pro: {PLAN_LIMIT}/1h }} }}]",
        format_sqlite_settings(directory.path())
    );
    let gate = runtime.block_on(build_gate(&yaml))?;
    let subjects: Vec<_> = (0..USER_COUNT)
        .filter_map(|index| Some((format_key(index), source.build_subject(index)?)))
        .collect();
    if !subjects.is_empty() {
        runtime.block_on(gate.set_subjects("user", subjects))?;
    }
    let check = async move |request: &Request| {
        // The closure owns the directory, so that the database exists as long as the gate.
        let _ = &directory;
        let decision = gate.check(&Check::new().with("user", &request.user)).await?;
        let expected_limit = source.hourly_limit(request.user_index);
        ensure!(
            decision.is_allowed()
                && !decision.is_degraded()
                && decision.limit() == Some(expected_limit),
            "expected an admission under a limit of {expected_limit}, got {decision:?}"
        );
        Ok(())
    };
    for user_index in 0..USER_COUNT {
        runtime.block_on(check(&Request::new(user_index)))?;
    }
    Ok(build_timed_case(runtime, requests, check))
}

pub fn run() -> Result<()> {
    let runtime = build_runtime()?;
    let mut random = fastrand::Rng::with_seed(1);
    let requests: Vec<_> =
        (0..REQUEST_COUNT).map(|_| Request::new(random.usize(..USER_COUNT))).collect();
    let cases = [LimitSource::Rule, LimitSource::Plan, LimitSource::Override]
        .into_iter()
        .map(|source| build_case(&runtime, source, &requests));
    let times = measure_medians(9, cases.collect::<Result<_>>()?)?;
    print_table_header(
        "Gate::check with subjects in SQLite, one rule, 10,000 users",
        &["Subjects", "ns per check", "Relative time"],
    );
    for (name, time) in ["None", "Each has a plan", "Each has an override"].iter().zip(&times) {
        println!("| {name} | {time:.0} | {:.2}× |", time / times[0]);
    }
    Ok(())
}
