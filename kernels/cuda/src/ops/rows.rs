//! Copies, norms and activations.

use baton_kernels::{NormKind, Result, View, require};
use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};

use super::Device;
use crate::buffers::{FLOAT, Rows};
use crate::driver::{Address, Shape};
use crate::kernels::{WARP, parameters};

const MOST_NORM_THREADS: usize = 512;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Activation {
    kind: u32,
    cap: f32,
}

impl From<baton_kernels::Activation> for Activation {
    fn from(activation: baton_kernels::Activation) -> Self {
        use baton_kernels::Activation::*;
        let (kind, cap) = match activation {
            Silu => (0, 0.0),
            Gelu => (1, 0.0),
            GeluTanh => (2, 0.0),
            QuickGelu => (3, 0.0),
            Sigmoid => (4, 0.0),
            SoftCap(cap) => (5, cap),
        };
        Self { kind, cap }
    }
}

/// The default stands for no norm.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Norm {
    weight: Rows,
    bias: Rows,
    width: u32,
    centred: u32,
    epsilon: f32,
    padding: u32,
}

/// The block's size fixes the order of the sums, so it depends on the width alone.
fn norm_shape(view: View, width: usize) -> Shape {
    Shape::fixed([view.rows, view.columns / width], width.div_ceil(8).next_multiple_of(WARP).min(MOST_NORM_THREADS))
}

impl Device {
    pub fn copy_rows(&self, input: Rows, output: Rows, rows: usize) -> Result<()> {
        self.copy_scaled(input, 1.0, output, rows)
    }

    pub fn copy_scaled(&self, input: Rows, scale: f32, output: Rows, rows: usize) -> Result<()> {
        let in_order = Address::default();
        let parameters = parameters![input, in_order, output, in_order, scale, 0u32];
        self.queue.launch(&self.kernels.move_rows, Shape::octets(rows, output.columns()), parameters)
    }

    pub fn write(&mut self, values: &[f32], output: View) -> Result<()> {
        require!(values.len() == output.len(), "{} values do not fill {output:?}", values.len());
        let target = self.buffers.rows(output)?;
        if output.is_empty() || (output.span() == output.len() && !output.is_bf16) {
            return self.queue.upload(values, target.data);
        }
        let (batch, staged) = self.workspace.batch(&mut self.queue, output.rows, output.columns * FLOAT)?;
        for (index, values) in values.chunks(batch * output.columns).enumerate() {
            self.queue.upload(values, staged)?;
            self.copy_rows(
                Rows::dense(staged, output.columns, false),
                target.skip(index * batch),
                values.len() / output.columns,
            )?;
        }
        Ok(())
    }

    pub fn fetch(&mut self, input: View, values: &mut [f32]) -> Result<()> {
        require!(values.len() == input.len(), "{input:?} does not fill {} values", values.len());
        let source = self.buffers.rows(input)?;
        if input.is_empty() || (input.span() == input.len() && !input.is_bf16) {
            return self.queue.download(source.data, cast_slice_mut(values));
        }
        let (batch, staged) = self.workspace.batch(&mut self.queue, input.rows, input.columns * FLOAT)?;
        for (index, values) in values.chunks_mut(batch * input.columns).enumerate() {
            self.copy_rows(
                source.skip(index * batch),
                Rows::dense(staged, input.columns, false),
                values.len() / input.columns,
            )?;
            self.queue.download(staged, cast_slice_mut(values))?;
        }
        Ok(())
    }

    /// Copies or adds rows. Each side is a view, and perhaps a list of its rows.
    pub fn move_rows(
        &mut self,
        (input, from): (View, Option<&[u32]>),
        (output, to): (View, Option<&[u32]>),
        scale: f32,
        accumulate: bool,
    ) -> Result<()> {
        let count = |view: View, list: Option<&[u32]>| list.map_or(view.rows, <[u32]>::len);
        let rows = count(input, from);
        require!(rows == count(output, to) && input.columns == output.columns, "{input:?} does not fit {output:?}");
        for (view, list) in [(input, from), (output, to)] {
            require!(list.unwrap_or_default().iter().all(|&row| (row as usize) < view.rows), "a row is past {view:?}");
        }
        let staged =
            self.arguments.stage(&mut self.queue, [from, to].map(|list| cast_slice(list.unwrap_or_default())))?;
        let [from, to] = [from.and(Some(staged[0])), to.and(Some(staged[1]))].map(Option::unwrap_or_default);
        let (source, target) = (self.buffers.rows(input)?, self.buffers.rows(output)?);
        let parameters = parameters![source, from, target, to, scale, u32::from(accumulate)];
        self.queue.launch(&self.kernels.move_rows, Shape::octets(rows, output.columns), parameters)
    }

    pub fn scale_rows(&self, input: View, output: View) -> Result<()> {
        let parameters = parameters![self.buffers.shaped(input, output.rows, 1)?, self.buffers.rows(output)?];
        self.queue.launch(&self.kernels.scale_rows, Shape::octets(output.rows, output.columns), parameters)
    }

    pub fn activate(
        &self,
        input: View,
        activation: baton_kernels::Activation,
        up: Option<View>,
        output: View,
    ) -> Result<()> {
        let (buffers, View { rows, columns, .. }) = (&self.buffers, output);
        let (input, up) = (buffers.shaped(input, rows, columns)?, buffers.optional(up, rows, columns)?);
        let parameters = parameters![input, up, buffers.rows(output)?, Activation::from(activation)];
        self.queue.launch(&self.kernels.activate, Shape::octets(rows, columns), parameters)
    }

    /// Checks a norm against the columns that it is for.
    pub(super) fn norm_of(&self, norm: &baton_kernels::Norm, columns: usize) -> Result<Norm> {
        let width = norm.width;
        require!(width > 0 && columns.is_multiple_of(width), "{columns} columns are not runs of {width}");
        let weights = if norm.weight.columns == width { width } else { columns };
        Ok(Norm {
            weight: self.buffers.shaped(norm.weight, 1, weights)?,
            bias: self.buffers.optional(norm.bias, 1, weights)?,
            width: width as u32,
            centred: (norm.kind == NormKind::Layer).into(),
            epsilon: norm.epsilon,
            padding: 0,
        })
    }

    pub fn norm(&self, input: View, norm: &baton_kernels::Norm, output: View) -> Result<()> {
        let (buffers, View { rows, columns, .. }) = (&self.buffers, output);
        let parameters =
            parameters![buffers.shaped(input, rows, columns)?, self.norm_of(norm, columns)?, buffers.rows(output)?];
        self.queue.launch(&self.kernels.normalize, norm_shape(output, norm.width), parameters)
    }

    pub fn add_normalized(
        &self,
        delta: View,
        norm: &baton_kernels::Norm,
        residual: View,
        next: Option<(&baton_kernels::Norm, View)>,
    ) -> Result<()> {
        let (buffers, View { rows, columns, .. }) = (&self.buffers, residual);
        require!(next.is_none_or(|(next, _)| next.width == norm.width), "the two norms differ in width");
        let parameters = parameters![
            buffers.shaped(delta, rows, columns)?,
            self.norm_of(norm, columns)?,
            buffers.rows(residual)?,
            next.map(|(norm, _)| self.norm_of(norm, columns)).transpose()?.unwrap_or_default(),
            buffers.optional(next.map(|(_, normed)| normed), rows, columns)?,
        ];
        self.queue.launch(&self.kernels.add_normalized, norm_shape(residual, norm.width), parameters)
    }
}
