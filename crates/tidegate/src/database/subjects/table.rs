//! The table of subjects.
//!
//! Each write takes the next revision under a row lock, so revisions are committed in order and a
//! polling node misses none. A removed subject stays as an empty row, so that nodes see the
//! removal.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::clock::Millis;
use crate::database::audit::to_storable;
use crate::database::{DatabaseError, Result};
use crate::gate::subjects::{Subject, SubjectId};
use crate::sql::connection::{Connection, OnConflict, Row, Value};
use crate::sql::pool::Pool;

pub const REVISIONS_TABLE: &str = "tidegate_revisions";
pub const SUBJECTS_ROW: &str = "subjects";
/// Followed by an attribute's name, the row that marks it as having subjects.
const ATTRIBUTE_ROW_PREFIX: &str = "subjects of ";
pub const CHANGES_PER_PAGE: usize = 1_000;

/// The column `terms`, in JSON.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct StoredSubject {
    plan: Option<String>,
    overrides: BTreeMap<String, Vec<String>>,
    overrides_expire: BTreeMap<String, u64>,
    expires: Option<u64>,
    renews: Option<u64>,
}

impl From<Subject> for StoredSubject {
    fn from(Subject { plan, overrides, overrides_expire, expires, renews }: Subject) -> Self {
        let [expires, renews] = [expires, renews].map(|time| time.map(|time| time.0));
        let overrides_expire =
            overrides_expire.into_iter().map(|(rule, at)| (rule, at.0)).collect();
        Self { plan, overrides, overrides_expire, expires, renews }
    }
}

impl From<StoredSubject> for Subject {
    fn from(
        StoredSubject { plan, overrides, overrides_expire, expires, renews }: StoredSubject,
    ) -> Self {
        let [expires, renews] = [expires, renews].map(|time| time.map(Millis));
        let overrides_expire =
            overrides_expire.into_iter().map(|(rule, at)| (rule, Millis(at))).collect();
        Self { plan, overrides, overrides_expire, expires, renews }
    }
}

/// A row of `tidegate_subjects`.
#[derive(Clone)]
pub struct SubjectRow {
    pub id: SubjectId,
    pub attribute: String,
    /// The attribute's value, or its digest if it is secret. It is only for display.
    pub shown: String,
    pub subject: Subject,
}

impl SubjectRow {
    /// Serializes the row for a step of the history.
    pub fn to_json(&self) -> String {
        let terms = StoredSubject::from(self.subject.clone());
        let row = (format_id(self.id), &self.attribute, &self.shown, terms);
        serde_json::to_string(&row).expect("serializing to memory cannot fail")
    }

    pub fn from_json(text: &str) -> Result<Self> {
        let (id, attribute, shown, terms): (String, _, _, StoredSubject) =
            serde_json::from_str(text).map_err(create_parse_error)?;
        Ok(Self { id: parse_id(&id)?, attribute, shown, subject: terms.into() })
    }

    /// Returns when the last override expires, or 0 if there is none.
    fn overridden_until(&self) -> i64 {
        let Subject { overrides, overrides_expire, expires, .. } = &self.subject;
        let get_expiry = |rule| overrides_expire.get(rule).copied().unwrap_or(Millis::LATEST);
        let last = overrides.keys().map(get_expiry).max().unwrap_or_default();
        last.min(expires.unwrap_or(Millis::LATEST)).min(Millis::LATEST).0 as i64
    }
}

fn format_id(id: SubjectId) -> String {
    format!("{:032x}", id.0)
}

fn create_parse_error(cause: impl std::fmt::Display) -> DatabaseError {
    DatabaseError::transient(format_args!("a subject's row is unreadable: {cause}"))
}

fn parse_id(text: &str) -> Result<SubjectId> {
    u128::from_str_radix(text, 16).map(SubjectId).map_err(create_parse_error)
}

fn parse_row(row: &Row) -> Result<(SubjectId, Subject)> {
    let terms: StoredSubject = serde_json::from_str(row.text(1)?).map_err(create_parse_error)?;
    Ok((parse_id(row.text(0)?)?, terms.into()))
}

