//! The framing of files in which a node saves state across a restart.
//!
//! ```text
//! magic: 8 bytes  version: one byte  the value, in postcard  128 bits of the SHA-256 of all that
//! ```

use std::io::{self, Read, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::digest;
use tidegate_core::store::RestoreError;

pub struct Format {
    pub magic: [u8; 8],
    pub version: u8,
}

impl Format {
    pub fn write(&self, mut writer: impl Write, value: &impl Serialize) -> io::Result<()> {
        let bytes =
            postcard::to_vec(&(self.magic, self.version, value)).map_err(io::Error::other)?;
        writer.write_all(&bytes)?;
        writer.write_all(&digest(&bytes).to_le_bytes())
    }

    pub fn read<T: DeserializeOwned>(&self, mut reader: impl Read) -> Result<T, RestoreError> {
        let mut bytes = Vec::new();
        reader.read_to_end(&mut bytes)?;
        let content = match bytes.split_last_chunk() {
            Some((content, checksum)) if digest(content).to_le_bytes() == *checksum => content,
            _ => return Err(RestoreError::Damaged("checksum mismatch")),
        };
        match content.strip_prefix(&self.magic) {
            Some([version, value @ ..]) if *version == self.version => postcard::from_bytes(value)
                .map_err(|_| RestoreError::Damaged("cannot decode the content")),
            Some([version, ..]) if *version > self.version => {
                Err(RestoreError::Newer((*version).into()))
            }
            _ => Err(RestoreError::Damaged("unexpected file type")),
        }
    }
}
