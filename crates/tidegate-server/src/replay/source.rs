//! The input of a log: a file, a pipe or standard input.

use std::fs::{File, Metadata};
use std::io::{self, Read, Seek};
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result};

pub struct Source {
    pub name: Rc<str>,
    /// `None` for standard input.
    file: Option<File>,
    /// A regular file's size when it was opened. What a server appends after that is not read.
    pub size: Option<u64>,
}

impl Source {
    pub fn open(path: &Path) -> Result<Self> {
        let name: Rc<str> = path.display().to_string().into();
        if path == "-" {
            return Ok(Self { name, file: None, size: None });
        }
        let file = File::open(path).with_context(|| format!("cannot read {name}"))?;
        let size = file.metadata().ok().filter(Metadata::is_file).map(|metadata| metadata.len());
        Ok(Self { name, file: Some(file), size })
    }

    /// Copies a pipe to an anonymous temporary file, so that it can be read twice.
    pub fn make_repeatable(&mut self) -> Result<()> {
        if self.size.is_none() {
            let copy = || {
                let mut file = tempfile::tempfile()?;
                io::Result::Ok((Some(io::copy(&mut self.reader()?, &mut file)?), Some(file)))
            };
            (self.size, self.file) =
                copy().with_context(|| format!("cannot copy {} to a temporary file", self.name))?;
        }
        Ok(())
    }

    pub fn reader(&self) -> io::Result<Box<dyn Read>> {
        Ok(match (self.file.as_ref().map(File::try_clone).transpose()?, self.size) {
            (None, _) => Box::new(io::stdin()),
            (Some(pipe), None) => Box::new(pipe),
            (Some(mut file), Some(size)) => {
                file.rewind()?;
                Box::new(file.take(size))
            }
        })
    }
}
