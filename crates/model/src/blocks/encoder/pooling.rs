//! Makes a token of the mean of its patches.

use baton_kernels::View;

use crate::Result;
use crate::blocks::ForwardPass;

/// Sets each row of `means` to the mean of its consecutive rows of `patches`, times `scale`.
pub fn pool(pass: &mut ForwardPass, patches: View, scale: f32, means: View) -> Result<()> {
    let count = patches.rows / means.rows;
    let (squares, scale) = (patches.reshape(means.rows, count * means.columns), scale / count as f32);
    let patch = |index| squares.head(index, count, means.columns);
    pass.backend.copy(patch(0), scale, means)?;
    Ok((1..count).try_for_each(|index| pass.backend.add(patch(index), scale, means))?)
}
