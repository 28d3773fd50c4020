//! The three server processes, and a load balancer over those that are running.

use std::fs::{self, File};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use reqwest::Method;
use reqwest::blocking::RequestBuilder;
use tempfile::TempDir;
use tidegate_testkit::{find_free_port, wait_until};

use crate::history::{Instance, read_unix_ms};
use crate::rules;

pub const NODE_COUNT: usize = 3;
/// The node that is never killed, so that a memory leak accumulates over the entire run.
pub const SURVIVOR: usize = 0;
const ADMIN_TOKEN: &str = "the-admin-token-of-the-soak";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub struct Target {
    pub instance: Instance,
    pub process: u32,
    pub url: String,
    /// A client per process, so that no pooled connection to an earlier process is reused.
    pub client: reqwest::Client,
}

#[derive(Clone, Default)]
pub struct Balancer(Arc<Mutex<Vec<Target>>>);

impl Balancer {
    pub fn list_targets(&self) -> Vec<Target> {
        self.0.lock().unwrap().clone()
    }

    pub fn choose_target(&self) -> Target {
        let targets = self.0.lock().unwrap();
        targets[fastrand::usize(..targets.len())].clone()
    }
}

struct Process(Child);

/// Kills the process with SIGKILL.
impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub struct Nodes {
    pub balancer: Balancer,
    processes: [Option<Process>; NODE_COUNT],
    ports: [u16; NODE_COUNT],
    server: PathBuf,
    arguments: String,
    directory: TempDir,
    client: reqwest::blocking::Client,
}

impl Nodes {
    pub fn start(server: &Path, store: &str, database: &str) -> Result<Self> {
        let mut nodes = Self {
            balancer: Balancer::default(),
            processes: Default::default(),
            ports: [(); NODE_COUNT].map(|()| find_free_port()),
            server: std::path::absolute(server)?,
            arguments: format!("serve --store {store} --database {database}"),
            directory: tempfile::tempdir()?,
            client: reqwest::blocking::Client::builder()
                .no_proxy()
                .timeout(REQUEST_TIMEOUT * 6)
                .build()?,
        };
        nodes.write_rules(rules::WINDOW.limit)?;
        (0..NODE_COUNT).try_for_each(|node| nodes.launch(node))?;
        Ok(nodes)
    }

    pub fn write_rules(&self, window_limit: u64) -> Result<()> {
        let [staging_path, file] =
            ["draft", "tidegate.json"].map(|name| self.directory.path().join(name));
        fs::write(&staging_path, rules::format_rules_file(window_limit))?;
        Ok(fs::rename(staging_path, file)?)
    }

    pub fn data_directory(&self, node: usize) -> PathBuf {
        self.directory.path().join(format!("node-{node}"))
    }

    /// Starts a node, and adds it to the balancer as soon as it responds.
    pub fn launch(&mut self, node: usize) -> Result<()> {
        let address = format!("127.0.0.1:{}", self.ports[node]);
        let data_path = self.data_directory(node);
        let log =
            File::options().create(true).append(true).open(data_path.with_extension("log"))?;
        let client = reqwest::Client::builder().no_proxy().timeout(REQUEST_TIMEOUT).build()?;
        let instance = Instance { node, start_ms: read_unix_ms() };
        let spawn_result = Command::new(&self.server)
            .args(self.arguments.split(' '))
            .args(["--listen", &address, "--data-dir"])
            .arg(data_path)
            .env_clear()
            .env("TIDEGATE_ADMIN_TOKEN", ADMIN_TOKEN)
            .current_dir(&self.directory)
            .stderr(log)
            .spawn();
        let mut process =
            Process(spawn_result.with_context(|| format!("cannot run {}", self.server.display()))?);
        let mut exit_status = None;
        wait_until(|| {
            exit_status = process.0.try_wait().ok().flatten();
            exit_status.is_some() || TcpStream::connect(&address).is_ok()
        });
        if let Some(status) = exit_status {
            anyhow::bail!(
                "node {node} did not start ({status}); see {:?}",
                self.persist_directory()
            );
        }
        let url = format!("http://{address}");
        // It may bind its port before it is ready.
        self.client.get(format!("{url}/health")).send()?;
        self.balancer.0.lock().unwrap().push(Target {
            instance,
            process: process.0.id(),
            url,
            client,
        });
        self.processes[node] = Some(process);
        Ok(())
    }

    /// Kills `node` before removing it from the balancer, so that some requests are in flight.
    pub fn kill(&mut self, node: usize) -> Instance {
        self.processes[node] = None;
        let mut targets = self.balancer.0.lock().unwrap();
        let index = targets.iter().position(|target| target.instance.node == node);
        targets.remove(index.expect("the node was running")).instance
    }

    pub fn request(&self, node: usize, method: Method, path: &str) -> RequestBuilder {
        let url = format!("http://127.0.0.1:{}{path}", self.ports[node]);
        self.client.request(method, url).bearer_auth(ADMIN_TOKEN)
    }

    pub fn assign_plans(&self) -> Result<()> {
        for user in 0..rules::PLANNED_USER_COUNT {
            let path = format!("/admin/subjects/user/{user}");
            let request = self.request(SURVIVOR, Method::PUT, &path).body(r#"{"plan":"pro"}"#);
            request.send()?.error_for_status()?;
        }
        Ok(())
    }

    pub fn read_ledger_usage(&self) -> Result<u64> {
        let mut check = rules::LEDGER.build_check(0);
        check["cost"] = 0.into();
        let request = self.request(SURVIVOR, Method::POST, "/check").body(check.to_string());
        let response: serde_json::Value = serde_json::from_str(&request.send()?.text()?)?;
        Ok(rules::LEDGER.limit
            - response["remaining"].as_u64().context("the reply has no `remaining`")?)
    }

    pub fn persist_directory(&mut self) -> &Path {
        self.directory.disable_cleanup(true);
        self.directory.path()
    }
}
