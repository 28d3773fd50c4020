//! Saves the counters to a file, and restores them.
//!
//! Format 1, with integers little-endian:
//!
//! ```text
//! "TIDEGATE"  version: u64  hash secret: u128
//! for each counter: fingerprint, time, used, extra, expiry: u64  hits, reservations: u32
//!   then for each hit: time, cost: u64; then for each reservation: id, time, level: u64
//! 0: u64  SHA-256 of everything before it
//! ```
//!
//! Times are milliseconds since the Unix epoch. No key is stored, but the secret allows testing a
//! guessed key, so the file should be private.

use std::fmt;
use std::io::{self, BufReader, Read, Write};

use sha2::{Digest, Sha256};

use super::MemoryStore;
use super::fingerprint::{Fingerprint, Fingerprinter};
use super::table::Counter;
use crate::algorithm::{ExtendedState, Record, Reservation, State};
use crate::base::clock::Millis;
use tidegate_limit::MAX_EXACT;

const MAGIC: u64 = u64::from_le_bytes(*b"TIDEGATE");
const VERSION: u64 = 1;
const CHUNK_SIZE: usize = 256 << 10;

/// An error from restoring saved state.
#[derive(Debug)]
#[non_exhaustive]
pub enum RestoreError {
    /// The reader failed.
    Io(io::Error),
    /// The data is truncated, corrupt, or in another format. The text describes the defect.
    Damaged(&'static str),
    /// The data has this format version, which requires a newer release.
    Newer(u64),
}

impl MemoryStore {
    /// Writes every counter that has not expired to `writer`, and returns their number. Checks
    /// continue concurrently; each counter is saved as of some time during the call.
    ///
    /// # Errors
    ///
    /// Fails if `writer` does.
    pub fn save(&self, mut writer: impl Write) -> io::Result<u64> {
        let (table, secret) = (&self.counters.table, self.counters.fingerprints.secret);
        let (now, mut saved_count) = (self.time.now(), 0);
        let (mut chunk, mut checksum) = (Vec::with_capacity(2 * CHUNK_SIZE), Sha256::new());
        append_words(&mut chunk, [MAGIC, VERSION, secret as u64, (secret >> 64) as u64]);
        for shard in table.shards() {
            // The counters are copied, so that inserting a key never waits for the disk.
            let live = shard.counters().filter(|guard| guard.record().expires > now);
            let mut counters: Vec<_> = live.map(|guard| guard.copy()).collect();
            counters.extend(shard.encode_overflow_usage(now));
            drop(shard);
            saved_count += counters.len() as u64;
            for Counter { fingerprint, record: Record { state, expires }, extended } in
                iterate_bit_reversed(&counters)
            {
                let reservations = || {
                    extended
                        .iter()
                        .flat_map(|extended| &extended.reservations)
                        .flat_map(|list| &list.0)
                };
                let hits =
                    extended.as_ref().map_or(0, |extended| extended.log.charges().len() as u64);
                let counts = hits | (reservations().count() as u64) << 32;
                append_words(
                    &mut chunk,
                    [fingerprint.0, state.at.0, state.used, state.extra, expires.0, counts],
                );
                for (at, cost) in extended.iter().flat_map(|extended| extended.log.charges()) {
                    append_words(&mut chunk, [at.0, cost]);
                }
                for Reservation { id, at, level } in reservations() {
                    append_words(&mut chunk, [*id, at.0, *level]);
                }
                if chunk.len() >= CHUNK_SIZE {
                    checksum.update(&chunk);
                    writer.write_all(&chunk)?;
                    chunk.clear();
                }
            }
        }
        append_words(&mut chunk, [Fingerprint::VACANT.0]);
        checksum.update(&chunk);
        chunk.extend_from_slice(&checksum.finalize());
        writer.write_all(&chunk)?;
        Ok(saved_count)
    }

    /// Returns a new store with this store's `max_keys` and clock, and the counters that
    /// [`save`](Self::save) wrote. Every unexpired counter is restored, even above `max_keys`.
    ///
    /// # Errors
    ///
    /// Fails if `reader` does, or if the data is corrupt or from a newer release.
    pub fn restore(&self, reader: impl Read) -> Result<Self, RestoreError> {
        let mut source = ChecksumReader {
            reader: BufReader::with_capacity(CHUNK_SIZE, reader),
            checksum: Sha256::new(),
        };
        let [MAGIC, version] = source.read_words()? else {
            return Err(RestoreError::Damaged("not a counter file"));
        };
        // If the checksum matches with the current version, a different `version` is corruption.
        source.checksum = Sha256::new_with_prefix([MAGIC, VERSION].map(u64::to_le_bytes).concat());
        match (version, self.restore_body(source)) {
            (VERSION, restored) | (_, restored @ Err(RestoreError::Io(_))) => restored,
            (2..256, Err(_)) => Err(RestoreError::Newer(version)),
            _ => Err(RestoreError::Damaged("invalid format version")),
        }
    }

