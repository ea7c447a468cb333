//! Holds a step's device work back as a list of commands, so that it can be compared with earlier steps' first.

use std::sync::Arc;

use baton_kernels::{Error, Result};

use crate::driver::{
    Algorithm, Communicator, CublasLt, CudaFunction, CudaStream, DeviceAddress, Gemm, KernelParameters, LaunchShape,
};

/// Work that a graph can hold. None of it touches host memory.
// Nearly all commands are launches, so a box would only add an allocation to each.
#[allow(clippy::large_enum_variant)]
pub(crate) enum DeviceCommand {
    Launch(CudaFunction, LaunchShape, KernelParameters),
    Fill {
        address: DeviceAddress,
        bytes: usize,
        byte: u8,
    },
    Copy {
        from: DeviceAddress,
        to: DeviceAddress,
        bytes: usize,
    },
    /// cuBLASLt is known to take this product.
    Multiply(Arc<CublasLt>, Algorithm, Gemm),
    Gather {
        group: Arc<Communicator>,
        parts: DeviceAddress,
        bytes_per_rank: usize,
    },
}

impl DeviceCommand {
    pub fn issue(&self, stream: &CudaStream) -> Result<()> {
        match *self {
            Self::Launch(ref kernel, shape, ref parameters) => kernel.launch(stream, shape, parameters),
            Self::Fill { address, bytes, byte } => stream.fill(address, bytes, byte),
            Self::Copy { from, to, bytes } => stream.copy(from, to, bytes),
            Self::Multiply(ref cublas, algorithm, ref gemm) => match cublas.multiply(algorithm, gemm, stream)? {
                true => Ok(()),
                false => Err(Error::Device("cuBLASLt refuses a product that it took before".into())),
            },
            Self::Gather { ref group, parts, bytes_per_rank } => group.all_gather(parts, bytes_per_rank, stream),
        }
    }

    /// Appends all that a graph would freeze. The first word tells the kinds apart, since no kernel lies that low.
    fn describe(&self, words: &mut Vec<u64>) {
        match *self {
            Self::Launch(ref kernel, LaunchShape { grid: [x, y, z], threads, shared_bytes }, ref parameters) => {
                words.extend([kernel.id(), x, y, z, threads, shared_bytes].map(|word| word as u64));
                words.extend_from_slice(parameters.words());
            }
            Self::Fill { address, bytes, byte } => words.extend([1, address.0, bytes as u64, byte.into()]),
            Self::Copy { from, to, bytes } => words.extend([2, from.0, to.0, bytes as u64]),
            Self::Multiply(_, algorithm, gemm) => {
                words.extend([3, gemm.weights.0]);
                words.extend(gemm.form(algorithm));
            }
            Self::Gather { parts, bytes_per_rank, .. } => words.extend([4, parts.0, bytes_per_rank as u64]),
        }
    }
}

#[derive(Default)]
pub(crate) struct Recording {
    commands: Vec<DeviceCommand>,
    /// Two recordings with equal keys make equal graphs.
    key: Vec<u64>,
    /// This many commands have been given to the stream already.
    issued: usize,
}

impl Recording {
    pub fn clear(&mut self) {
        self.commands.clear();
        self.key.clear();
        self.issued = 0;
    }

    pub fn push(&mut self, command: DeviceCommand) {
        command.describe(&mut self.key);
        self.commands.push(command);
    }

    /// Adds a command that the caller has given to the stream, after all earlier ones.
    pub fn push_issued(&mut self, command: DeviceCommand) {
        self.push(command);
        self.issued = self.commands.len();
    }

    /// Keeps this recording apart from those that were given another value here.
    pub fn distinguish(&mut self, value: usize) {
        self.key.extend([5, value as u64]);
    }

    pub fn key(&self) -> &[u64] {
        &self.key
    }

    /// Tells whether there are commands, and the stream has had none of them.
    pub fn is_whole(&self) -> bool {
        self.issued == 0 && !self.commands.is_empty()
    }

    pub fn gathers(&self) -> bool {
        self.commands.iter().any(|command| matches!(command, DeviceCommand::Gather { .. }))
    }

    /// Gives the stream the commands that it has not had, without noting that.
    pub fn issue(&self, stream: &CudaStream) -> Result<()> {
        self.commands[self.issued..].iter().try_for_each(|command| command.issue(stream))
    }

    pub fn catch_up(&mut self, stream: &CudaStream) -> Result<()> {
        self.issue(stream).map(|()| self.issued = self.commands.len())
    }
}
