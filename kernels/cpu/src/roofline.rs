//! Measures the machine's peak bandwidth and arithmetic, which kernel speeds are stated against.

use std::hint::black_box;
use std::time::Instant;

use baton_kernels::{Result, require};

use crate::isa::{DetectedIsa, Isa};
use crate::memory::{SlabBlock, Slabs};
use crate::simd::{LANES, Simd, dispatch, enter, vectorized};
use crate::thread_pool::{ThreadPool, share};

const ROUNDS: usize = 2_000_000;

/// Each method takes one sample of some milliseconds. Machines are noisy: take the median of several.
pub struct Roofline {
    isa: DetectedIsa,
    pool: ThreadPool,
    memory: SlabBlock,
}

impl Roofline {
    /// `bytes` is how much memory a read covers. With less than a model's weights, caches would flatter the result.
    pub fn new(threads: usize, isa: Option<Isa>, bytes: usize) -> Result<Self> {
        require!(threads > 0 && bytes > 0, "the probe needs a thread and some memory");
        let mut memory = Slabs::default().allocate(bytes)?;
        memory.words_mut().iter_mut().zip(0u32..).for_each(|(word, index)| *word = index.wrapping_mul(0x9e37_79b9));
        Ok(Self { isa: DetectedIsa::new(isa.unwrap_or_else(Isa::best))?, pool: ThreadPool::new(threads)?, memory })
    }

    /// Measures the bytes read per second from huge pages. Each thread reads eight streams, which is faster than one.
    pub fn read_bandwidth(&self) -> f64 {
        const STREAMS: usize = 8;
        let (isa, threads) = (self.isa, self.pool.threads());
        let lines = bytemuck::cast_slice::<_, f32>(self.memory.words()).as_chunks::<LANES>().0;
        let length = lines.len() / threads / STREAMS;
        self.rate(threads * STREAMS * length * size_of_val(&lines[0]), &|thread| {
            let mine = &lines[share(lines.len(), threads, thread)];
            let streams: [_; STREAMS] = std::array::from_fn(|stream| &mine[stream * length..][..length]);
            vectorized!(isa, V => {
                let mut seen = V::zero();
                for line in 0..length {
                    for stream in streams {
                        seen = seen.or(V::load(&stream[line]));
                    }
                }
                black_box(seen);
            });
        })
    }

    /// Measures the operations per second of the instruction that multiplies 16-bit weights, with every operand in a
    /// register. That is `vdpbf16ps`, or else the 32-bit multiply-add.
    pub fn float_peak(&self) -> f64 {
        dispatch!(self.isa, V => if V::WIDE { self.peak::<V, 16>() } else { self.peak::<V, 6>() })
    }

    fn peak<V: Simd, const CHAINS: usize>(&self) -> f64 {
        let operations = ROUNDS * CHAINS * LANES * if V::BF16 { 4 } else { 2 };
        self.summed_rate(operations, &|_| {
            enter!(V, {
                let mut sums = black_box([V::splat(1.0); CHAINS]);
                let small = black_box(V::splat_bits(0x3c00_3c00));
                for _ in 0..ROUNDS {
                    for sum in &mut sums {
                        *sum = if V::BF16 { sum.dot_bf16(small, small) } else { sum.mul_add(small, small) };
                    }
                }
                black_box(sums);
            },)
        })
    }

    /// Measures the same for the instruction that multiplies int8 weights, if the instruction set has one.
    pub fn int8_peak(&self) -> Option<f64> {
        dispatch!(self.isa, V => V::BYTES.then(|| {
            if V::WIDE { self.byte_peak::<V, 16>() } else { self.byte_peak::<V, 6>() }
        }))
    }

    fn byte_peak<V: Simd, const CHAINS: usize>(&self) -> f64 {
        self.summed_rate(ROUNDS * CHAINS * LANES * 8, &|_| {
            enter!(V, {
                let (mut sums, bytes) = black_box(([V::zero(); CHAINS], V::splat_bits(0x3c00_3c00)));
                for _ in 0..ROUNDS {
                    for sum in &mut sums {
                        *sum = sum.dot_bytes(bytes, bytes);
                    }
                }
                black_box(sums);
            })
        })
    }

    /// Each thread times itself, so one that starts late does not lower the limit.
    fn summed_rate(&self, work_each: usize, task: &(dyn Fn(usize) + Sync)) -> f64 {
        let mut rates = vec![0.0; self.pool.threads()];
        self.pool.run_each(rates.iter_mut(), |thread, rate| {
            let started = Instant::now();
            task(thread);
            **rate = work_each as f64 / started.elapsed().as_secs_f64();
        });
        rates.iter().sum()
    }

    fn rate(&self, work: usize, task: &(dyn Fn(usize) + Sync)) -> f64 {
        let started = Instant::now();
        self.pool.run(self.pool.threads(), task);
        work as f64 / started.elapsed().as_secs_f64()
    }
}
