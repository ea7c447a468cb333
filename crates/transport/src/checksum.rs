//! Computes the CRC-64/NVME of a page, as both ends of a transfer do.
#![allow(unsafe_code)]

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

    const BLOCK: usize = 128;

    /// `x^power` modulo the CRC's polynomial, with the highest power in the lowest bit.
    const fn remainder(power: usize) -> i64 {
        const POLYNOMIAL: u64 = 0x9a6c_9329_ac4b_c9b5;
        let (mut bits, mut done) = (1u64 << 63, 0);
        while done < power {
            bits = bits >> 1 ^ if bits & 1 == 1 { POLYNOMIAL } else { 0 };
            done += 1;
        }
        bits as i64
    }

    /// Folds the whole blocks into one with the same remainder, and leaves the rest to the library.
    #[target_feature(enable = "avx2,vpclmulqdq")]
    pub fn checksum(bytes: &[u8]) -> u64 {
        let ([first, blocks @ ..], tail) = bytes.as_chunks::<BLOCK>() else { return crc_fast::crc64_nvme(bytes) };
        // SAFETY: any bytes are four vectors.
        let vectors = |block: &[u8; BLOCK]| unsafe { transmute::<[u8; BLOCK], [__m256i; 4]>(*block) };
        // These move each half of 128 bits on by a block. A product of reflected numbers gains one power by itself.
        let (early, late) = const { (remainder(8 * BLOCK + 63), remainder(8 * BLOCK - 1)) };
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
