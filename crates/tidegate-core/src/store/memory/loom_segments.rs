//! A fixed-size replacement for the growing array, because loom's atomics cannot be
//! zero-initialized.
#![allow(unsafe_code)]

/// # Safety
///
/// This trait has no requirements; it mirrors the trait of the real array.
pub unsafe trait Zeroed: Default {}

pub struct Segments<T>(Vec<T>);

impl<T: Zeroed> Segments<T> {
    pub fn new() -> Self {
        Self((0..4).map(|_| T::default()).collect())
    }

    pub fn get(&self, index: u32) -> Option<&T> {
        self.0.get(index as usize)
    }

    pub fn get_or_grow(&self, index: u32) -> &T {
        &self.0[index as usize]
    }
}
