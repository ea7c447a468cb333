//! Implements a mixture of experts (MoE): a router, the experts that it chooses among, and perhaps a shared one.

use baton_kernels::{Activation, Epilogue, MatrixId, Routing, Storage, View};

use super::experts::RoutedExperts;
use super::mlp::Mlp;
use super::token_experts::ExpertTable;
use super::{ForwardPass, WriteMode};
use crate::Result;
use crate::config::{ExpertLatent, MoeConfig, SharedExpert};
use crate::loader::{Linear, ProjectionPart, WeightLoader};
use crate::scratch::{ScratchBuffer, ScratchSlot};

pub struct MoeBlock {
    router: MatrixId,
    router_bias: Option<View>,
    router_cap: Option<f32>,
    routing: Routing,
    table: Option<ExpertTable>,
    latent: Option<LatentProjections>,
    experts: RoutedExperts,
    shared: Option<Mlp>,
    shared_gate: Option<MatrixId>,
    output_scale: f32,
    logits: ScratchBuffer,
    mixed: ScratchBuffer,
    shared_output: ScratchBuffer,
}

struct LatentProjections {
    first: Linear,
    last: Linear,
    /// These two hold the experts' input and their weighted sum.
    input: ScratchBuffer,
    mixed: ScratchBuffer,
}

impl LatentProjections {
    fn load(loader: &mut WeightLoader, block: &str, hidden: usize, config: ExpertLatent) -> Result<Self> {
        let ExpertLatent { width, first, last, bias } = config;
        Ok(Self {
            first: loader.shared_linear(format!("{block}.{first}"), hidden, width, bias)?,
            last: loader.shared_linear(format!("{block}.{last}"), width, hidden, bias)?,
            input: loader.buffer(ScratchSlot::Mixed, width).bf16(),
            mixed: loader.buffer(ScratchSlot::Projected, width).bf16(),
        })
    }

    fn run_around(&self, pass: &mut ForwardPass, experts: &RoutedExperts, input: View, own_output: View) -> Result<()> {
        let (narrow, mixed) = (pass.view(self.input, input.rows), pass.view(self.mixed, input.rows));
        pass.project_shared(input, &self.first, WriteMode::Replace, narrow)?;
        experts.run(pass, narrow, pass.own(mixed))?;
        pass.gather_shares(mixed)?;
        pass.project(mixed, &self.last, WriteMode::Replace, own_output)
    }
}

fn path(parent: &str, name: &str) -> String {
    if name.is_empty() { parent.to_owned() } else { format!("{parent}.{name}") }
}

impl MoeBlock {
    pub fn load(loader: &mut WeightLoader, layer: &str, hidden: usize, config: &MoeConfig) -> Result<Self> {
        let (name, count) = (path(layer, config.name), config.count);
        // A small error in the router picks another expert, so it is never quantized.
        let router = [ProjectionPart::whole(format!("{name}.{}", config.router), count)];
        let router = loader.matrix(&router, hidden, Storage::Native)?;
        let mut by_expert = |tensor: Option<&str>| -> Result<Option<View>> {
            let Some(tensor) = tensor else { return Ok(None) };
            let name = format!("{name}.{tensor}");
            // ERNIE has a row for each kind of input, which is text alone.
            let has_rows = loader.find(&name).is_some_and(|tensor| tensor.shape().len() == 2);
            let values = loader.values(&name, &[1, count][usize::from(!has_rows)..])?;
            loader.constant(&values).map(Some)
        };
        let router_bias = by_expert(config.router_bias.then(|| format!("{}.bias", config.router)).as_deref())?;
        let (bias, expert_scales) = (by_expert(config.selection_bias)?, by_expert(config.expert_scales)?);
        let width = config.latent.map_or(hidden, |latent| latent.width);
        let experts = RoutedExperts::load(loader, &path(&name, config.expert.name), width, config)?;
        let (mut shared, mut shared_gate) = (None, None);
        if let Some(SharedExpert { mlp, gated, beside }) = config.shared {
            let parent = if beside { layer } else { &name };
            shared = Some(Mlp::gated(loader, parent, hidden, &mlp)?);
            if gated {
                let gate = [ProjectionPart::whole(format!("{parent}.{}_gate", mlp.name), 1)];
                shared_gate = Some(loader.matrix(&gate, hidden, Storage::Native)?);
            }
        }
        let own_hidden = loader.shard.share(hidden).len();
        Ok(Self {
            router,
            router_bias,
            router_cap: config.router_cap,
            routing: Routing { bias, expert_scales, ..config.routing },
            table: ExpertTable::load(loader, &name, config)?,
            latent: config.latent.map(|latent| LatentProjections::load(loader, &name, hidden, latent)).transpose()?,
            experts,
            shared,
            shared_gate,
            output_scale: config.output_scale,
            logits: loader.buffer(ScratchSlot::Small, count),
            mixed: loader.buffer(ScratchSlot::Mixed, own_hidden),
            shared_output: loader.buffer(ScratchSlot::Wide, own_hidden),
        })
    }

    pub fn run(&self, pass: &mut ForwardPass, input: View, mode: WriteMode, output: View) -> Result<()> {
        self.run_routed(pass, input, input, mode, output)
    }

    /// Runs the block with another input for the router than for the experts.
    pub fn run_routed(
        &self,
        pass: &mut ForwardPass,
        router_input: View,
        input: View,
        mode: WriteMode,
        output: View,
    ) -> Result<()> {
        let rows = input.rows;
        let (logits, mixed) = (pass.view(self.logits, rows), pass.view(self.mixed, rows));
        pass.backend.matmul(
            router_input,
            self.router,
            Epilogue { bias: self.router_bias, ..Epilogue::STORE },
            logits,
        )?;
        if let Some(cap) = self.router_cap {
            pass.backend.activate(logits, Activation::SoftCap(cap), None, logits)?;
        }
        let fixed = self.table.as_ref().map(|table| table.look_up(pass)).transpose()?;
        pass.backend.route(logits, &Routing { fixed, ..self.routing })?;
        match &self.latent {
            Some(latent) => latent.run_around(pass, &self.experts, input, mixed)?,
            None => self.experts.run(pass, input, mixed)?,
        }

        if let Some(shared) = &self.shared {
            let shared_output = pass.view(self.shared_output, rows);
            shared.run_own(pass, input, WriteMode::Replace, shared_output)?;
            if let Some(gate) = self.shared_gate {
                let weights = logits.reshape(rows, 1);
                pass.backend.matmul(input, gate, Epilogue::STORE, weights)?;
                pass.backend.activate(weights, Activation::Sigmoid, None, weights)?;
                pass.backend.scale_rows(weights, shared_output)?;
            }
            pass.backend.add(shared_output, 1.0, mixed)?;
        }
        let own = pass.own(output);
        match mode {
            WriteMode::Replace => pass.backend.copy(mixed, self.output_scale, own)?,
            WriteMode::Add(scale) => pass.backend.add(mixed, scale * self.output_scale, own)?,
        }
        pass.gather_shares(output)
    }
}
