//! Loads PEFT's LoRA adapters, which are low-rank updates that each row of a step may add to the decoder's projections.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;

use baton_kernels::{Backend, MatrixId, MatrixPart, Storage, Weights};
use baton_protocol::{AdapterId, AdapterInfo};

use crate::checkpoint::ADAPTER_CONFIG;
use crate::config::ConfigFields;
use crate::ensure;
use crate::loader::{AdapterTarget, layer_of};
use crate::tensors::{Tensor, Tensors};
use crate::{Error, Result};

pub const LARGEST_RANK: usize = 512;

/// These variants of PEFT compute something other than a plain low-rank update.
const UNSUPPORTED_SETTINGS: [&str; 13] = [
    "use_dora",
    "use_qalora",
    "lora_bias",
    "fan_in_fan_out",
    "modules_to_save",
    "alpha_pattern",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "arrow_config",
    "use_bdlora",
    "kasa_config",
];

/// These initializations leave the base weights alone. PiSSA, OLoRA, LoftQ and others train against changed ones.
const PLAIN_INITIALIZATIONS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];

/// An update computes `output[columns] += up(down(input)) * scale`.
pub struct LoraUpdate {
    pub down: MatrixId,
    pub up: MatrixId,
    pub rank: usize,
    pub scale: f32,
    pub columns: Range<usize>,
}

#[derive(Default)]
pub struct LoraWeights {
    /// The updates are listed by the number of the matrix that they apply to.
    updates: HashMap<u32, Vec<LoraUpdate>>,
    matrices: Vec<MatrixId>,
}

impl LoraWeights {
    pub fn updates(&self, matrix: MatrixId) -> &[LoraUpdate] {
        self.updates.get(&matrix.0).map_or(&[], Vec::as_slice)
    }

    fn pack(
        &mut self,
        backend: &mut dyn Backend,
        tensor: Tensor,
        shape: [usize; 2],
        take: Range<usize>,
    ) -> Result<MatrixId> {
        let weights = Weights::Dense(tensor.shaped(&shape)?.floats()?);
        let part = MatrixPart { weights, outputs: shape[0], inputs: shape[1], take };
        let matrix = backend.load_matrix(&[part], Storage::Native)?;
        self.matrices.push(matrix);
        Ok(matrix)
    }

    fn free(self, backend: &mut dyn Backend) {
        self.matrices.into_iter().for_each(|matrix| backend.free_matrix(matrix));
    }
}

pub struct LoraSet {
    targets: Vec<AdapterTarget>,
    own_layers: Range<usize>,
    all_layers: usize,
    loaded: HashMap<AdapterId, LoraWeights>,
    next_id: u32,
}

impl LoraSet {
    pub fn new(targets: Vec<AdapterTarget>, own_layers: Range<usize>, all_layers: usize) -> Self {
        Self { targets, own_layers, all_layers, loaded: HashMap::new(), next_id: 0 }
    }

    pub fn get(&self, id: AdapterId) -> Option<&LoraWeights> {
        self.loaded.get(&id)
    }

    pub fn load(&mut self, backend: &mut dyn Backend, folder: &Path) -> Result<AdapterInfo> {
        // A failed load uses up an id too, since one stage may refuse an adapter that another takes.
        let id = AdapterId(self.next_id);
        self.next_id += 1;

        let config = ConfigFields::read(folder, ADAPTER_CONFIG)?;
        config.only("peft_type", "LORA")?;
        config.only("bias", "none")?;
        config.unset(&UNSUPPORTED_SETTINGS)?;
        if let Ok(Some(method)) = config.optional::<String>("init_lora_weights") {
            ensure!(
                PLAIN_INITIALIZATIONS.contains(&method.to_lowercase().as_str()),
                Unsupported,
                "{}, since it changes the base weights; merge the adapter, or convert it to plain LoRA with PEFT's \
                 save_pretrained(path_initial_model_for_weight_conversion=...)",
                config.unsupported("init_lora_weights")
            );
        }
        let (alpha, stabilized) = (config.required::<f32>("lora_alpha")?, config.flag("use_rslora")?);
        let scale = |rank: usize| alpha / if stabilized { (rank as f32).sqrt() } else { rank as f32 };
        let tensors = Tensors::open(folder, "adapter_model")?;
        ensure!(tensors.iter().next().is_some(), Malformed, "the adapter has no tensors");

        let mut adapter = LoraWeights::default();
        let added = tensors.iter().try_for_each(|tensor| self.add(backend, &mut adapter, &tensors, tensor, scale));
        // PEFT writes its list of modules in an order that changes from run to run, so only what is used is hashed.
        let digest = tensors.digest(&format!("alpha {alpha} rslora {stabilized}")).into();
        if let Err(error) = tensors.check_read().and(added) {
            adapter.free(backend);
            return Err(error);
        }
        self.loaded.insert(id, adapter);
        Ok(AdapterInfo { id, digest })
    }

    /// Adds the update whose first factor is `tensor`.
    fn add(
        &self,
        backend: &mut dyn Backend,
        adapter: &mut LoraWeights,
        tensors: &Tensors,
        tensor: Tensor,
        scale: impl Fn(usize) -> f32,
    ) -> Result<()> {
        let name = tensor.name;
        if let Some(path) = name.strip_suffix(".lora_B.weight") {
            return tensors.get(&format!("{path}.lora_A.weight")).map(drop);
        }
        let refusal = || Error::Unsupported(format!("adapter tensor {name} is for no projection that can be adapted"));
        let path = name.strip_suffix(".lora_A.weight").filter(|path| !path.contains("vision")).ok_or_else(refusal)?;
        let mut ends = [path].into_iter().chain(path.match_indices('.').map(|(dot, _)| &path[dot + 1..]));
        let module = ends.find(|end| layer_of(end).is_some()).ok_or_else(refusal)?;
        if layer_of(module).is_some_and(|layer| layer < self.all_layers && !self.own_layers.contains(&layer)) {
            return Ok(());
        }
        let targets: Vec<_> = self.targets.iter().filter(|target| target.part.name == module).collect();
        let inputs = targets.first().ok_or_else(refusal)?.inputs;
        let rank = tensor.shape().first().copied().unwrap_or(0);
        ensure!((1..=LARGEST_RANK).contains(&rank), Unsupported, "{name} has rank {rank}; the most is {LARGEST_RANK}");

        let down = adapter.pack(backend, tensor, [rank, inputs], 0..rank)?;
        for AdapterTarget { part, matrix, first_column, .. } in targets {
            let second = tensors.get(&format!("{path}.lora_B.weight"))?;
            let up = adapter.pack(backend, second, [part.outputs, rank], part.take.clone())?;
            let columns = *first_column..first_column + part.take.len();
            adapter.updates.entry(matrix.0).or_default().push(LoraUpdate {
                down,
                up,
                rank,
                scale: scale(rank),
                columns,
            });
        }
        Ok(())
    }

    pub fn unload(&mut self, backend: &mut dyn Backend, id: AdapterId) {
        if let Some(adapter) = self.loaded.remove(&id) {
            adapter.free(backend);
        }
    }
}
