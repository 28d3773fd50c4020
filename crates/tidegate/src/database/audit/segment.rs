//! One file of the spool: one writer's batches, in order.
//!
//! In format 1 the file is named `WRITER.spool-1`, and integers are little-endian. Each batch is:
//!
//! ```text
//! records length: u64 | batch number: u64 | records | 128 bits of the SHA-256 of those three
//! ```
//!
//! The process that holds the file's lock delivers it. If that process exits, another takes the
//! lock.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use crate::digest;
use crate::sql::permissions;

const EXTENSION: &str = "spool-1";
const HEADER_BYTES: usize = 16;
const FRAMING_BYTES: u64 = 32;

/// Records that are committed together. A writer numbers its batches from 1.
pub struct Batch {
    pub number: u64,
    pub records: Vec<u8>,
}

pub struct Segment {
    pub writer: String,
    pub path: PathBuf,
    file: File,
    /// The number of bytes that are durable.
    pub len: AtomicU64,
    /// Whether the writer has finished appending.
    pub is_sealed: AtomicBool,
    /// Whether the forwarder has skipped a damaged range, so that the file must not be deleted.
    pub is_damaged: AtomicBool,
}

/// A failed [`Segment::append`].
pub struct AppendError {
    pub cause: io::Error,
    /// Whether the file is as it was before the call, so that more batches can be appended.
    pub is_rolled_back: bool,
}

/// Where a read ended.
pub enum ReadEnd {
    Offset(u64),
    /// The process exited while writing the last batch, so none of its decisions was returned.
    TornEnd,
    /// A damaged range. `resume_offset` is that of the next intact batch, or else of the end.
    Damage {
        resume_offset: u64,
    },
}

fn sync_parent_directory(path: &Path) -> io::Result<()> {
    let directory = path.parent().filter(|_| cfg!(unix));
    directory.map_or(Ok(()), |directory| File::open(directory)?.sync_all())
}

impl Segment {
    pub fn create(directory: &Path, writer: &str) -> io::Result<Self> {
        permissions::create_directory(directory)?;
        // The file is locked before it is renamed, or another process could adopt it as an orphan.
        let [temporary_path, path] =
            ["new", EXTENSION].map(|extension| directory.join(writer).with_extension(extension));
        let file = permissions::create_file(&temporary_path)?;
        let renamed = file.lock().and_then(|()| fs::rename(&temporary_path, &path));
        renamed
            .and_then(|()| sync_parent_directory(&path))
            .inspect_err(|_| drop(fs::remove_file(&temporary_path)))?;
        Ok(Self {
            writer: writer.to_owned(),
            path,
            file,
            len: 0.into(),
            is_sealed: false.into(),
            is_damaged: false.into(),
        })
    }

