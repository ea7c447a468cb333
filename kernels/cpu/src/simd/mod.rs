//! Provides a vector of sixteen 32-bit lanes on every instruction set.
//!
//! The types other than the portable one are named only by [`dispatch`], which needs a
//! [`DetectedIsa`](crate::isa::DetectedIsa) instruction set. That is why their methods can be safe. Code that uses them
//! must be `#[inline(always)]` all the way up to [`Simd::enter`], closures included, or it is compiled without the
//! instruction set and is very slow.

#[cfg(target_arch = "x86_64")]
pub mod avx2;
#[cfg(target_arch = "x86_64")]
pub mod avx512;
mod dispatch;
pub mod math;
#[cfg(target_arch = "aarch64")]
pub mod neon;
pub mod portable;
mod vector;

pub(crate) use dispatch::{dispatch, vectorized};
pub use vector::{LANES, LINE, Simd, prefetch};
pub(crate) use vector::{enter, unrolled};
