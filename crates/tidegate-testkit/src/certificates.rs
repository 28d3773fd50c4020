//! Certificates for servers on loopback.

use std::path::Path;
use std::process::Command;

/// Writes `NAME.pem` and `NAME.key` to `directory` for two unrelated certificate authorities, `ca`
/// and `stranger`, and for `leaf`, which `ca` signs for 127.0.0.1.
pub fn make_certificates(directory: &Path) {
    let common_options =
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2";
    let leaf_options = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1";
    for (name, extra_options) in [("ca", ""), ("stranger", ""), ("leaf", leaf_options)] {
        let arguments = format!(
            "{common_options} -subj /CN={name} -keyout {name}.key -out {name}.pem {extra_options}"
        );
        let mut command = Command::new("openssl");
        let output =
            command.args(arguments.split_whitespace()).current_dir(directory).output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }
}
