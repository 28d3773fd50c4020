//! Rejects rules that would send a server credentials from the environment without a `${NAME}`.

use super::node::{Fields, Result};
use super::{Config, Reader};

/// Each key of the rules that names a server, with a variable that would be sent to that server.
type Credentials = Vec<(&'static str, String)>;

impl Reader {
    /// Treats the credentials as variables that the rules read, as the server's owner receives
    /// them.
    pub(super) fn check_ambient_credentials(
        &self,
        file: &Fields<'_>,
        config: &Config,
    ) -> Result<()> {
        for (key, name) in [list_passwords(config), self.list_headers(config)].concat() {
            file.read(key, |node| {
                self.read_variable(&name).map_err(|error| {
                    node.error(format_args!(
                        "this server would be sent any {name}, so remove it from these rules and set it \
                         with a flag or a variable; {error}"
                    ))
                })
            })?;
        }
        Ok(())
    }

    fn list_headers(&self, _config: &Config) -> Credentials {
        cfg_select! {
            feature = "otel" => {
                let is_set =
                    |name: &str| (self.variable)(name).is_some_and(|value| !value.trim().is_empty());
                _config.telemetry.list_ambient_headers(is_set).map(|name| ("telemetry", name)).collect()
            }
            _ => Vec::new(),
        }
    }
}

fn list_passwords(_config: &Config) -> Credentials {
    cfg_select! {
        feature = "database" => {
            let in_store =
                matches!(&_config.store.url, super::StoreUrl::Sql(url) if url.uses_ambient_password);
            let in_database = _config.database.as_ref().is_some_and(|url| url.uses_ambient_password);
            let keys = [in_store.then_some("store"), in_database.then_some("database")];
            keys.into_iter().flatten().map(|key| (key, "PGPASSWORD".to_owned())).collect()
        }
        _ => Vec::new(),
    }
}
