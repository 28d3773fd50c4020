//! Loads the configuration files of envoyproxy/ratelimit into a descriptor tree for each domain.

mod directory;
mod load;
mod tree;
mod yaml;

use std::path::Path;

pub use directory::ConfigDirectory;
pub use load::Domains;
pub use tree::{Leaf, Node, build_counter_key};

/// Returns true if `path` is a directory or an Envoy configuration file, rather than a rules file.
pub fn is_envoy_config(path: &Path) -> bool {
    // A pipe can be read only once, so it is left for the rules reader.
    path.is_dir()
        || path.is_file()
            && directory::read_files(path)
                .is_ok_and(|files| files.iter().any(|file| yaml::has_envoy_keys(&file.text)))
}
