//! Copies, norms and activations.

use baton_kernels::{Activation, Norm, NormKind, Result, View};
use bytemuck::{cast_slice, cast_slice_mut};

use super::Device;
use crate::buffers::{FLOAT, Rows};
use crate::driver::{Address, Shape};
use crate::kernels::parameters;

impl Device {
    /// An unscaled copy.
    pub(super) fn copy_rows(&self, input: Rows, output: Rows, rows: usize) -> Result<()> {
        let in_order = Address::default();
        let parameters = parameters![input, in_order, output, in_order, 1f32, 0u32];
        self.queue.launch(&self.kernels.move_rows, Shape::elements(rows, output.columns()), parameters)
    }

    pub fn write(&mut self, values: &[f32], output: View) -> Result<()> {
        require!(values.len() == output.len(), "{} values do not fill {output:?}", values.len());
        let target = self.buffers.rows(output)?;
        if output.span() == output.len() {
            return self.queue.upload(values, target.data);
        }
        let (batch, staged) = self.workspace.batch(&mut self.queue, output.rows, output.columns * FLOAT)?;
        for (index, values) in values.chunks(batch * output.columns).enumerate() {
            self.queue.upload(values, staged)?;
            self.copy_rows(
                Rows::dense(staged, output.columns),
                target.skip(index * batch),
                values.len() / output.columns,
            )?;
        }
        Ok(())
    }

    pub fn fetch(&mut self, input: View, values: &mut [f32]) -> Result<()> {
        require!(values.len() == input.len(), "{input:?} does not fill {} values", values.len());
        let source = self.buffers.rows(input)?;
        if input.span() == input.len() {
            return self.queue.download(source.data, cast_slice_mut(values));
        }
        let (batch, staged) = self.workspace.batch(&mut self.queue, input.rows, input.columns * FLOAT)?;
        for (index, values) in values.chunks_mut(batch * input.columns).enumerate() {
            self.copy_rows(
                source.skip(index * batch),
                Rows::dense(staged, input.columns),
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
        self.queue.launch(&self.kernels.move_rows, Shape::elements(rows, output.columns), parameters)
    }

    pub fn scale_rows(&self, input: View, output: View) -> Result<()> {
        let parameters = parameters![self.buffers.shaped(input, output.rows, 1)?, self.buffers.rows(output)?];
        self.queue.launch(&self.kernels.scale_rows, Shape::elements(output.rows, output.columns), parameters)
    }

    pub fn activate(&self, input: View, activation: Activation, up: Option<View>, output: View) -> Result<()> {
        let (kind, cap): (u32, f32) = match activation {
            Activation::Silu => (0, 0.0),
            Activation::Gelu => (1, 0.0),
            Activation::GeluTanh => (2, 0.0),
            Activation::QuickGelu => (3, 0.0),
            Activation::Sigmoid => (4, 0.0),
            Activation::SoftCap(cap) => (5, cap),
        };
        let (buffers, View { rows, columns, .. }) = (&self.buffers, output);
        let (input, up) = (buffers.shaped(input, rows, columns)?, buffers.optional(up, rows, columns)?);
        let parameters = parameters![input, up, buffers.rows(output)?, kind, cap];
        self.queue.launch(&self.kernels.activate, Shape::elements(rows, columns), parameters)
    }

    pub fn norm(&self, input: View, norm: &Norm, output: View) -> Result<()> {
        let (buffers, View { rows, columns, .. }, width) = (&self.buffers, output, norm.width);
        require!(width > 0 && columns % width == 0, "{columns} columns are not runs of {width}");
        let weights = if norm.weight.columns == width { width } else { columns };
        let parameters = parameters![
            buffers.shaped(input, rows, columns)?,
            buffers.shaped(norm.weight, 1, weights)?,
            buffers.optional(norm.bias, 1, weights)?,
            buffers.rows(output)?,
            width as u32,
            u32::from(norm.kind == NormKind::Layer),
            norm.epsilon,
        ];
        // The block's size fixes the order of the sums, so it depends on the width alone.
        self.queue.launch(&self.kernels.normalize, Shape::looping([rows, columns / width], width / 4), parameters)
    }
}
