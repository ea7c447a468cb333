//! Describes a norm, apart from its weights.

use baton_kernels::NormKind;

#[derive(Clone, Copy, Debug)]
pub struct NormStyle {
    pub kind: NormKind,
    pub epsilon: f32,
    pub bias: bool,
    /// The offset is added to the stored weights.
    pub offset: f32,
}

impl NormStyle {
    pub fn rms(epsilon: f32) -> Self {
        Self { kind: NormKind::Rms, epsilon, bias: false, offset: 0.0 }
    }

    pub fn layer(epsilon: f32) -> Self {
        Self { kind: NormKind::Layer, epsilon, bias: true, offset: 0.0 }
    }
}