    fn restore_body(&self, mut source: ChecksumReader<impl Read>) -> Result<Self, RestoreError> {
        let [low, high] = source.read_words()?.map(u128::from);
        let max_keys = self.counters.table.stats.max_keys;
        let store = Self::empty(max_keys, Fingerprinter::new(high << 64 | low), self.time.clone());
        let (table, now) = (&store.counters.table, store.time.now());
        while let [fingerprint @ (1..)] = source.read_words()? {
            let (fingerprint, (record, extended)) =
                (Fingerprint(fingerprint), source.read_counter()?);
            if table.find(fingerprint).is_some() {
                return Err(RestoreError::Damaged("duplicate counter"));
            }
            if record.expires > now {
                table
                    .lock_shard(table.get_shard_index(fingerprint))
                    .restore(Counter { fingerprint, record, extended }, now);
            }
        }
        let mut checksum = [0; 32];
        source.reader.read_exact(&mut checksum)?;
        if checksum[..] != source.checksum.finalize()[..] {
            return Err(RestoreError::Damaged("checksum mismatch"));
        }
        if source.reader.read(&mut [0])? > 0 {
            return Err(RestoreError::Damaged("trailing data after the checksum"));
        }
        Ok(store)
    }
}

/// Iterates over `items` in bit-reversed index order, so that every prefix is spread evenly. In
/// slot order, keys would cluster at the start of the growing table, and restoring would be
/// quadratic.
fn iterate_bit_reversed<T>(items: &[T]) -> impl Iterator<Item = &T> {
    let count = items.len().next_power_of_two().max(2);
    (0..count)
        .filter_map(move |index| items.get(index.reverse_bits() >> (usize::BITS - count.ilog2())))
}

fn append_words<const N: usize>(chunk: &mut Vec<u8>, words: [u64; N]) {
    chunk.extend_from_slice(words.map(u64::to_le_bytes).as_flattened());
}

struct ChecksumReader<R> {
    reader: R,
    checksum: Sha256,
}

impl<R: Read> ChecksumReader<R> {
    fn read_words<const N: usize>(&mut self) -> io::Result<[u64; N]> {
        let mut words = [[0; 8]; N];
        self.reader.read_exact(words.as_flattened_mut())?;
        self.checksum.update(words.as_flattened());
        Ok(words.map(u64::from_le_bytes))
    }

    fn read_counter(&mut self) -> Result<(Record, Option<Box<ExtendedState>>), RestoreError> {
        const OUT_OF_RANGE: RestoreError = RestoreError::Damaged("a counter is out of range");
        let [at, used, extra, expires, counts] = self.read_words()?;
        if at > Millis::LATEST.0 || used.max(extra) > MAX_EXACT || !(at..1 << 56).contains(&expires)
        {
            return Err(OUT_OF_RANGE);
        }
        let mut extended = None::<Box<ExtendedState>>;
        for _ in 0..counts as u32 {
            let [charged_at, cost] = self.read_words()?;
            if charged_at > at || cost > u32::MAX.into() {
                return Err(OUT_OF_RANGE);
            }
            extended.get_or_insert_default().log.push(Millis(charged_at), cost);
        }
        for _ in 0..counts >> 32 {
            let [id, at, level] = self.read_words()?;
            if at > Millis::LATEST.0 {
                return Err(OUT_OF_RANGE);
            }
            let reservations =
                extended.get_or_insert_default().reservations.get_or_insert_default();
            reservations.0.push_back(Reservation { id, at: Millis(at), level });
        }
        Ok((
            Record { state: State { at: Millis(at), used, extra }, expires: Millis(expires) },
            extended,
        ))
    }
}

impl From<io::Error> for RestoreError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => Self::Damaged("unexpected end of file"),
            _ => Self::Io(error),
        }
    }
}

impl fmt::Display for RestoreError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Io(error) => error.fmt(f),
            Self::Damaged(defect) => write!(f, "the file is damaged: {defect}"),
            Self::Newer(version) => {
                write!(f, "the file has format version {version}, which requires a newer Tidegate")
            }
        }
    }
}

impl std::error::Error for RestoreError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::Io(error) => Some(error),
            Self::Damaged(_) | Self::Newer(_) => None,
        }
    }
}
