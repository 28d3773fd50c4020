//! `tidegate explain` and `tidegate reset`: clients of a running server's admin API.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value;
use tidegate::config::ServerSettings;

use super::check_request::{CheckRequest, CheckResponse};
use crate::base::format::is_unsafe_to_print;
use crate::web::admin_token::{TOKEN_FILE, TOKEN_VARIABLE};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    request: CheckRequest,
    /// The admin token [default: for a server on this machine, the one in its data directory]
    #[arg(long, env = TOKEN_VARIABLE, hide_env_values = true, value_name = "TOKEN")]
    admin_token: Option<String>,
    /// The server's data directory
    #[arg(
        long,
        env = "TIDEGATE_DATA_DIR",
        default_value = "tidegate-data",
        value_name = "DIRECTORY"
    )]
    data_dir: PathBuf,
    /// Print the server's JSON response
    #[arg(long)]
    json: bool,
}

impl Args {
    pub async fn explain(self) -> Result<ExitCode> {
        let response = self.send_and_print("/admin/explain", format_explanation).await?;
        Ok(ExitCode::from(u8::from(!response.is_allowed)))
    }

    pub async fn reset(self) -> Result<()> {
        let format_line = |rule: &Value| {
            format!("Reset `{}` under rule `{}`.", as_str(&rule["client"]), as_str(&rule["name"]))
        };
        // The summary names any rule that was skipped and may still refuse.
        let format_lines = |response: &Value| {
            iter_array(&response["rules"])
                .map(format_line)
                .chain([as_str(&response["summary"]).to_owned()])
                .collect()
        };
        let response = self.send_and_print("/admin/reset", format_lines).await?;
        let is_reset = iter_array(&response.json["rules"]).next().is_some();
        ensure!(
            is_reset,
            "no rule applies to this check, so nothing was reset; name one with --rule"
        );
        Ok(())
    }

    async fn send_and_print(
        self,
        path: &str,
        format_response: impl Fn(&Value) -> Vec<String>,
    ) -> Result<CheckResponse> {
        let token = self.read_token()?;
        let response = self.request.send(path, false, Some(&token)).await?;
        // Client names are untrusted. JSON output is for programs, so only control characters are
        // replaced.
        let (lines, is_unsafe): (_, fn(char) -> bool) = if self.json {
            (vec![response.text.clone()], char::is_control)
        } else {
            (format_response(&response.json), is_unsafe_to_print)
        };
        for line in lines {
            writeln!(io::stdout(), "{}", line.replace(is_unsafe, "\u{fffd}"))?;
        }
        Ok(response)
    }

    fn read_token(&self) -> Result<String> {
        let token = match self.admin_token.clone().filter(|token| !token.is_empty()) {
            Some(token) => token,
            None => {
                let url = self.request.server.url("")?;
                let file = self.data_dir.join(TOKEN_FILE);
                ensure!(
                    tidegate::internal::is_loopback(&url),
                    "set {TOKEN_VARIABLE} for a server on another machine"
                );
                let hint = || {
                    format!("cannot read {}; set {TOKEN_VARIABLE} or --data-dir", file.display())
                };
                std::fs::read_to_string(&file).with_context(hint)?
            }
        };
        let token = ServerSettings::parse_token(token.trim_start_matches('\u{feff}'));
        token.map_err(|cause| anyhow!("invalid admin token: {cause}"))
    }
}

fn as_str(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn iter_array(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn format_duration(milliseconds: &Value) -> Option<String> {
    let seconds = milliseconds.as_u64()?.div_ceil(1_000);
    Some(format!("{:#}", jiff::SignedDuration::from_secs(seconds as i64)))
}

fn format_explanation(response: &Value) -> Vec<String> {
    let mut lines = vec![as_str(&response["summary"]).to_owned()];
    for rule in iter_array(&response["rules"]) {
        let [name, request, why] = ["name", "client", "why"].map(|field| as_str(&rule[field]));
        let shadow = if rule["shadow"] == true { " (shadow)" } else { "" };
        lines.extend([String::new(), format!("{name}{shadow} counts `{request}`, because {why}")]);
        lines.extend(format_rule_details(rule).into_iter().map(|line| format!("  {line}")));
    }
    let format_skipped =
        |rule: &Value| format!("  {}: {}", as_str(&rule["name"]), as_str(&rule["why"]));
    if iter_array(&response["skipped"]).next().is_some() {
        lines.extend([String::new(), "Not applied:".to_owned()]);
    }
    lines.into_iter().chain(iter_array(&response["skipped"]).map(format_skipped)).collect()
}

fn format_rule_details(rule: &Value) -> Vec<String> {
    let mut lines = Vec::new();
    for (kind, assignment) in
        ["plan", "override"].into_iter().filter_map(|kind| Some((kind, rule.get(kind)?)))
    {
        let until = assignment["expires"].as_str().map_or_default(|end| format!(", until {end}"));
        let unlisted =
            if assignment["unlisted"] == true { "; the rule does not list it" } else { "" };
        let [value, from] = ["value", "from"].map(|field| as_str(&assignment[field]));
        lines.push(format!("{kind} {value}, from {from}{until}{unlisted}"));
    }
    for limit in iter_array(&rule["limits"]) {
        let reset = format_duration(&limit["resetMs"]).filter(|_| limit["resetMs"] != 0);
        let reset = reset.map_or_default(|wait| format!(", fully replenished in {wait}"));
        lines.push(format!("{}: {} left{reset}", as_str(&limit["quota"]), limit["remaining"]));
    }
    if iter_array(&rule["limits"]).next().is_none() {
        lines.push("unlimited".to_owned());
    }
    lines.extend(format_duration(&rule["bannedForMs"]).map(|wait| format!("banned for {wait}")));
    lines.extend(rule["behindProxy"].as_str().map(String::from));
    lines
}
