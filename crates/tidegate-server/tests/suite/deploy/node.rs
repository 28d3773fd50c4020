//! A directory that simulates the file system of a container or a machine, and a server in it.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use crate::harness::{Server, TestDirectory};

pub struct Node {
    pub arguments: Vec<String>,
    pub variables: BTreeMap<String, String>,
    pub working_directory: String,
    root: TestDirectory,
}

impl Node {
    pub fn new<'a>(arguments: impl IntoIterator<Item = &'a str>) -> Self {
        Self {
            arguments: arguments.into_iter().map(str::to_owned).collect(),
            variables: BTreeMap::new(),
            working_directory: "/".to_owned(),
            root: TestDirectory::new(),
        }
    }

    pub fn set_variable(&mut self, name: &str, value: &str) {
        self.variables.insert(name.to_owned(), value.to_owned());
    }

    /// Maps an absolute path in the simulated file system to the real one.
    pub fn path(&self, path: &str) -> PathBuf {
        self.root.path(path.trim_start_matches('/'))
    }

    pub fn write_file(&self, directory: &str, name: &str, content: &str) {
        fs::create_dir_all(self.path(directory)).unwrap();
        fs::write(self.path(directory).join(name), content).unwrap();
    }

    pub fn command(&self, arguments: &[String]) -> Command {
        let map_path =
            |text: &String| if text.starts_with('/') { self.path(text) } else { text.into() };
        fs::create_dir_all(self.path(&self.working_directory)).unwrap();
        let mut command = self.root.command("");
        command
            .current_dir(self.path(&self.working_directory))
            .args(arguments.iter().map(map_path));
        command.envs(self.variables.iter().map(|(name, value)| (name, map_path(value))));
        command
    }

    /// Starts the server on loopback, regardless of its variables.
    pub fn start(&self) -> Server {
        let mut command = self.command(&self.arguments);
        Server::start(command.env("TIDEGATE_ENVOY_LISTEN", "127.0.0.1:0"))
    }

    /// Stops the server, and asserts that it saved its counters in `directory`.
    pub fn assert_saves_in(&self, directory: &str, server: Server) {
        server.stop();
        assert!(self.path(directory).join("counters").is_file(), "no counters in {directory}");
    }
}
