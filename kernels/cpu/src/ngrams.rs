//! Looks up each row's n-grams, and keeps a sequence's latest tokens in its state.

use baton_kernels::{NgramTables, Result, View, require};

use crate::buffers::CpuBuffers;
use crate::matmul::PackedMatrix;
use crate::pages::StepPages;
use crate::thread_pool::ThreadPool;

/// Fewer rows than this are not worth handing to another thread.
const TASK_ROWS: usize = 4;

/// `ids` has each row's token, and `tables` each head's table.
pub fn embed(
    pages: &StepPages,
    (buffers, pool): (&CpuBuffers, &ThreadPool),
    ids: &[u32],
    (settings, tables): (&NgramTables, &[&PackedMatrix]),
    output: View,
) -> Result<()> {
    let width = settings.check(pages.layout(), pages.rows(), pages.state_pages(), output)?;
    require!(ids.len() == output.rows, "{} tokens for {output:?}", ids.len());
    require!(
        tables.iter().all(|it| it.is_dense() && it.inputs == width),
        "n-grams need dense tables of {width} values"
    );
    let (output, hashes) = (buffers.resolve(output)?, hash_rows(pages, ids, settings));
    pool.run_ranges(output.count, TASK_ROWS, &|rows| {
        for row in rows {
            // SAFETY: each row is in one range.
            let heads = unsafe { output.get_mut(row) }.chunks_mut(width);
            for ((output, head), table) in heads.zip(settings.heads).zip(tables) {
                let index = hashes[row][head.tokens - 1] % table.outputs as u64;
                table.unpack_row(index as usize, settings.scale, output);
            }
        }
    });
    Ok(())
}

/// Returns the hashes of each row's n-grams, by rising length, and saves the states that the step asks for.
fn hash_rows(pages: &StepPages, ids: &[u32], settings: &NgramTables) -> Vec<[u64; NgramTables::MOST_TOKENS]> {
    let mut rows = Vec::with_capacity(ids.len());
    for (sequence, run) in pages.runs.iter().enumerate() {
        let (work, mut latest) = (pages.state(sequence), vec![0.0; settings.multipliers.len() - 1]);
        pages.load_state(&work.from, settings.state, 0, &mut latest);
        for (token, &id) in ids[run.first_row..][..run.tokens].iter().enumerate() {
            let mut hashes = [u64::from(id).wrapping_mul(settings.multipliers[0]); NgramTables::MOST_TOKENS];
            let mut has_ended = false;
            for (back, &kept) in latest.iter().enumerate() {
                let earlier = (kept as u32).checked_sub(1).filter(|_| !has_ended).unwrap_or(settings.boundary);
                has_ended = earlier == settings.boundary;
                hashes[back + 1] = hashes[back] ^ u64::from(earlier).wrapping_mul(settings.multipliers[back + 1]);
            }
            rows.push(hashes);
            latest.rotate_right(1);
            latest[0] = id as f32 + 1.0;
            for save in work.saves.iter().filter(|save| save.tokens == token + 1) {
                for head in 0..pages.layout().kv_heads {
                    // SAFETY: these are the pages of a save, and no other thread is at work.
                    unsafe { pages.save_state(&save.pages, settings.state, head, &latest) };
                }
            }
        }
    }
    rows
}