/// Upserts `subjects`, which must have distinct ids. It requires a transaction.
pub async fn write(connection: &mut Connection, subjects: &[SubjectRow]) -> Result<()> {
    let count = subjects.len() as i64;
    let first = connection.increment(REVISIONS_TABLE, SUBJECTS_ROW, count).await? - count + 1;
    let non_blank = subjects.iter().filter(|subject| !subject.subject.is_blank());
    for attribute in
        std::collections::BTreeSet::from_iter(non_blank.map(|subject| &subject.attribute))
    {
        connection
            .increment(REVISIONS_TABLE, &format!("{ATTRIBUTE_ROW_PREFIX}{attribute}"), 0)
            .await?;
    }
    let format_columns = |SubjectRow { id, shown, subject, .. }: &SubjectRow| {
        let terms = serde_json::json!(StoredSubject::from(subject.clone()));
        [format_id(*id), to_storable(shown).into_owned(), terms.to_string()]
    };
    let texts: Vec<_> = subjects.iter().map(format_columns).collect();
    let rows: Vec<_> = (subjects.iter().zip(&texts).zip(first..))
        .map(|((subject, texts), revision)| {
            let [digest, shown, terms] = texts.each_ref().map(|text| Value::Text(text));
            let until = subject.overridden_until().into();
            [digest, revision.into(), Value::Text(&subject.attribute), shown, terms, until]
        })
        .collect();
    let columns = ["digest", "revision", "attribute", "shown", "terms", "overridden_until"];
    connection.insert("tidegate_subjects", columns, &rows, OnConflict::Replace).await
}

/// Returns a subject, and blocks other writes of subjects until the transaction ends.
pub async fn lock(connection: &mut Connection, id: SubjectId) -> Result<Subject> {
    const SQL: &str = "SELECT digest, terms FROM tidegate_subjects WHERE digest = ?";
    connection.increment(REVISIONS_TABLE, SUBJECTS_ROW, 0).await?;
    let rows = connection.run(SQL, &[Value::Text(&format_id(id))]).await?;
    Ok(rows.first().map(parse_row).transpose()?.map_or_default(|(_, subject)| subject))
}

pub async fn read_overridden(pool: &Pool, now: Millis, limit: i64) -> Result<Vec<SubjectRow>> {
    const SQL: &str = "SELECT digest, terms, attribute, shown FROM tidegate_subjects \
                       WHERE overridden_until > ? LIMIT ?";
    let parse_full_row = |row: &Row| {
        let (id, subject) = parse_row(row)?;
        let attribute = row.text(2)?;
        let shown = row.text(3)?;
        Ok(SubjectRow { id, attribute: attribute.into(), shown: shown.into(), subject })
    };
    let values = [now.0 as i64, limit].map(Value::from);
    pool.connection().await?.run(SQL, &values).await?.iter().map(parse_full_row).collect()
}

pub async fn find_id(pool: &Pool, attribute: &str, shown: &str) -> Result<Option<SubjectId>> {
    const SQL: &str =
        "SELECT digest FROM tidegate_subjects WHERE attribute = ? AND shown = ? LIMIT 1";
    let rows = pool.connection().await?.run(SQL, &[attribute.into(), shown.into()]).await?;
    rows.first().map(|row| parse_id(row.text(0)?)).transpose()
}

pub async fn read_subjects(pool: &Pool, ids: &[SubjectId]) -> Result<Vec<(SubjectId, Subject)>> {
    const SQL: &str = "SELECT digest, terms FROM tidegate_subjects WHERE digest IN ()";
    let digests: Vec<_> = ids.iter().copied().map(format_id).collect();
    let digests: Vec<_> = digests.iter().map(|digest| Value::Text(digest)).collect();
    pool.connection()
        .await?
        .run_with_list(SQL, &[], &digests)
        .await?
        .iter()
        .map(parse_row)
        .collect()
}

/// Returns the last revision, and the attributes that have subjects.
pub async fn read_summary(pool: &Pool) -> Result<(i64, Vec<String>)> {
    let mut revision = 0;
    let mut attributes = Vec::new();
    let sql = format!("SELECT name, amount FROM {REVISIONS_TABLE}");
    for row in pool.connection().await?.run(&sql, &[]).await? {
        match row.text(0)? {
            SUBJECTS_ROW => revision = row.number(1)?,
            name => attributes.extend(name.strip_prefix(ATTRIBUTE_ROW_PREFIX).map(String::from)),
        }
    }
    Ok((revision, attributes))
}

/// Returns the subjects whose last change is in the page of revisions after `revision`.
pub async fn read_changes_after(pool: &Pool, revision: i64) -> Result<Vec<(SubjectId, Subject)>> {
    const SQL: &str =
        "SELECT digest, terms FROM tidegate_subjects WHERE revision > ? AND revision <= ?";
    let range = [revision, revision + CHANGES_PER_PAGE as i64].map(Value::from);
    pool.connection().await?.run(SQL, &range).await?.iter().map(parse_row).collect()
}
