//! Parses the keys `database` and `audit`.

use super::node::{Fields, Node, Result};
#[cfg(feature = "database")]
use crate::database::{AuditOptions, DatabaseUrl};

#[cfg(not(feature = "database"))]
pub fn reject_keys(file: &Fields<'_>) -> Result<()> {
    let reject = |node: &Node| {
        Err(node.error("this key requires tidegate's `sqlite`, `postgres` or `mysql` feature"))
    };
    ["database", "audit"].into_iter().try_for_each(|key| file.read::<()>(key, reject).map(drop))
}

#[cfg(feature = "database")]
pub fn read_database(file: &Fields<'_>) -> Result<Option<DatabaseUrl>> {
    // A blank value, as from `${DATABASE_URL:-}`, counts as absent.
    let parse_url = |node: &Node| match node.text()?.trim() {
        "" => Ok(None),
        url => Ok(Some(
            node.with_position_unredacted(url.parse::<DatabaseUrl>())?
                .with_redactor(node.redactor()),
        )),
    };
    Ok(file.read("database", parse_url)?.flatten())
}

#[cfg(feature = "database")]
pub fn read_options(file: &Fields<'_>) -> Result<AuditOptions> {
    const KEYS: &[&str] =
        &["retention", "refusal_retention", "max_refusals", "spool", "max_spool_mib"];
    let audit = file.section("audit", KEYS)?;
    let mut options = AuditOptions::default();
    options = audit
        .update("retention", options, |options, node| Ok(options.retention(node.duration()?)))?;
    options = audit.update("refusal_retention", options, |options, node| {
        Ok(options.refusal_retention(node.duration()?))
    })?;
    options = audit.update("max_refusals", options, |options, node| {
        Ok(options.max_refusals(node.integer()?))
    })?;
    options = audit.update("spool", options, |options, node| {
        Ok(options.spool(node.text()?).with_redactor(node.redactor()))
    })?;
    audit.update("max_spool_mib", options, |options, node| {
        node.with_position(options.max_spool_mib(node.integer()?))
    })
}
