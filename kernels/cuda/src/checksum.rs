//! Makes the tables with which `device/checksum.cu` computes CRC-64/NVME. That file explains the arithmetic.

/// These two must match the kernel.
pub(crate) const CHECKSUM_THREADS: usize = 128;
const POLYNOMIAL: u64 = 0x9a6c_9329_ac4b_c9b5;

const ONE: u64 = 1 << 63;

/// Multiplies by x^(64 `words`).
fn advance(value: u64, words: usize) -> u64 {
    (0..64 * words).fold(value, |value, _| value >> 1 ^ if value & 1 == 1 { POLYNOMIAL } else { 0 })
}

/// Returns the words of the kernel's `ChecksumTables`.
pub(crate) fn checksum_tables() -> Vec<u64> {
    let of_bits: Vec<u64> = (0..64).map(|bit| advance(1 << bit, CHECKSUM_THREADS)).collect();
    let stride = |index: usize| {
        let set_bits = (0..8).filter(|bit| index >> bit & 1 == 1);
        set_bits.fold(0, |sum, bit| sum ^ of_bits[index / 256 * 8 + bit])
    };
    let tails = (0..CHECKSUM_THREADS).map(|thread| advance(ONE, CHECKSUM_THREADS - thread));
    (0..8 * 256).map(stride).chain(tails).collect()
}
