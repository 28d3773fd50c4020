//! Tests of the custom file store.

use std::process::{Command, Stdio};

use tidegate::store::conformance;
use tidegate_examples::file_store::FileStore;

#[tokio::test(flavor = "multi_thread")]
async fn passes_conformance_suite() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("counters.json");
    conformance::check(async |clock| FileStore::new(&path, clock)).await.unwrap();
}

#[test]
fn three_of_eight_concurrent_processes_are_admitted() {
    let directory = tempfile::tempdir().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_example"));
    command.args(["file-store", "counters.json", "alice"]).current_dir(&directory);
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    let outputs =
        [(); 8].map(|()| command.spawn().unwrap()).map(|child| child.wait_with_output().unwrap());
    let refused = outputs.iter().filter(|output| output.stderr.starts_with(b"refused for"));
    assert_eq!(
        (outputs.iter().filter(|output| output.status.success()).count(), refused.count()),
        (3, 5)
    );
}
