//! Names the instruction sets, and detects which of them this machine has.

use std::fmt;
use std::str::FromStr;

use baton_kernels::{Error, Result};

/// The sets of one architecture are listed from the most widely available to the fastest. Each needs those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub enum Isa {
    Portable,
    Avx2,
    Avx512,
    /// Differs from `Avx512` only for int8 weights.
    Avx512Vnni,
    Avx512Bf16,
    Neon,
    /// Differs from `Neon` only for int8 weights.
    NeonDot,
    NeonBf16,
}

impl Isa {
    pub const ALL: [Self; 8] = [
        Self::Portable,
        Self::Avx2,
        Self::Avx512,
        Self::Avx512Vnni,
        Self::Avx512Bf16,
        Self::Neon,
        Self::NeonDot,
        Self::NeonBf16,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
            Self::Avx512Vnni => "avx512-vnni",
            Self::Avx512Bf16 => "avx512-bf16",
            Self::Neon => "neon",
            Self::NeonDot => "neon-dotprod",
            Self::NeonBf16 => "neon-bf16",
        }
    }

    /// Lists the sets that this machine runs, with the fastest last.
    pub fn available() -> Vec<Self> {
        let of_this_architecture = Self::ALL.into_iter().filter_map(|isa| Some((isa, isa.has_own_features()?)));
        of_this_architecture.take_while(|&(_, is_here)| is_here).map(|(isa, _)| isa).collect()
    }

    pub fn best() -> Self {
        Self::available().pop().unwrap_or(Self::Portable)
    }

    /// Tells whether this machine has the features that the set adds. Returns `None` for a set of another architecture.
    fn has_own_features(self) -> Option<bool> {
        #[cfg(target_arch = "aarch64")]
        use std::arch::is_aarch64_feature_detected as has;
        #[cfg(target_arch = "x86_64")]
        use std::arch::is_x86_feature_detected as has;
        Some(match self {
            Self::Portable => true,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => has!("avx2") && has!("fma") && has!("f16c") && has!("popcnt"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Vnni => has!("avx512vnni"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Bf16 => has!("avx512bf16"),
            #[cfg(target_arch = "aarch64")]
            Self::Neon => has!("neon"),
            #[cfg(target_arch = "aarch64")]
            Self::NeonDot => has!("dotprod"),
            #[cfg(target_arch = "aarch64")]
            Self::NeonBf16 => has!("bf16"),
            _ => return None,
        })
    }
}

fn names(sets: &[Isa]) -> String {
    sets.iter().map(|isa| isa.name()).collect::<Vec<_>>().join(", ")
}

impl fmt::Display for Isa {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(self.name())
    }
}

impl FromStr for Isa {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let unknown = || Error::Invalid(format!("unknown instruction set {name:?}: use one of {}", names(&Self::ALL)));
        Self::ALL.into_iter().find(|isa| isa.name() == name).ok_or_else(unknown)
    }
}

/// An instruction set that this machine was seen to have, which is what makes its kernels safe to call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DetectedIsa(Isa);

impl DetectedIsa {
    pub fn new(isa: Isa) -> Result<Self> {
        let available = Isa::available();
        if available.contains(&isa) {
            Ok(Self(isa))
        } else {
            Err(Error::Unsupported(format!("this CPU lacks {isa}; it has {}", names(&available))))
        }
    }

    pub fn isa(self) -> Isa {
        self.0
    }
}
