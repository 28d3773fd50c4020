//! An array that grows without moving its items, so readers need no lock and no memory reclamation.
//!
//! Each segment is twice the size of the previous one, and is mapped on first use. The kernel
//! allocates only the pages that are touched.
#![allow(unsafe_code)]

use std::alloc::{Layout, handle_alloc_error};
use std::marker::PhantomData;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Mutex, PoisonError};

use memmap2::MmapMut;

const FIRST_SEGMENT_LEN: usize = 8;
#[cfg(target_os = "linux")]
const HUGE_PAGE_SIZE: usize = 2 << 20;

/// # Safety
///
/// All zero bytes must be a valid value, and the alignment must not exceed a page.
pub unsafe trait Zeroed {}

pub struct Segments<T: Zeroed> {
    /// Indexed by the logarithm of a segment's length.
    starts: [AtomicPtr<T>; usize::BITS as usize],
    mappings: Mutex<Vec<MmapMut>>,
    items: PhantomData<T>,
}

/// Returns the segment that contains `index`, and the offset in that segment.
#[inline]
fn locate(index: u32) -> (usize, usize) {
    let biased = index as usize + FIRST_SEGMENT_LEN;
    let segment = biased.ilog2() as usize;
    (segment, biased ^ (1 << segment))
}

impl<T: Zeroed> Segments<T> {
    pub fn new() -> Self {
        let starts = [const { AtomicPtr::new(std::ptr::null_mut()) }; _];
        Self { starts, mappings: Mutex::default(), items: PhantomData }
    }

    /// Returns `None` if the segment of `index` has not been mapped.
    #[inline]
    pub fn get(&self, index: u32) -> Option<&T> {
        let (segment, offset) = locate(index);
        let start = self.starts[segment].load(Acquire);
        // SAFETY: a start that is not null points to 2^segment zeroed items, which stay mapped for
        // as long as `self`, and `offset` is below 2^segment.
        (!start.is_null()).then(|| unsafe { &*start.add(offset) })
    }

    #[inline]
    pub fn get_or_grow(&self, index: u32) -> &T {
        loop {
            match self.get(index) {
                Some(item) => return item,
                None => self.map_segment(locate(index).0),
            }
        }
    }

    #[cold]
    fn map_segment(&self, segment: usize) {
        let mut mappings = self.mappings.lock().unwrap_or_else(PoisonError::into_inner);
        if !self.starts[segment].load(Acquire).is_null() {
            return;
        }
        let layout = Layout::array::<T>(1 << segment).expect("a segment fits the address space");
        let mut mapping =
            MmapMut::map_anon(layout.size()).unwrap_or_else(|_| handle_alloc_error(layout));
        #[cfg(target_os = "linux")]
        if layout.size() >= HUGE_PAGE_SIZE {
            // Huge pages save a page-table walk per check. If the kernel declines, checks are only
            // slower.
            let _ = mapping.advise(memmap2::Advice::HugePage);
        }
        self.starts[segment].store(mapping.as_mut_ptr().cast(), Release);
        mappings.push(mapping);
    }
}

impl<T: Zeroed> Drop for Segments<T> {
    fn drop(&mut self) {
        for (segment, start) in self.starts.iter_mut().enumerate() {
            let start = *start.get_mut();
            if !start.is_null() {
                // SAFETY: the segment holds 2^segment valid items, is still mapped, and nothing
                // borrows from it any more.
                unsafe { std::ptr::slice_from_raw_parts_mut(start, 1 << segment).drop_in_place() };
            }
        }
    }
}
