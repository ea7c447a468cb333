//! Parts of pages, in and out of an arena, for the ranks of a group. The caller must hold the pages' leases.
#![allow(unsafe_code)]

use std::ops::Range;

use baton_kv::{Arena, CopyPlan, PageId};

use crate::TransferError;
use crate::pieces::check_list;

/// Each run of each page, as an address and a length within the arena.
fn runs<'a>(
    arena: &'a Arena,
    pages: &'a [PageId],
    plan: &'a CopyPlan,
) -> Result<impl Iterator<Item = (*mut u8, usize)> + 'a, TransferError> {
    check_list(arena, pages)?;
    if plan.runs().iter().any(|run| run.end > arena.layout().page_bytes()) {
        return Err(TransferError::Invalid("the copy plan is for larger pages".into()));
    }
    let starts = pages.iter().filter_map(|&page| arena.page(page));
    Ok(starts
        .flat_map(|start| plan.runs().iter().map(move |run: &Range<usize>| (start.wrapping_add(run.start), run.len()))))
}

pub fn gather(arena: &Arena, pages: &[PageId], plan: &CopyPlan) -> Result<Vec<u8>, TransferError> {
    let mut bytes = Vec::with_capacity(pages.len() * plan.bytes());
    for (start, length) in runs(arena, pages, plan)? {
        // SAFETY: `runs` keeps within the arena, and the caller's lease keeps writers away.
        bytes.extend_from_slice(unsafe { std::slice::from_raw_parts(start, length) });
    }
    Ok(bytes)
}

pub fn scatter(arena: &Arena, pages: &[PageId], plan: &CopyPlan, mut bytes: &[u8]) -> Result<(), TransferError> {
    if bytes.len() != pages.len() * plan.bytes() {
        return Err(TransferError::Damaged(format!("{} bytes came for {} pages", bytes.len(), pages.len())));
    }
    for (start, length) in runs(arena, pages, plan)? {
        let run;
        (run, bytes) = bytes.split_at(length);
        // SAFETY: `runs` keeps within the arena, and the caller's lease keeps everyone else away.
        unsafe { std::ptr::copy_nonoverlapping(run.as_ptr(), start, length) };
    }
    Ok(())
}
