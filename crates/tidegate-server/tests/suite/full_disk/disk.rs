//! A data directory that a test can fill.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use crate::harness::{Server, TestDirectory};

const DATA_DIRECTORY: &str = "tidegate-data";

/// An 8 MiB tmpfs in a user namespace. Where those are forbidden, as in a default container, a limit
/// on the size of the server's files makes its writes fail instead.
pub struct Disk {
    pub directory: TestDirectory,
    /// Keeps the namespace alive until its standard input closes.
    namespace_owner: Option<Child>,
    is_full: bool,
}

impl Disk {
    pub fn new(rules: &str) -> Self {
        let directory = TestDirectory::with_rules(rules);
        fs::create_dir(directory.path(DATA_DIRECTORY)).unwrap();
        let mut owner = Command::new("unshare")
            .args(["--map-root-user", "--mount", "sh", "-c"])
            .arg(r#"mount -t tmpfs -o size=8m tmpfs "$0" && echo mounted && exec cat"#)
            .arg(directory.path(DATA_DIRECTORY))
            .current_dir(directory.path(""))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let is_mounted = BufReader::new(owner.stdout.take().unwrap()).lines().next().is_some();
        if !is_mounted {
            owner.wait().unwrap();
        }
        Self { directory, namespace_owner: is_mounted.then_some(owner), is_full: false }
    }

    /// Returns the path, as the test sees it, of `name` in the data directory.
    pub fn get_path(&self, name: &str) -> PathBuf {
        let working_directory = match &self.namespace_owner {
            Some(owner) => format!("/proc/{}/cwd", owner.id()).into(),
            None => self.directory.path(""),
        };
        working_directory.join(DATA_DIRECTORY).join(name)
    }

    pub fn start_server(&self, arguments: &str) -> Server {
        let wrapper = match &self.namespace_owner {
            Some(owner) => {
                format!(
                    "nsenter --target {} --user --mount --preserve-credentials --wd",
                    owner.id()
                )
            }
            None if self.is_full => "prlimit --fsize=0:unlimited".to_owned(),
            None => String::new(),
        };
        let script = format!(r#"trap '' XFSZ; exec {wrapper} "$0" serve {arguments}"#);
        let mut command = Command::new("sh");
        command.args(["-c", &script, env!("CARGO_BIN_EXE_tidegate")]);
        Server::start(command.current_dir(self.directory.path("")))
    }

    /// Uses up all free space. `server` is the one that is running, if any.
    pub fn fill(&mut self, server: Option<&Server>) {
        self.is_full = true;
        if self.namespace_owner.is_some() {
            let filler = File::options().create(true).append(true).open(self.get_path("filler"));
            let error = io::copy(&mut io::repeat(0), &mut filler.unwrap()).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::StorageFull);
        } else if let Some(server) = server {
            server.limit_file_size(Some(0));
        }
    }

    pub fn free_space(&mut self, server: &Server) {
        self.is_full = false;
        match self.namespace_owner {
            Some(_) => fs::remove_file(self.get_path("filler")).unwrap(),
            None => server.limit_file_size(None),
        }
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        if let Some(owner) = &mut self.namespace_owner {
            let _ = owner.wait();
        }
    }
}
