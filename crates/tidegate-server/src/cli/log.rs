//! The server's log, on standard error.

use std::{fmt, io};

use tracing::level_filters::LevelFilter;
use tracing::{Event, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::util::SubscriberInitExt;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// The minimum log level: error, warn, info or debug
    #[arg(long, env = "TIDEGATE_LOG", default_value = "info", value_name = "LEVEL")]
    log: LevelFilter,
    /// The log format; `json` writes one object per line
    #[arg(
        long,
        env = "TIDEGATE_LOG_FORMAT",
        default_value = "text",
        ignore_case = true,
        value_name = "FORMAT"
    )]
    log_format: Format,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

impl Args {
    pub fn init_logging(&self) {
        // Dependencies log only warnings and errors, because their other output can contain URLs
        // and queries.
        let filter = Targets::new()
            .with_default(self.log.min(LevelFilter::WARN))
            .with_target("tidegate", self.log);
        let log = tracing_subscriber::fmt().with_writer(io::stderr).with_max_level(self.log);
        // A failed write would be reported with `eprintln!`, which panics when the log's disk is full.
        let log = log.log_internal_errors(false);
        match self.log_format {
            Format::Text => log.with_target(false).finish().with(filter).init(),
            Format::Json => log
                .json()
                .flatten_event(true)
                .map_event_format(WithMessage)
                .finish()
                .with(filter)
                .init(),
        }
    }

    /// Returns true if the log is JSON, in which case a fatal error must be logged too.
    pub fn is_json(&self) -> bool {
        self.log_format == Format::Json
    }
}

/// Uses the event's name as the `message` of a JSON line that has none, as OpenTelemetry's events
/// do.
struct WithMessage<F>(F);

impl<S, N, F> FormatEvent<S, N> for WithMessage<F>
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
    F: FormatEvent<S, N>,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut out: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        if event.fields().any(|field| field.name() == "message") {
            return self.0.format_event(context, out, event);
        }
        let mut line = String::new();
        let name = serde_json::Value::from(event.metadata().name());
        self.0.format_event(context, Writer::new(&mut line), event)?;
        out.write_str(&line.replacen('{', &format!("{{\"message\":{name},"), 1))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    #[test]
    fn event_name_is_the_default_message() {
        let (reader, writer) = io::pipe().unwrap();
        let log =
            tracing_subscriber::fmt().with_writer(Arc::new(writer)).json().flatten_event(true);
        tracing::subscriber::with_default(log.map_event_format(WithMessage).finish(), || {
            tracing::error!(name: "Reader.Error", error = "why");
        });
        let line: serde_json::Value = serde_json::from_reader(reader).unwrap();
        assert_eq!([&line["message"], &line["error"]], ["Reader.Error", "why"]);
    }
}
