//! Operands that do not fit are refused before any memory is touched.

use baton_cpu::Isa;
use baton_kernels::{
    Epilogue, Floats, Lookup, MatrixPart, PageWork, Result, RowToken, SequenceRows, Storage, View, Weights,
};
use baton_kv::{KvType, PageId, PageLayout};

use crate::rig::Rig;

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, cause: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(cause), "{message}");
}

#[test]
fn views_and_matrices_are_checked() {
    let mut rig = Rig::new(Isa::best(), 1);
    let (matrix, all) = (rig.dense(&[1.0; 16], 4, Storage::Native), rig.allocate(2, 8).unwrap());
    let (left, right) = (all.columns(0..4), all.columns(4..8));
    rig.matmul(left, matrix, Epilogue::STORE, right).unwrap();
    assert_refused(rig.matmul(left, matrix, Epilogue::STORE, all.columns(3..7)), "overlaps");
    assert_refused(rig.matmul(left.rows(0..1), matrix, Epilogue::STORE, right), "expected 2x4");
    assert_refused(rig.matmul(left, matrix, Epilogue::STORE, all.columns(4..7)), "4 outputs");
    assert_refused(rig.copy(View { offset: 5, ..right }, 1.0, left), "leaves its buffer");
    let wrapping = View { rows: 1 << 32, columns: 1 << 32, stride: 1 << 32, ..all };
    assert_refused(rig.copy(wrapping, 1.0, wrapping), "leaves its buffer");
    assert_refused(rig.embed(&Lookup::whole(matrix, 4, 1.0), &[0, 4].map(RowToken::Known), left), "index 4");
    rig.free_matrix(matrix);
    assert_refused(rig.matmul(left, matrix, Epilogue::STORE, right), "no matrix");
    let truncated = MatrixPart::whole(Weights::Dense(Floats::from_f32(&[0.0; 15])), 4, 4);
    assert_refused(rig.load_matrix(&[truncated], Storage::Native), "needs 16 weights, and has 15");
    assert_refused(rig.allocate(1 << 40, 1 << 40), "out of memory");
    assert_refused("sve".parse::<Isa>(), "portable, avx2");
}

#[test]
fn page_tables_are_checked() {
    let mut rig = Rig::new(Isa::best(), 1);
    let layout =
        PageLayout { page_tokens: 16, layers: 1, kv_heads: 1, key_dim: 8, value_dim: 8, kv_type: KvType::Bf16 };
    let mut attach = |layout| rig.attach(layout, 2).map(drop);
    assert_refused(attach(PageLayout { page_tokens: 8, ..layout }), "must hold 16 tokens");
    attach(layout).unwrap();
    let mut begin = |tokens, page| {
        rig.begin(PageWork {
            sequences: &[SequenceRows::new(0, tokens, &[[PageId(page)][..].into()])],
            ..PageWork::default()
        })
    };
    begin(16, 1).unwrap();
    assert_refused(begin(17, 1), "17 tokens do not fit");
    assert_refused(begin(16, 2), "page 2 is outside");
    let tables = [[PageId(0)][..].into()];
    let wrapping = SequenceRows::new(usize::MAX, 2, &tables);
    assert_refused(rig.begin(PageWork { sequences: &[wrapping], ..PageWork::default() }), "do not fit");
}

#[test]
fn a_step_and_other_users_of_its_pages_exclude_each_other() {
    let mut rig = Rig::new(Isa::best(), 1);
    let layout =
        PageLayout { page_tokens: 16, layers: 1, kv_heads: 1, key_dim: 8, value_dim: 8, kv_type: KvType::Bf16 };
    let (memory, pages @ [full, last]) = (rig.attach(layout, 2).unwrap(), [PageId(0), PageId(1)]);
    let tables = [pages[..].into()];
    let sequences = [SequenceRows::new(16, 1, &tables); 2];
    let work = PageWork { sequences: &sequences[..1], ..PageWork::default() };
    assert_refused(rig.begin(PageWork { sequences: &sequences, ..work }), "the same token");

    let writer = memory.write(full).unwrap();
    assert_refused(rig.begin(work), "page 0 is in use");
    drop(writer);
    let reader = memory.read(last).unwrap();
    assert_refused(rig.begin(work), "page 1 is in use");
    drop(reader);

    rig.begin(work).unwrap();
    assert!(memory.read(full).is_ok() && memory.write(full).is_err() && memory.read(last).is_err());
    rig.submit().unwrap();
    assert!(memory.write(full).is_ok() && memory.write(last).is_ok());
}
