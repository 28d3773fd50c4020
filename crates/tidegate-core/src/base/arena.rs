//! A bump allocator whose first chunk is on the stack.

use std::mem::{self, MaybeUninit};

/// The storage of an [`Allocator`].
pub struct Arena<T, const N: usize> {
    inline: [MaybeUninit<T>; N],
    overflow: Option<Box<Chunk<T>>>,
}

struct Chunk<T> {
    items: Box<[MaybeUninit<T>]>,
    next: Option<Box<Chunk<T>>>,
}

/// Copies values into an [`Arena`], where they live for as long as that is borrowed.
pub struct Allocator<'a, T> {
    free: &'a mut [MaybeUninit<T>],
    /// The link to the next chunk. It is `None` only while that is being added.
    tail: Option<&'a mut Option<Box<Chunk<T>>>>,
    chunk_length: usize,
}

impl<T: Copy, const N: usize> Default for Arena<T, N> {
    #[inline(always)]
    fn default() -> Self {
        Self { inline: [const { MaybeUninit::uninit() }; N], overflow: None }
    }
}

impl<T: Copy, const N: usize> Arena<T, N> {
    #[inline(always)]
    pub fn to_allocator(&mut self) -> Allocator<'_, T> {
        Allocator { free: &mut self.inline, tail: Some(&mut self.overflow), chunk_length: N }
    }
}

impl<'a, T: Copy> Allocator<'a, T> {
    #[inline(always)]
    pub fn copy_slice(&mut self, values: &[T]) -> &'a [T] {
        if self.free.len() < values.len() {
            self.add_chunk(values.len());
        }
        let (target, rest) = mem::take(&mut self.free).split_at_mut(values.len());
        self.free = rest;
        target.write_copy_of_slice(values)
    }

    #[inline(always)]
    pub fn copy_value(&mut self, value: T) -> &'a T {
        &self.copy_slice(&[value])[0]
    }

    #[cold]
    fn add_chunk(&mut self, min_length: usize) {
        self.chunk_length = min_length.max(2 * self.chunk_length);
        let chunk = Chunk { items: Box::new_uninit_slice(self.chunk_length), next: None };
        let link = self.tail.take().expect("an allocator has a tail");
        let Chunk { items, next } = &mut **link.insert(Box::new(chunk));
        self.free = items;
        self.tail = Some(next);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_outlive_later_chunks() {
        let mut arena = Arena::<usize, 4>::default();
        let mut allocator = arena.to_allocator();
        let expected = [3, 0, 2, 100, 1, 500].map(|length| vec![length; length]);
        assert_eq!(expected.each_ref().map(|values| allocator.copy_slice(values)), expected);
    }
}
