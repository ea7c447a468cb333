//! Computes the CRC-64/NVME of bytes in host memory, and joins the checksums of a part's runs.
#![allow(unsafe_code)]

/// Polynomials here are taken modulo this one, and have their highest power in the lowest bit.
const POLYNOMIAL: u64 = 0x9a6c_9329_ac4b_c9b5;
const ONE: u64 = 1 << 63;

const fn multiply(mut left: u64, mut right: u64) -> u64 {
    let mut product = 0;
    while left != 0 {
        product ^= right * (left >> 63);
        (left, right) = (left << 1, (right >> 1) ^ (POLYNOMIAL * (right & 1)));
    }
    product
}

const fn power_of_x(mut exponent: usize) -> u64 {
    let (mut power, mut square) = (ONE, ONE >> 1);
    while exponent > 0 {
        if exponent & 1 == 1 {
            power = multiply(power, square);
        }
        (square, exponent) = (multiply(square, square), exponent >> 1);
    }
    power
}

/// Gives the checksum of equally long runs laid end to end, from the checksum of each.
pub struct ChecksumJoiner {
    /// Multiplying by this moves a checksum on by one run.
    shift: u64,
}

impl ChecksumJoiner {
    pub fn new(run_bytes: usize) -> Self {
        Self { shift: power_of_x(8 * run_bytes) }
    }

    pub fn join(&self, checksums: &[u64]) -> u64 {
        checksums.iter().fold(0, |so_far, next| multiply(so_far, self.shift) ^ next)
    }
}

pub fn checksum(bytes: &[u8]) -> u64 {
    // Without AVX-512 the library multiplies only 128 bits at a time, and then takes half as long as the copy.
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("vpclmulqdq")
        && is_x86_feature_detected!("avx2")
        && !is_x86_feature_detected!("avx512vl")
    {
        // SAFETY: the features were just detected.
        return unsafe { wide::checksum(bytes) };
    }
    crc_fast::crc64_nvme(bytes)
}

#[cfg(target_arch = "x86_64")]
mod wide {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use crc_fast::{CrcAlgorithm, Digest};

    use super::power_of_x;

    const BLOCK: usize = 128;

    /// Folds the whole blocks into one with the same remainder, and leaves the rest to the library.
    #[target_feature(enable = "avx2,vpclmulqdq")]
    pub fn checksum(bytes: &[u8]) -> u64 {
        let ([first, blocks @ ..], tail) = bytes.as_chunks::<BLOCK>() else { return crc_fast::crc64_nvme(bytes) };
        // SAFETY: any bytes are four vectors.
        let vectors = |block: &[u8; BLOCK]| unsafe { transmute::<[u8; BLOCK], [__m256i; 4]>(*block) };
        // These move each half of 128 bits on by a block. A product of reflected numbers gains one power by itself.
        let (early, late) = const { (power_of_x(8 * BLOCK + 63) as i64, power_of_x(8 * BLOCK - 1) as i64) };
        let factors = _mm256_set_epi64x(late, early, late, early);
        // The CRC inverts its first 64 bits. The library will do so again, which the second inversion undoes.
        let inversion = _mm256_set_epi64x(0, 0, 0, -1);
        let mut folded = vectors(first);
        folded[0] = _mm256_xor_si256(folded[0], inversion);
        for block in blocks {
            for (folded, next) in folded.iter_mut().zip(vectors(block)) {
                let early = _mm256_clmulepi64_epi128::<0x00>(*folded, factors);
                let late = _mm256_clmulepi64_epi128::<0x11>(*folded, factors);
                *folded = _mm256_xor_si256(_mm256_xor_si256(early, next), late);
            }
        }
        folded[0] = _mm256_xor_si256(folded[0], inversion);
        let mut digest = Digest::new(CrcAlgorithm::Crc64Nvme);
        // SAFETY: any vectors are bytes.
        digest.update(&unsafe { transmute::<[__m256i; 4], [u8; BLOCK]>(folded) });
        digest.update(tail);
        digest.finalize()
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    #[test]
    fn every_length_gives_the_librarys_checksum() {
        let mut rng = StdRng::seed_from_u64(1);
        let bytes: Vec<u8> = (0..70_000).map(|_| rng.random()).collect();
        for length in (0..600).chain([65_536, 69_999]) {
            let bytes = &bytes[1..][..length];
            assert_eq!(super::checksum(bytes), crc_fast::crc64_nvme(bytes), "{length}");
        }
    }
}
