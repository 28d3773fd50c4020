//! Parses and formats database URLs.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use super::DatabaseError;
use crate::error::Invalid;
use crate::redact::Redactor;

/// The location of a database: `sqlite://FILE`, `postgres://user:password@host/name` or
/// `mysql://user:password@host/name`. It is formatted without its password.
#[derive(Clone)]
pub struct DatabaseUrl {
    text: String,
    pub(crate) target: Target,
    pub(crate) redactor: Redactor,
    /// Whether the server is sent `PGPASSWORD`, or the contents of a password file.
    pub(crate) uses_ambient_password: bool,
}

#[derive(Clone)]
pub(crate) enum Target {
    #[cfg(feature = "sqlite")]
    Sqlite(PathBuf),
    #[cfg(feature = "postgres")]
    Postgres(Box<sqlx::postgres::PgConnectOptions>),
    #[cfg(feature = "mysql")]
    Mysql(Box<sqlx::mysql::MySqlConnectOptions>),
}

impl DatabaseUrl {
    /// Returns the URL of the SQLite database in `file`, which is created on first use.
    #[cfg(feature = "sqlite")]
    pub fn sqlite(file: impl Into<PathBuf>) -> Self {
        let file = file.into();
        Self {
            text: file.display().to_string(),
            target: Target::Sqlite(file),
            redactor: Redactor::default(),
            uses_ambient_password: false,
        }
    }

    pub(crate) fn with_redactor(self, redactor: Redactor) -> Self {
        Self { redactor, ..self }
    }

    /// Names the database in `error`, and redacts any part of the URL that it quotes.
    pub(crate) fn annotate_error(&self, error: DatabaseError) -> DatabaseError {
        error.redact(&self.redactor).with_context(self)
    }

    pub(crate) fn file(&self) -> Option<&Path> {
        #[cfg(feature = "sqlite")]
        if let Target::Sqlite(file) = &self.target {
            return Some(file);
        }
        None
    }

    /// Returns the default directory of the audit spool.
    pub(crate) fn default_spool(&self) -> PathBuf {
        self.file().map_or("tidegate-data/spool".into(), |file| file.with_added_extension("spool"))
    }
}

#[cfg(feature = "postgres")]
const POSTGRES_OPTIONS: &str = "sslmode, ssl-mode, sslrootcert, ssl-root-cert, ssl-ca, sslcert, ssl-cert, \
    sslkey, ssl-key, host, hostaddr, port, dbname, user, password, application_name, options, \
    statement-cache-capacity";
#[cfg(feature = "mysql")]
const MYSQL_OPTIONS: &str = "ssl-mode, sslmode, ssl-ca, sslca, ssl-cert, sslcert, ssl-key, sslkey, \
    tls-sni-servername, socket, charset, collation, timezone, time-zone, statement-cache-capacity";

/// Rejects unknown options. sqlx ignores them, which can disable TLS, and may log their values.
#[cfg(any(feature = "postgres", feature = "mysql"))]
fn check_options(url: &str, known: &str) -> Result<(), Invalid> {
    let query = url.split_once('?').unwrap_or_default().1;
    let is_known =
        |option: &str| known.split(", ").any(|name| option.split('=').next() == Some(name));
    let mut options = query.split('&').filter(|option| !option.is_empty());
    let Some(option) = options.find(|option| !is_known(option)) else { return Ok(()) };
    // Before an `@`, or with no `=`, it may be part of a password.
    let problem = match option.split_once('=').filter(|_| !query.contains('@')) {
        Some((name, _)) => format!("unknown option, `{}`", name.escape_debug()),
        None => "unknown option, or a `?` in its password that should be `%3F`".to_owned(),
    };
    Err(Invalid::new(format!("the URL has an {problem}; the options are {known}")))
}

impl FromStr for DatabaseUrl {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (scheme, rest) = text.trim().split_once(':').unwrap_or_default();
        let scheme = scheme.to_ascii_lowercase();
        // sqlx's own error may quote the password.
        #[cfg(any(feature = "postgres", feature = "mysql"))]
        let create_syntax_error = || {
            Invalid::new(format!(
                "write the database as {scheme}://user:password@host:port/name, with `%`, `/`, `?` and `#` \
                 in a password as `%25`, `%2F`, `%3F` and `%23`, and with valid options, such as {}",
                if scheme.starts_with('p') {
                    "sslmode=verify-full"
                } else {
                    "ssl-mode=verify_identity"
                }
            ))
        };
        let text = format!("{scheme}:{rest}");
        let (target, uses_ambient_password) = match &*scheme {
            #[cfg(feature = "sqlite")]
            "sqlite" => match rest.trim_prefix("//") {
                file if file.is_empty() || file == ":memory:" || file.contains('?') => {
                    return Err(Invalid::new("name a file and no options: sqlite://tidegate.db"));
                }
                file => (Target::Sqlite(file.into()), false),
            },
            #[cfg(feature = "postgres")]
            "postgres" | "postgresql" => {
                check_options(&text, POSTGRES_OPTIONS)?;
                let url = text.parse().map_err(|_| create_syntax_error())?;
                let options =
                    sqlx::ConnectOptions::from_url(&url).map_err(|_| create_syntax_error())?;
                let has_password =
                    url.password().is_some() || url.query_pairs().any(|pair| pair.0 == "password");
                (Target::Postgres(Box::new(options)), !has_password)
            }
            #[cfg(feature = "mysql")]
            "mysql" | "mariadb" => {
                check_options(&text, MYSQL_OPTIONS)?;
                (Target::Mysql(Box::new(text.parse().map_err(|_| create_syntax_error())?)), false)
            }
            other => {
                let feature = other.replace("postgresql", "postgres").replace("mariadb", "mysql");
                return Err(Invalid::new(
                    if ["sqlite", "postgres", "mysql"].contains(&&*feature) {
                        format!("this database needs tidegate's `{feature}` feature")
                    } else {
                        "a database's URL begins with sqlite://, postgres:// or mysql://".to_owned()
                    },
                ));
            }
        };
        Ok(Self { text, target, redactor: Redactor::default(), uses_ambient_password })
    }
}

impl PartialEq for DatabaseUrl {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl Eq for DatabaseUrl {}

impl fmt::Display for DatabaseUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match &self.target {
            #[cfg(feature = "sqlite")]
            Target::Sqlite(file) => format!("SQLite in {}", file.display()),
            #[cfg(feature = "postgres")]
            Target::Postgres(options) => {
                format!("PostgreSQL at {}:{}", options.get_host(), options.get_port())
            }
            #[cfg(feature = "mysql")]
            Target::Mysql(options) => {
                format!("MySQL at {}:{}", options.get_host(), options.get_port())
            }
        };
        f.write_str(&self.redactor.redact(name))
    }
}

impl fmt::Debug for DatabaseUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
