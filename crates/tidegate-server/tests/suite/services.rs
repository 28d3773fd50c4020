//! External programs that the tests run.

use std::process::{Child, Command, Stdio};

use crate::harness::TestDirectory;

pub const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

/// Reads the file at `path`, relative to the repository's root.
pub fn read_repository_file(path: &str) -> String {
    std::fs::read_to_string(format!("{ROOT}/{path}")).unwrap()
}

/// Builds a command for a system program, or for one that scripts/install-services installed.
pub fn command(program: &str, arguments: &str, directory: &TestDirectory) -> Command {
    let path = format!("{ROOT}/target/services/bin:{}", std::env::var("PATH").unwrap());
    let mut command = Command::new(program);
    command.args(arguments.split_whitespace()).current_dir(directory.path(""));
    command.env_clear().env("PATH", path);
    command
}

#[track_caller]
pub fn run(command: &mut Command) {
    let output = command.output().expect("run scripts/install-services");
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success(), "{printed}");
}

/// A background process that is killed on drop.
pub struct BackgroundProcess(Child);

impl BackgroundProcess {
    pub fn start(command: &mut Command) -> Self {
        Self(command.stdout(Stdio::null()).spawn().expect("run scripts/install-services"))
    }
}

impl Drop for BackgroundProcess {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
