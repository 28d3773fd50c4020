//! Parses the key `telemetry`.

use super::node::{Fields, Result};
#[cfg(feature = "otel")]
use crate::telemetry::TelemetrySettings;

#[cfg(not(feature = "otel"))]
pub fn reject_key(file: &Fields<'_>) -> Result<()> {
    file.read::<()>("telemetry", |node| {
        Err(node.error("this key requires tidegate's `otel` feature"))
    })
    .map(drop)
}

#[cfg(feature = "otel")]
pub fn read(file: &Fields<'_>) -> Result<TelemetrySettings> {
    let section = file.section("telemetry", &["otlp_endpoint", "otlp_protocol", "service_name"])?;
    let mut settings = TelemetrySettings::default();
    // A blank value, as from `${COLLECTOR:-}`, counts as absent.
    settings =
        section.update("otlp_endpoint", settings, |settings, node| match node.text()?.trim() {
            "" => Ok(settings),
            url => Ok(node
                .with_position_unredacted(settings.otlp_endpoint(url))?
                .with_redactor(node.redactor())),
        })?;
    settings = section.update("otlp_protocol", settings, |settings, node| {
        Ok(settings.otlp_protocol(node.parse()?))
    })?;
    section.update("service_name", settings, |settings, node| match node.text()?.trim() {
        "" => Ok(settings),
        name => Ok(settings.service_name(name)),
    })
}