    /// Locks and returns the files in `directory` whose processes have exited. Empty files are
    /// deleted.
    pub fn adopt_orphans(directory: &Path) -> Vec<Self> {
        let adopt = |path: PathBuf| {
            path.extension().filter(|&extension| extension == EXTENSION)?;
            let file = File::open(&path).ok()?;
            file.try_lock().ok()?;
            // This uses the path, as the owner may have delivered and deleted the file since it was
            // opened.
            let len = fs::metadata(&path).ok()?.len();
            if len == 0 {
                let _ = fs::remove_file(&path);
                return None;
            }
            let writer = path.file_stem()?.to_str()?.to_owned();
            Some(Self {
                writer,
                path,
                file,
                len: len.into(),
                is_sealed: true.into(),
                is_damaged: false.into(),
            })
        };
        fs::read_dir(directory)
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|entry| adopt(entry.path()))
            .collect()
    }

    /// Appends `batch`, and returns the number of bytes written once they are durable.
    pub fn append(&self, batch: &Batch) -> Result<u64, AppendError> {
        let header = [batch.records.len() as u64, batch.number].map(u64::to_le_bytes);
        let mut frame = [header.as_flattened(), &batch.records].concat();
        frame.extend_from_slice(&digest(&frame).to_le_bytes());
        let written = (&self.file).write_all(&frame);
        // After a failed sync, the kernel's copy of the file may differ from the disk's.
        let is_write_error = written.is_err();
        written.and_then(|()| self.file.sync_data()).map_err(|cause| {
            let is_truncated = self.file.set_len(self.len.load(SeqCst)).is_ok();
            AppendError { cause, is_rolled_back: is_write_error && is_truncated }
        })?;
        Ok(frame.len() as u64)
    }

    /// Reads batches from `offset`, until it reaches `end` or has read `target_bytes`.
    pub fn read(
        &self,
        mut offset: u64,
        end: u64,
        target_bytes: u64,
    ) -> io::Result<(Vec<Batch>, ReadEnd)> {
        let mut file = BufReader::new(File::open(&self.path)?);
        let mut batches = Vec::new();
        let stop_offset = end.min(file.seek(SeekFrom::Start(offset))? + target_bytes);
        while offset < stop_offset {
            match read_frame(&mut file, end - offset)? {
                Frame::Intact(batch) => {
                    offset += batch.records.len() as u64 + FRAMING_BYTES;
                    batches.push(batch);
                }
                invalid => {
                    let read_end = match (find_next_frame(&mut file, offset, end)?, invalid) {
                        (None, Frame::Truncated) => ReadEnd::TornEnd,
                        (next, _) => ReadEnd::Damage { resume_offset: next.unwrap_or(end) },
                    };
                    return Ok((batches, read_end));
                }
            }
        }
        Ok((batches, ReadEnd::Offset(offset)))
    }

    /// Deletes the file durably, as the database is about to drop the count of its delivered
    /// batches.
    pub fn remove(&self) -> io::Result<()> {
        fs::remove_file(&self.path).and_then(|()| sync_parent_directory(&self.path))
    }

    pub fn damaged_path(&self) -> PathBuf {
        self.path.with_extension("damaged")
    }

    pub fn mark_as_damaged(&self) -> io::Result<()> {
        fs::rename(&self.path, self.damaged_path())
    }
}

enum Frame {
    Intact(Batch),
    Truncated,
    Corrupt,
}

/// Reads one batch from `source`, which has `available_bytes` left.
fn read_frame(mut source: impl Read, available_bytes: u64) -> io::Result<Frame> {
    let Some(max_len) = available_bytes.checked_sub(FRAMING_BYTES) else {
        return Ok(Frame::Truncated);
    };
    let mut header = [[0; 8]; 2];
    source.read_exact(header.as_flattened_mut())?;
    let [len, number] = header.map(u64::from_le_bytes);
    // No batch is empty or this long, and no writer writes this many.
    if !(1..=2 * super::MAX_PENDING_BYTES as u64).contains(&len) || !(1..1 << 48).contains(&number)
    {
        return Ok(Frame::Corrupt);
    } else if len > max_len {
        return Ok(Frame::Truncated);
    }
    let mut frame = header.as_flattened().to_vec();
    let mut checksum = [0; 16];
    source.by_ref().take(len).read_to_end(&mut frame)?;
    source.read_exact(&mut checksum)?;
    if digest(&frame) != u128::from_le_bytes(checksum) {
        return Ok(Frame::Corrupt);
    }
    Ok(Frame::Intact(Batch { number, records: frame.split_off(HEADER_BYTES) }))
}

/// Returns the offset of the first intact batch after the invalid one at `offset` and before `end`.
fn find_next_frame(
    file: &mut (impl Read + Seek),
    offset: u64,
    end: u64,
) -> io::Result<Option<u64>> {
    let mut rest = Vec::new();
    file.seek(SeekFrom::Start(offset))?;
    file.take(end - offset).read_to_end(&mut rest)?;
    let starts_frame = |&index: &usize| {
        matches!(read_frame(&rest[index..], (rest.len() - index) as u64), Ok(Frame::Intact(_)))
    };
    Ok((1..rest.len()).find(starts_frame).map(|index| offset + index as u64))
}
