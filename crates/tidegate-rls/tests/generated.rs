//! Verifies that the code in `src/generated` matches the definitions in `proto`.
//!
//! After editing `proto`, regenerate it with `UPDATE_GENERATED=1 cargo test -p tidegate-rls`.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::path::Path;

const GENERATED_DIRECTORY: &str = "src/generated";

/// Compiles `proto` into `output_directory`. It runs in process, so `protoc` is not required.
fn generate_code(output_directory: &Path) {
    let mut compiler = protox::Compiler::new(["proto"]).unwrap();
    compiler.include_imports(true).open_file("service.proto").unwrap();
    fs::write(output_directory.join("descriptors.bin"), compiler.encode_file_descriptor_set())
        .unwrap();
    tonic_prost_build::configure()
        .out_dir(output_directory)
        .build_transport(false)
        .bytes(".")
        .extern_path(
            ".envoy.extensions.common.ratelimit.v3.RateLimitDescriptor.Entry",
            "crate::Entry",
        )
        .extern_path(".envoy.config.core.v3.HeaderValue", "crate::Entry")
        .include_file("packages.rs")
        .compile_fds(compiler.file_descriptor_set())
        .unwrap();
}

fn read_files(directory: &Path) -> BTreeMap<OsString, Vec<u8>> {
    let entries = fs::read_dir(directory).unwrap().map(Result::unwrap);
    entries.map(|entry| (entry.file_name(), fs::read(entry.path()).unwrap())).collect()
}

#[test]
fn generated_code_matches_the_proto_files() {
    let generated_directory = Path::new(GENERATED_DIRECTORY);
    if std::env::var_os("UPDATE_GENERATED").is_some() {
        fs::remove_dir_all(generated_directory).unwrap();
        fs::create_dir(generated_directory).unwrap();
        generate_code(generated_directory);
    }
    let expected_directory = tempfile::tempdir().unwrap();
    generate_code(expected_directory.path());
    assert!(
        read_files(generated_directory) == read_files(expected_directory.path()),
        "{GENERATED_DIRECTORY} is stale; run `UPDATE_GENERATED=1 cargo test -p tidegate-rls`"
    );
}
